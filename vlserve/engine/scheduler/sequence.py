"""One request's state in the scheduler."""

import hashlib
from array import array
from collections.abc import Iterator
from functools import cached_property

from vlserve.engine.scheduler.drafter import Drafter
from vlserve.engine.scheduler.loops import LoopDetector
from vlserve.messages import FinishReason, Sample, Submit
from vlserve.types import ImageSpan


class Sequence:
    """`computed <= planned <= length` always holds; they differ by the steps in flight."""

    def __init__(self, submit: Submit, block_size: int, max_model_len: int) -> None:
        self.id = submit.seq
        self.background = submit.background
        self.isolated = submit.isolated
        self.rank = (submit.background, submit.seq)  # the lower one goes first, in everything
        self.prompt, self.params = submit.prompt, submit.params
        self.spans = submit.prompt.spans
        self.images_end = self.spans[-1].end if self.spans else 0
        self.prompt_length = len(submit.prompt.token_ids)
        self.tokens = [*submit.prompt.token_ids, *submit.output]
        self.stop_tokens = frozenset(submit.params.stop_token_ids)
        self.limit = min(self.prompt_length + submit.params.max_tokens, max_model_len)
        self.block_size = block_size

        self.blocks: tuple[int, ...] = ()  # empty while waiting
        self.announced = 0  # how many of them the runner has been told of
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.planned = 0
        self.drawing = 0  # tokens being drawn by steps in flight
        self.in_flight = 0  # chunks
        self.cached = 0  # the prefix-cache hit that no chunk has reported yet
        self.admitted_before = False
        self.images_seen = 0  # spans that the hit statistics have counted
        self.speculates = True
        self.forced: tuple[int, ...] = ()  # what its grammar demands after `tokens`
        self._keys: list[bytes] = []
        self._loops = None
        if submit.params.repetition_detection is not None:
            self._loops = LoopDetector(submit.params.repetition_detection)
            for token in submit.output:
                self._loops.feed(token)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.drawing

    @property
    def decoding(self) -> bool:
        """One token is left to run, and it needs no image."""
        return self.images_end <= self.planned >= len(self.tokens) + self.drawing - 1

    @property
    def scoring(self) -> bool:
        """Its prompt's log-probabilities are still owed, so every prompt token has to run."""
        return self.params.prompt_logprobs is not None and self.length == self.prompt_length

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.prompt.token_ids, self.params.prediction, self.prompt.text_layer)

    def append(self, sample: Sample) -> FinishReason | None:
        """Take a drawn token. A reason is given if it is the last."""
        self.tokens.append(sample.token)
        self.forced = sample.forced
        if sample.token in self.stop_tokens:
            return "stop"
        looped = self._loops is not None and self._loops.feed(sample.token)
        if looped and len(self.tokens) - self.prompt_length >= self.params.min_tokens:
            return "repetition"
        return "length" if len(self.tokens) >= self.limit else None

    def announce_blocks(self) -> tuple[int, tuple[int, ...]]:
        """For a chunk: how many blocks the runner knows of, and the rest."""
        kept, self.announced = self.announced, len(self.blocks)
        return kept, self.blocks[kept:]

    def spans_ahead(self) -> Iterator[tuple[int, ImageSpan]]:
        """The spans that are not wholly planned yet, with their indices."""
        return ((i, span) for i, span in enumerate(self.spans) if span.end > self.planned)

    def next_span(self) -> ImageSpan | None:
        return next(self.spans_ahead())[1] if self.planned < self.images_end else None

    def key(self, block: int) -> bytes:
        """Names a full block by all that its keys and values depend on: the whole prefix."""
        while len(self._keys) <= block:
            start = len(self._keys) * self.block_size
            stop = start + self.block_size
            digest = hashlib.sha256(self._keys[-1] if self._keys else self._root())
            digest.update(array("q", self.tokens[start:stop]))
            for span in self.spans:
                if span.offset < stop and span.end > start:
                    digest.update(repr((span.offset, span.digest, span.time_step)).encode())
            self._keys.append(digest.digest())
        return self._keys[block]

    def _root(self) -> bytes:
        """It is of another hash than the keys, so that no salt can stand for a prefix."""
        return hashlib.blake2s(self.prompt.cache_salt.encode()).digest()
