"""A choice as each endpoint writes it, in a whole reply and in a stream's chunk."""

import uuid

from vlserve.messages import Sample
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.protocols.openai.schema import Json
from vlserve.serving.choice import Piece
from vlserve.serving.tool_calls import Call

# What OpenAI reports for an impossible token: JSON has no infinity.
LEAST_LOGPROB = -9999.0


class Shape:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, tokenizer: Tokenizer, logprobs: bool, token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._logprobs = logprobs
        self._token_ids = token_ids
        # Whether a token that adds no text is still worth a chunk.
        self.reports_tokens = logprobs or token_ids

    def whole(self, index: int, piece: Piece) -> Json:
        raise NotImplementedError

    def chunk(self, index: int, piece: Piece) -> Json:
        raise NotImplementedError

    def openings(self, count: int) -> list[Json]:
        """What begins each choice of a stream, if the endpoint has such a chunk."""
        return []

    def _scores(self, piece: Piece) -> Json:
        raise NotImplementedError

    def _choice(self, index: int, key: str, value: object, piece: Piece) -> Json:
        choice = {
            "index": index,
            key: value,
            "logprobs": self._scores(piece) if self._logprobs and piece.samples else None,
            "finish_reason": piece.finish_reason,
        }
        if self._token_ids:
            choice["token_ids"] = [sample.token for sample in piece.samples]
        return choice

    def _label(self, token: int) -> str:
        """Part of a character is written as escapes, so that no two tokens look alike."""
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class ChatShape(Shape):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, index: int, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
        if piece.calls:
            message["content"] = piece.text or None
            message["tool_calls"] = [_tool_call(call) for call in piece.calls]
        return self._choice(index, "message", message, piece)

    def chunk(self, index: int, piece: Piece) -> Json:
        delta: Json = {"content": piece.text}
        if piece.calls:
            delta["content"] = piece.text or None
            delta["tool_calls"] = [{"index": c.index, **_tool_call(c)} for c in piece.calls]
        return self._choice(index, "delta", delta, piece)

    def openings(self, count: int) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._choice(i, "delta", delta, Piece("", [], [], [])) for i in range(count)]

    def _scores(self, piece: Piece) -> Json:
        content = [
            {
                **self._score(sample.token, sample.logprob),
                "top_logprobs": [self._score(*alternative) for alternative in sample.top],
            }
            for sample in piece.samples
        ]
        return {"content": content, "refusal": None}

    def _score(self, token: int, logprob: float | None) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._label(token), "logprob": _finite(logprob), "bytes": data}


class CompletionShape(Shape):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, index: int, piece: Piece) -> Json:
        return self._choice(index, "text", piece.text, piece)

    chunk = whole

    def _scores(self, piece: Piece) -> Json:
        return {
            "tokens": [self._label(sample.token) for sample in piece.samples],
            "token_logprobs": [_finite(sample.logprob) for sample in piece.samples],
            "top_logprobs": [self._top(sample) for sample in piece.samples],
            "text_offset": piece.offsets,
        }

    def _top(self, sample: Sample) -> dict[str, float]:
        scores = (*sample.top, (sample.token, sample.logprob))
        return {self._label(token): _finite(logprob) for token, logprob in scores}


def _tool_call(call: Call) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _finite(logprob: float | None) -> float:
    return LEAST_LOGPROB if logprob is None else max(LEAST_LOGPROB, logprob)
