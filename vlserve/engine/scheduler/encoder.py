"""Which image embeddings the runner holds, and which encoding a step may do."""

from collections import OrderedDict
from dataclasses import dataclass

from vlserve.messages import Encode
from vlserve.types import ImageSpan


@dataclass
class _Entry:
    tokens: int
    stages: int = 0


class EncoderCache:
    """At most one image is half made at a time: only one's activations are budgeted."""

    def __init__(self, tokens: int, stages: int) -> None:
        self.free = tokens
        self.stages = stages
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # least recently used first
        self._half_made: str | None = None
        self._evicted: list[str] = []
        self._pinned: set[str] = set()
        self._budget = 0
        self._spent = False

    def begin(self, budget: int, wanted: set[str]) -> None:
        """Start planning a step. `wanted` holds each running sequence's next image."""
        self._budget, self._spent, self._pinned = budget, False, wanted
        if self._half_made is not None and self._half_made not in wanted:
            self.discard(self._half_made)

    def use(self, digest: str) -> bool:
        """Whether the embeddings are there. If so, this step does not evict them."""
        entry = self._entries.get(digest)
        if entry is None or entry.stages < self.stages:
            return False
        self._entries.move_to_end(digest)
        self._pinned.add(digest)
        return True

    def encode(self, seq: int, span: ImageSpan) -> Encode | None:
        """As many stages as the step's budget allows, and at least one in each step."""
        stages = max(self._budget // span.length, 0 if self._spent else 1)
        if stages == 0 or self._half_made not in (None, span.digest):
            return None
        if span.digest not in self._entries:
            if not self._make_room(span.length):
                # Later, smaller images must not keep taking the room that this one waits for.
                self._budget, self._spent = 0, True
                return None
            self._entries[span.digest] = _Entry(span.length)
            self.free -= span.length
        entry = self._entries[span.digest]
        work = Encode(seq, span.digest, entry.stages, min(self.stages, entry.stages + stages))
        entry.stages = work.stop
        self._half_made = span.digest if work.stop < self.stages else None
        self._budget = (
            0 if self._half_made else self._budget - (work.stop - work.start) * span.length
        )
        self._spent = True
        self._pinned.add(span.digest)
        return work

    def discard(self, digest: str) -> None:
        """Drop an image, in use or not: whoever needs it encodes it again."""
        if (entry := self._entries.pop(digest, None)) is not None:
            self.free += entry.tokens
        if self._half_made == digest:
            self._half_made = None
        self._evicted.append(digest)

    def take_evicted(self) -> tuple[str, ...]:
        evicted, self._evicted = self._evicted, []
        return tuple(evicted)

    def _make_room(self, tokens: int) -> bool:
        if self.free >= tokens:
            return True
        spare = [digest for digest in self._entries if digest not in self._pinned]
        if self.free + sum(self._entries[digest].tokens for digest in spare) < tokens:
            return False
        for digest in spare:
            if self.free >= tokens:
                break
            self.discard(digest)
        return True
