"""From events to a message, whole or as server-sent events."""

from collections.abc import Iterable

from vlserve.errors import ApiError
from vlserve.protocols.anthropic.requests import OWN_FIELDS, RENAMED, as_chat
from vlserve.protocols.blocks import Block, BlockTranslator
from vlserve.protocols.openai.replies import new_id
from vlserve.serving.request import Json, Request

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Any other end, such as a detected loop, cuts the answer short.
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class MessagesTranslator(BlockTranslator):
    call_prefix = "toolu"
    renamed = RENAMED

    async def read(self, body: Json, may_stream: bool) -> Request:
        return self._request(body, OWN_FIELDS, as_chat(body, self._transcript), may_stream)

    async def whole(self) -> Json:
        content = [_content(block) for block in self._blocks]
        return self._extra | self._message() | {"content": content, **self._stop()}

    async def last(self, error: ApiError | None) -> bytes:
        if error:
            return self._event(self.error(error))
        ending = {"type": "message_delta", "delta": self._stop(), "usage": self._counts()}
        return self._write([ending, {"type": "message_stop"}])

    def error(self, error: ApiError) -> Json:
        return error_body(self._transcript.locate(error))

    def _opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _opened(self, block: Block) -> Iterable[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def _grew(self, block: Block, text: str, scores: list[Json]) -> Json:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _closed(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _message(self) -> Json:
        return {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._counts(),
        }

    def _stop(self) -> Json:
        reason = _STOP_REASONS.get(self._last.finish or "", "max_tokens")
        calls = [block.arguments() for block in self._calls.values()]
        if reason == "end_turn" and calls and None not in calls:
            reason = "tool_use"  # vLLM ends the call of a named function with `stop`
        if reason == "end_turn" and self._last.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop}
        return {"stop_reason": reason, "stop_sequence": None}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


class CountTokens(MessagesTranslator):
    counts = True

    def counted(self, tokenized: Json) -> Json:
        return {"input_tokens": tokenized["count"]}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(
        error.status, "api_error" if error.status >= 500 else "invalid_request_error"
    )
    return {"type": "error", "error": error.body()["error"] | {"type": kind}}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text.getvalue(), "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text.getvalue()}
    arguments = block.arguments() or {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
