"""What Responses and Messages share: each is a chat underneath, and answers in a list of blocks."""

import io
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct, field

from vlserve.errors import ApiError, invalid
from vlserve.prompt.conversation import parse_arguments
from vlserve.protocols.openai import read
from vlserve.protocols.openai.replies import Columns, logprob, new_id
from vlserve.protocols.openai.schema import CHAT
from vlserve.serving.events import Delta, Event, Score, Started, Usage
from vlserve.serving.request import Json, Request
from vlserve.serving.translator import Translator

_encode = msgspec.json.Encoder().encode


class Transcript:
    """A chat's messages as they are gathered, and where in the client's body each part was."""

    def __init__(self, renamed: dict[str, str]) -> None:
        self._messages: list[Json] = []
        self._params = dict(renamed)
        # More of the last turn, by field. Adding each block to a string would take quadratic time.
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)

    @property
    def messages(self) -> list[Json]:
        for name, pieces in self._pieces.items():
            self._messages[-1][name] = self._messages[-1].get(name, "") + "".join(pieces)
        self._pieces.clear()
        return self._messages

    def add(self, role: str, content: str | list[tuple[str, Json]], at: str, **more: str) -> None:
        """Each part comes with its own place."""
        here = f"messages[{len(self.messages)}]"
        self._params[here] = at
        parts: str | list[Json]
        if isinstance(content, str):
            parts = content
        else:
            parts = [part for _, part in content]
            self._params |= {f"{here}.content[{i}]": at for i, (at, _) in enumerate(content)}
        self.messages.append({"role": role, "content": parts, **more})

    def assistant(self, at: str, *, text: str = "", reasoning: str = "") -> None:
        """A model's turn is one message, however many blocks it came in."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self.add("assistant", "", at)
        self._pieces["content"].append(text)
        if reasoning:
            self._pieces["reasoning_content"].append(reasoning)

    def call(self, at: str, call_id: str, name: str, arguments: str) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self.assistant(at)
        self._messages[-1].setdefault("tool_calls", []).append(call)

    def locate(self, error: ApiError) -> ApiError:
        """The same error, pointing into the client's body."""
        param = ours = error.param or ""
        while ours and ours not in self._params:
            ours = ours[: max(0, ours.rfind("."), ours.rfind("["))]
        if not ours:
            return error.with_param(param.replace("].function.", "]."))
        return error.with_param(self._params[ours])


class Block(Struct):
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    call_id: str = ""
    text: io.StringIO = field(default_factory=io.StringIO)  # of a call: its arguments
    scores: Columns = field(default_factory=Columns)

    def arguments(self) -> Json | None:
        return parse_arguments(self.text.getvalue())


class BlockTranslator(Translator):
    call_prefix: str
    renamed: dict[str, str]  # chat's fields, and this protocol's names for them

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._transcript = Transcript(self.renamed)
        self._begun = False  # the stream
        self._restart(0)

    def add(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return self._write(self._take(event))
        if isinstance(event, Started):
            self._restart(event.prompt_tokens)
        elif isinstance(event, Usage):
            self._usage = event
            self._extra |= event.extra.reply if event.extra else {}
        return b""

    @abstractmethod
    def _opening(self) -> Iterable[Json]:
        """A stream's first events."""

    @abstractmethod
    def _opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str, scores: list[Json]) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterable[Json]: ...

    def _request(self, body: Json, own: Collection[str], chat: Json, may_stream: bool) -> Request:
        """Fields that are not the protocol's `own` go on as a chat's, such as vLLM's extensions."""
        others = {name: value for name, value in body.items() if name not in own}
        given = {name: value for name, value in chat.items() if value is not None}
        fields = {"separate_reasoning": True, **others, **given}
        request = read(CHAT, fields | {"messages": self._transcript.messages})
        if request.sampling.n > 1 or request.prompt_logprobs is not None:
            param = "n" if request.sampling.n > 1 else "prompt_logprobs"
            raise invalid(f"{param} needs {CHAT}.", param, "unsupported_parameter")
        self.streams = request.stream = request.stream and may_stream
        return request

    def _write(self, events: Iterable[Json]) -> bytes:
        events = list(events)
        if not (self.streams and events):
            return b""
        if not self._begun:
            self._begun, events = True, [*self._opening(), *events]
        return b"".join(map(self._event, events))

    def _event(self, event: Json) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), _encode(event))

    def _restart(self, prompt_tokens: int) -> None:
        self._blocks: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._scores: list[Score] = []  # of tokens whose text has not come out yet
        self._last = Delta(0)
        self._usage = Usage(prompt_tokens=prompt_tokens)
        self._extra: Json = {}

    def _take(self, delta: Delta) -> Iterator[Json]:
        self._last = delta
        self._scores += delta.scores
        if delta.extra:
            self._extra |= delta.extra.reply
        if delta.reasoning:
            yield from self._say("reasoning", delta.reasoning, ())
        if delta.text:
            yield from self._say("text", delta.text, self._scores)
        for call in delta.calls:
            if call.index not in self._calls:
                yield from self._open("call", call.name or "", call.id or new_id(self.call_prefix))
                self._calls[call.index] = self._blocks[-1]
            if call.arguments:
                yield self._grow(self._calls[call.index], call.arguments, ())
        if delta.reasoning or delta.text or delta.calls:
            self._scores = []
        if delta.finish:
            if not self._blocks:
                yield from self._open("text")
            yield from self._closed(self._blocks[-1])

    def _say(
        self, kind: Literal["reasoning", "text"], text: str, scores: Sequence[Score]
    ) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._open(kind)
        yield self._grow(self._blocks[-1], text, scores)

    def _open(
        self, kind: Literal["reasoning", "text", "call"], name: str = "", call_id: str = ""
    ) -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1])
        self._blocks.append(Block(len(self._blocks), kind, name, call_id))
        yield from self._opened(self._blocks[-1])

    def _grow(self, block: Block, text: str, scores: Sequence[Score]) -> Json:
        self.held += block.text.write(text)
        written = [logprob(score) for score in scores]
        if written:
            self.held += block.scores.add({"logprobs": written})
        return self._grew(block, text, written)


def function_tool(
    name: str, description: str | None, schema: Json | None, strict: bool | None
) -> Json:
    fields = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def unsupported(param: str, what: str, advice: str = "") -> ApiError:
    message = f"{what[:100]} is not supported{advice and ': '}{advice}."
    return invalid(message, param, "unsupported_parameter")
