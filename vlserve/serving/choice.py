"""One choice of a reply, as it grows token by token."""

from itertools import groupby

from msgspec import Struct

from vlserve.messages import Sample
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.serving import tool_calls
from vlserve.serving.detokenize import Detokenizer
from vlserve.serving.prepare import Job
from vlserve.serving.tool_calls import Call, ToolCallParser


class Piece(Struct):
    """A stretch of a choice. A stream sends each as it comes; a whole reply is their sum."""

    text: str
    calls: list[Call]
    samples: list[Sample]
    offsets: list[int]  # where each sample's text starts
    finish_reason: str | None = None


class Choice:
    def __init__(self, job: Job, index: int, tokenizer: Tokenizer) -> None:
        request, draw = job.request, job.draws[index]
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self.index = index
        self.tokens = 0
        self.stopped = False  # by its text, which the engine knows nothing of
        self._stop_ids = frozenset(draw.params.stop_token_ids)
        self._keep_stop = request.include_stop_str_in_output
        self._detokenizer = Detokenizer(
            tokenizer,
            [stop for stop in stops if stop],
            keep_stop=request.include_stop_str_in_output,
            skip_special=request.skip_special_tokens,
            visible=(tool_calls.OPEN, tool_calls.CLOSE) if job.tools else (),
            min_tokens=request.min_tokens,
        )
        self._parser = ToolCallParser(job.tools, job.max_calls) if job.tools else None

    def feed(self, sample: Sample) -> Piece:
        self.tokens += 1
        offsets = [self._detokenizer.length]
        silent = sample.token in self._stop_ids and not self._keep_stop
        text = "" if silent else self._detokenizer.feed(sample.token)
        self.stopped = self._detokenizer.stopped
        if self._parser is None:
            return Piece(text, [], [sample], offsets)
        text, calls = self._parser.feed(text)
        self.stopped |= self._parser.done
        return Piece(text, calls, [sample], offsets)

    def finish(self, engines_reason: str | None) -> Piece:
        reason = "stop" if self.stopped else engines_reason
        text = self._detokenizer.flush()
        if self._parser is None:
            return Piece(text, [], [], [], reason)
        text, calls = self._parser.finish(text)
        if reason == "stop" and self._parser.called:
            reason = "tool_calls"
        return Piece(text, calls, [], [], reason)


def join(pieces: list[Piece]) -> Piece:
    calls = [call for piece in pieces for call in piece.calls]
    return Piece(
        "".join(piece.text for piece in pieces),
        [
            Call(first.index, first.name, "".join([first.arguments, *(c.arguments for c in rest)]))
            for _, (first, *rest) in groupby(calls, lambda call: call.index)
        ],
        [sample for piece in pieces for sample in piece.samples],
        [offset for piece in pieces for offset in piece.offsets],
        pieces[-1].finish_reason,
    )
