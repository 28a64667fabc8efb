"""Slots for the recurrent states of a script's chunks.

A bundle records none, so that any part of it can run on any machine. A state is known by what it
sums up: its sequence and position or, where some sequence had a cache hit, the prefix itself.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from vlserve.errors import UsageError
from vlserve.journal.bundle import Chunk
from vlserve.messages import StateSlots, Submit


class States:
    def __init__(
        self, slots: int, submits: Mapping[int, Submit], hits: Iterable[tuple[int, int]]
    ) -> None:
        """`hits` are sequences and the positions at which they started."""
        self._count = slots
        self._submits = submits
        self._free = list(reversed(range(slots)))
        self._held: dict[Hashable, int] = {}  # the oldest first
        self._snapshots: dict[int, set[Hashable]] = {}  # those that are wanted, by position
        self._pinned: list[Chunk] = []
        for seq, position in hits if slots else ():
            self._want(seq, position)

    def reserve(self, chunks: Sequence[Chunk]) -> None:
        """What these chunks read is kept while the states of the others are rebuilt."""
        self._pinned = list(chunks)

    def first_gap(self, chunk: Chunk, hit: int, filled: int) -> int:
        """The last position up to `filled` from which the chunk's sequence can go on."""
        if not self._count:
            return filled
        if filled == chunk.start and self._find(chunk.seq, filled):
            return filled
        self._want(chunk.seq, hit)
        return hit if hit <= filled and self._find(chunk.seq, hit) else 0

    def advance(self, chunks: Sequence[Chunk]) -> list[StateSlots | None]:
        if not self._count:
            return [None] * len(chunks)
        names = [self._find(chunk.seq, chunk.start) for chunk in chunks]
        sources = [self._held[name] if name else -1 for name in names]
        targets = []
        for chunk, name in zip(chunks, names, strict=True):
            # A snapshot is left as it is, unless there is no other slot and no other reader.
            slot = None if name == (chunk.seq, chunk.start) else self._take(names)
            if slot is None and (not name or names.count(name) > 1):
                raise UsageError(
                    f"a step needs more than this machine's {self._count} slots for recurrent "
                    "states: it has too little memory"
                )
            targets.append(self._held.pop(name) if slot is None else slot)
        for chunk, slot in zip(chunks, targets, strict=True):
            prefix = self._wanted(chunk.seq, chunk.end)
            name = prefix if prefix and prefix not in self._held else (chunk.seq, chunk.end)
            if name in self._held:  # it has been here before, and was preempted
                self._free.append(self._held.pop(name))
            self._held[name] = slot
        return list(map(StateSlots, sources, targets))

    def _take(self, read: list[Hashable]) -> int | None:
        if self._free:
            return self._free.pop()
        kept = {*read, *(self._find(chunk.seq, chunk.start) for chunk in self._pinned)}
        return next((self._held.pop(name) for name in self._held if name not in kept), None)

    def _find(self, seq: int, position: int) -> Hashable:
        """The name under which that state is held, if it is."""
        names = ((seq, position), self._wanted(seq, position))
        return next((name for name in names if name in self._held), None)

    def _want(self, seq: int, position: int) -> None:
        if position:
            self._snapshots.setdefault(position, set()).add(self._prefix(seq, position))

    def _wanted(self, seq: int, position: int) -> Hashable:
        wanted = self._snapshots.get(position)
        return prefix if wanted and (prefix := self._prefix(seq, position)) in wanted else None

    def _prefix(self, seq: int, position: int) -> Hashable:
        prompt, output = self._submits[seq].prompt, self._submits[seq].output
        spans = tuple(span for span in prompt.spans if span.offset < position)
        return (prompt.token_ids + output)[:position], spans
