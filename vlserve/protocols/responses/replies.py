"""From events to a response, whole or as server-sent events."""

import itertools
import re
import time
import uuid
from collections.abc import Iterable

from vlserve.errors import ApiError, invalid
from vlserve.protocols.blocks import Block, BlockTranslator, Transcript
from vlserve.protocols.responses.requests import OWN_FIELDS, RENAMED, add_item, read_fields
from vlserve.serving.request import Json, Request
from vlserve.serving.store import ResponseStore

# For each kind of block: the prefix of its id, and the name of its events.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text"),
    "text": ("msg", "response.output_text"),
    "call": ("fc", "response.function_call_arguments"),
}
# An item's id names its response and its place there, which is how a reference finds it.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9]{1,6})")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesTranslator(BlockTranslator):
    call_prefix = "call"
    renamed = RENAMED

    def __init__(self, store: ResponseStore, model: str) -> None:
        super().__init__(model)
        self._store = store
        self._key = uuid.uuid4().hex
        self._numbers = itertools.count()

    async def read(self, body: Json, may_stream: bool) -> Request:
        wire, chat = read_fields(body)
        transcript = self._transcript
        if wire.instructions:
            transcript.add("system", wire.instructions, "instructions")
        self._first_kept = len(transcript.messages)  # instructions last for one response
        if wire.previous_response_id:
            earlier, self.held = await self._store.conversation(wire.previous_response_id)
            transcript.messages.extend(earlier)
        if isinstance(wire.input, str):
            transcript.add("user", wire.input, "input")
        else:
            for index, item in enumerate(await self._resolved(wire.input)):
                add_item(item, f"input[{index}]", transcript)
        if not transcript.messages:
            raise invalid("input is required.", "input", "missing_required_parameter")
        request = self._request(body, OWN_FIELDS, chat, may_stream)
        request.nbytes = self.held
        self._asked: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "instructions": wire.instructions,
            "previous_response_id": wire.previous_response_id,
            "max_output_tokens": wire.max_output_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": wire.parallel_tool_calls,
            "text": body.get("text") or {"format": {"type": "text"}},
            "reasoning": body.get("reasoning"),
            "metadata": wire.metadata,
            "truncation": "disabled",
            "store": wire.store and self._store.enabled,
        }
        return request

    async def whole(self) -> Json:
        finish = self._last.finish or ""
        response = self._response("completed" if self._ended_well else "incomplete")
        response["output"] = [self._item(block, done=True) for block in self._blocks]
        response["usage"] = self._counts()
        if not self._ended_well:
            response["incomplete_details"] = {"reason": _INCOMPLETE.get(finish)}
        if response["store"]:
            # The request's body has the transcript's messages, and must stay as it was recorded.
            messages = [*self._transcript.messages[self._first_kept :], self._turn()]
            response["store"] = await self._store.put(response, messages)
        return response

    async def last(self, error: ApiError | None) -> bytes:
        if error is None:
            response = await self.whole()
            return self._write([{"type": f"response.{response['status']}", "response": response}])
        problem = self.error(error)["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed") | {"error": {"code": code, "message": error.message}}
        # The first is what the API documents, and the second is what makes its clients raise.
        told = {**problem, "type": "error", "error": problem}
        return self._write([{"type": "response.failed", "response": failed}, told])

    def error(self, error: ApiError) -> Json:
        return self._transcript.locate(error).body()

    @property
    def _ended_well(self) -> bool:
        return self._last.finish in (None, "stop", "tool_calls")

    async def _resolved(self, items: list[Json]) -> list[Json]:
        """With stored items in the place of references. Each response is read once."""
        wanted: dict[str, list[tuple[int, int]]] = {}  # places in the input and in its output
        for index, item in enumerate(items):
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                if not (found := _ITEM_ID.fullmatch(str(item.get("id")))):
                    raise _no_item(index)
                wanted.setdefault(f"resp_{found[1]}", []).append((index, int(found[2])))
        resolved = list(items)
        for response_id, places in wanted.items():
            response = await self._store.get(response_id)
            for index, place in places:
                if not response or place >= len(response["output"]):
                    raise _no_item(index)
                resolved[index] = response["output"][place]
                self.held += len(str(resolved[index]))
                self._store.check_size(self.held, f"input[{index}]")
        return resolved

    def _opening(self) -> Iterable[Json]:
        response = self._response("in_progress")
        return [
            {"type": f"response.{name}", "response": response}
            for name in ("created", "in_progress")
        ]

    def _opened(self, block: Block) -> Iterable[Json]:
        item = self._item(block, done=False)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "response.content_part.added", part=_part(block))

    def _grew(self, block: Block, text: str, scores: list[Json]) -> Json:
        event = self._about(block, f"{_KINDS[block.kind][1]}.delta", delta=text)
        return event | {"logprobs": scores} if block.kind == "text" else event

    def _closed(self, block: Block) -> Iterable[Json]:
        name, item = f"{_KINDS[block.kind][1]}.done", self._item(block, done=True)
        if block.kind == "call":
            yield self._about(block, name, name=block.name, arguments=item["arguments"])
        else:
            (part,) = item["content"]
            yield self._about(
                block, name, **{k: part[k] for k in part.keys() & {"text", "logprobs"}}
            )
            yield self._about(block, "response.content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _event(self, event: Json) -> bytes:
        event["sequence_number"] = next(self._numbers)
        return super()._event(event)

    def _about(self, block: Block, kind: str, /, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._id(block), "output_index": block.index, **fields}
        return event if block.kind == "call" else event | {"content_index": 0}

    def _id(self, block: Block) -> str:
        return f"{_KINDS[block.kind][0]}_{self._key}{block.index}"

    def _item(self, block: Block, done: bool) -> Json:
        cut = block is self._blocks[-1] and not self._ended_well
        if block.kind == "call":
            cut = block.arguments() is None
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            call = {
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text.getvalue(),
            }
            return item | {"type": "function_call", **call}
        item["content"] = [_part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _turn(self) -> Json:
        """The answer as a chat's message."""
        turn = Transcript({})
        turn.assistant("")
        for block in self._blocks:
            add_item(self._item(block, done=True), "", turn)
        return turn.messages[0]

    def _response(self, status: str) -> Json:
        blank: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._extra, **self._asked, "status": status, **blank}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


class InputTokens(ResponsesTranslator):
    counts = True

    def counted(self, tokenized: Json) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokenized["count"]}


def _no_item(index: int) -> ApiError:
    return ApiError(404, "not_found", "No stored response has this item.", f"input[{index}].id")


def _part(block: Block) -> Json:
    text = block.text.getvalue()
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return part | block.scores.close()
