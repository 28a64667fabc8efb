"""From events to the replies of chat and completions, whole or as server-sent events."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec import structs

from vlserve.errors import ApiError, invalid
from vlserve.protocols.openai import schema
from vlserve.protocols.openai.requests import read
from vlserve.serving.events import (
    Answer,
    Call,
    Delta,
    Event,
    Extra,
    PromptScored,
    Score,
    Started,
    Usage,
)
from vlserve.serving.request import Json, Prompts, Request
from vlserve.serving.translator import Translator

# What OpenAI reports for an impossible token: JSON has no infinity.
LEAST_LOGPROB = -9999.0

_encode = msgspec.json.Encoder().encode


class Columns:
    """Lists by name, which grow encoded: as objects, scores take ten times the room."""

    def __init__(self) -> None:
        self._columns: defaultdict[str, bytearray] = defaultdict(lambda: bytearray(b"["))

    def add(self, columns: Json) -> int:
        """No list may be empty. Returns how many bytes they took."""
        size = 0
        for name, values in columns.items():
            self._columns[name] += (encoded := _encode(values))[1:-1] + b","
            size += len(encoded)
        return size

    def close(self) -> Json:
        for column in self._columns.values():
            column[-1:] = b"]"
        return {name: msgspec.Raw(column) for name, column in self._columns.items()}


class _Kept:
    """One choice of a whole reply."""

    def __init__(self) -> None:
        self.answer = Answer()
        self.extra = Extra()
        self.scores, self.prompt_scores = Columns(), Columns()


class _OpenAI(Translator):
    endpoint: str
    id_prefix: str
    whole_object: str
    chunk_object: str
    beside_scores: Json = {}

    async def read(self, body: Json, may_stream: bool) -> Request:
        request = read(self.endpoint, body)
        wire = request.sampling
        assert isinstance(wire, schema.Generate)
        self.streams = request.stream = request.stream and may_stream
        self._token_ids, self._prompt_logprobs = wire.return_token_ids, wire.prompt_logprobs
        echoes = isinstance(request.input, Prompts) and request.input.echo
        self._echo_logprobs = request.logprobs if echoes else None
        self._with_usage = bool(wire.stream_options and wire.stream_options.include_usage)
        self._head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": int(time.time()),
            "model": self.model,
        }
        # All of a chunk but its choice is encoded once.
        self._before = b"data: " + _encode(self._head)[:-1] + b',"choices":['
        self._after = b'],"usage":null}\n\n' if self._with_usage else b"]}\n\n"
        return request

    def add(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return self._chunk(event) if self.streams else self._keep(event)
        if isinstance(event, PromptScored):
            return self._prompt_scored(event.index, event.scores)
        if isinstance(event, Started):
            self._kept, self.held = defaultdict[int, _Kept](_Kept), 0
            self._opening = b""
            self._start(event.choices, event.prompts if self._token_ids else ())
            return b""
        self._usage = event
        return _event(self._reply([])) if self.streams and self._with_usage else b""

    async def whole(self) -> Json:
        choices = []
        for index, kept in sorted(self._kept.items()):
            answer = kept.answer
            text, reasoning = answer.text.getvalue(), answer.reasoning.getvalue()
            delta = Delta(index, text, answer.tokens, reasoning, answer.calls)
            delta.finish, delta.extra = answer.finish, kept.extra
            choices.append(self._choice(delta, kept.scores.close()))
            (self._head if self.endpoint == schema.CHAT else choices[-1]).update(
                kept.prompt_scores.close()
            )
            self._head |= kept.extra.reply
        return self._reply(choices)

    async def last(self, error: ApiError | None) -> bytes:
        return (_event(error.body()) if error else b"") + b"data: [DONE]\n\n"

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """The choice with its index and what was said."""

    @abstractmethod
    def _columns(self, scores: Sequence[Score]) -> Json:
        """Lists by name, each with one item for each score."""

    @abstractmethod
    def _start(self, choices: int, prompts: Sequence[Sequence[int]]) -> None:
        """`prompts` are the token ids to tell, each in the place where vLLM does."""

    def _prompt_scored(self, index: int, scores: Sequence[Score]) -> bytes:
        if self._prompt_logprobs is not False and (index == 0 or self.endpoint != schema.CHAT):
            ranked = [_ranked(score, self._prompt_logprobs) for score in scores]
            self.held += self._kept[index].prompt_scores.add({"prompt_logprobs": ranked})
        if self._echo_logprobs is None:
            return b""
        cut = [structs.replace(score, top=score.top[: self._echo_logprobs]) for score in scores]
        return self.add(Delta(index, scores=cut))

    def _chunk(self, delta: Delta) -> bytes:
        said = delta.text or delta.reasoning or delta.calls or delta.finish
        if not (said or delta.scores or delta.extra or self._token_ids):
            return b""
        choice = self._choice(delta, self._columns(delta.scores) if delta.scores else None)
        opening, self._opening = self._opening, b""
        if delta.extra and delta.extra.reply:
            return opening + _event({**self._head, "choices": [choice], **delta.extra.reply})
        return b"".join((opening, self._before, _encode(choice), self._after))

    def _keep(self, delta: Delta) -> bytes:
        kept = self._kept[delta.index]
        self.held += kept.answer.add(delta)
        if delta.scores:
            self.held += kept.scores.add(self._columns(delta.scores))
        if delta.extra:
            kept.extra.reply |= delta.extra.reply
            kept.extra.choice |= delta.extra.choice
            kept.extra.message |= delta.extra.message
        return b""

    def _choice(self, delta: Delta, columns: Json | None) -> Json:
        choice = self._content(delta)
        choice["logprobs"] = columns | self.beside_scores if columns else None
        choice["finish_reason"] = delta.finish
        if self._token_ids:
            choice["token_ids"] = delta.tokens
        return choice | delta.extra.choice if delta.extra else choice

    def _reply(self, choices: list[Json]) -> Json:
        extra = self._usage.extra or Extra()
        usage = _usage(self._usage) | extra.usage
        return {**self._head, "choices": choices, "usage": usage, **extra.reply}


class ChatTranslator(_OpenAI):
    endpoint = schema.CHAT
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    beside_scores = {"refusal": None}

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if delta.reasoning:  # vLLM's name, and SGLang's and DeepSeek's
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        if delta.extra:
            message |= delta.extra.message
        if self.streams:
            return {"index": delta.index, "delta": message}
        return {"index": delta.index, "message": {"role": "assistant", "refusal": None, **message}}

    def _call(self, call: Call) -> Json:
        place = {"index": call.index} if self.streams else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id or new_id("call"), "type": "function", "function": function}

    def _columns(self, scores: Sequence[Score]) -> Json:
        return {"content": [logprob(score) for score in scores]}

    def _start(self, choices: int, prompts: Sequence[Sequence[int]]) -> None:
        told = {"prompt_token_ids": prompts[0]} if prompts else {}
        if not self.streams:
            self._head |= told
            return
        # Clients' stream helpers need the choices to appear in order, whichever is first.
        role = Extra(message={"role": "assistant"})
        usage = {"usage": None} if self._with_usage else {}
        for index in range(choices):
            choice = self._choice(Delta(index, extra=role), None)
            self._opening += _event({**self._head, "choices": [choice], **usage, **told})
            told = {}


class CompletionTranslator(_OpenAI):
    endpoint = schema.COMPLETIONS
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _start(self, choices: int, prompts: Sequence[Sequence[int]]) -> None:
        encoded = [msgspec.Raw(_encode(prompt)) for prompt in prompts]
        each = [ids for ids in encoded for _ in range(choices // len(prompts))]
        self._untold = dict(enumerate(each))
        self.held += 0 if self.streams else sum(map(len, each))

    def _content(self, delta: Delta) -> Json:
        choice = {"index": delta.index, "text": delta.text}
        if ids := self._untold.pop(delta.index, None):
            choice["prompt_token_ids"] = ids
        return choice

    def _columns(self, scores: Sequence[Score]) -> Json:
        return {
            "tokens": [_label(score) for score in scores],
            "token_logprobs": [_finite(score) for score in scores],
            "top_logprobs": [_top(score) for score in scores],
            "text_offset": [score.offset for score in scores],
        }


class Tokenize(ChatTranslator):
    counts = True

    async def read(self, body: Json, may_stream: bool) -> Request:
        if body.get("prompt") is None or "messages" in body:
            return read(schema.CHAT, body)
        if not isinstance(body["prompt"], str):
            raise invalid("prompt must be a string.", "prompt")
        return read(schema.COMPLETIONS, body)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def logprob(score: Score) -> Json:
    return {**_scored(score), "top_logprobs": [_scored(other) for other in score.top]}


def _scored(score: Score) -> Json:
    return {"token": _label(score), "logprob": _finite(score), "bytes": list(score.data)}


def _label(score: Score) -> str:
    """Part of a character is written as escapes, so that no two tokens look alike."""
    return score.data.decode(errors="backslashreplace")


def _finite(score: Score) -> float | None:
    return None if score.logprob is None else max(LEAST_LOGPROB, score.logprob)


def _top(score: Score) -> Json | None:
    return None if score.logprob is None else {_label(s): _finite(s) for s in (*score.top, score)}


def _ranked(score: Score, alternatives: int) -> Json | None:
    """An entry of vLLM's `prompt_logprobs`, in which the prompt's own token comes first."""
    if score.logprob is None:
        return None
    return {
        str(each.token): {"logprob": _finite(each), "rank": rank, "decoded_token": _label(each)}
        for rank, each in ((score.rank, score), *enumerate(score.top[:alternatives], 1))
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


def _event(data: Json) -> bytes:
    return b"data: " + _encode(data) + b"\n\n"
