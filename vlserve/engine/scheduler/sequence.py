"""One request's state in the scheduler."""

import hashlib
from array import array
from collections.abc import Iterator

from vlserve.messages import FinishReason, Submit
from vlserve.types import ImageSpan


class Sequence:
    """`computed <= planned <= length` always holds; they differ by the steps in flight."""

    def __init__(self, submit: Submit, block_size: int, max_model_len: int) -> None:
        self.id = submit.seq
        self.background = submit.background
        self.isolated = submit.isolated
        self.rank = (submit.background, submit.seq)  # the lower one goes first, in everything
        self.spans = submit.prompt.spans
        self.prompt_length = len(submit.prompt.token_ids)
        self.tokens = [*submit.prompt.token_ids, *submit.output]
        self.stop_tokens = frozenset(submit.params.stop_token_ids)
        self.limit = min(self.prompt_length + submit.params.max_tokens, max_model_len)
        self.block_size = block_size

        self.blocks: tuple[int, ...] = ()  # empty while waiting
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.planned = 0
        self.drawing = 0  # tokens being drawn by steps in flight
        self.in_flight = 0  # chunks
        self.cached = 0  # the prefix-cache hit that no chunk has reported yet
        self.admitted_before = False
        self.images_seen = 0  # spans that the hit statistics have counted
        self._keys: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.drawing

    @property
    def decoding(self) -> bool:
        """One token is left to run, and it needs no image."""
        return self.length - self.planned <= 1 and self.next_span() is None

    def finish_reason(self) -> FinishReason | None:
        """Asked after a token was appended."""
        if self.tokens[-1] in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def spans_ahead(self) -> Iterator[tuple[int, ImageSpan]]:
        """The spans that are not wholly planned yet, with their indices."""
        return ((i, span) for i, span in enumerate(self.spans) if span.end > self.planned)

    def next_span(self) -> ImageSpan | None:
        if not self.spans or self.spans[-1].end <= self.planned:
            return None
        return next(self.spans_ahead())[1]

    def key(self, block: int) -> bytes:
        """Names a full block by all that its keys and values depend on: the whole prefix."""
        while len(self._keys) <= block:
            start = len(self._keys) * self.block_size
            stop = start + self.block_size
            digest = hashlib.sha256(self._keys[-1] if self._keys else bytes(32))
            digest.update(array("q", self.tokens[start:stop]))
            for span in self.spans:
                if span.offset < stop and span.end > start:
                    digest.update(repr((span.offset, span.digest, span.time_step)).encode())
            self._keys.append(digest.digest())
        return self._keys[block]
