"""Which slots hold the states of a model's recurrent layers.

A state sums up all of a sequence's tokens, and advances in place: no token can run twice, and no
part can be shared. So a sequence starts only at position 0, or where a snapshot was taken.
"""

from dataclasses import dataclass, field

from vlserve.engine.scheduler.blocks import BlockPool
from vlserve.engine.scheduler.sequence import Sequence
from vlserve.messages import Capacity, Chunk, StateSlots

# A chat template may end a prompt with tokens that the next turn drops: Qwen3.5's `<think>` opening
# is up to four. A snapshot stays this far from the end.
UNSETTLED_TOKENS = 8


class Stateless:
    """A model of attention alone: its blocks are all that a sequence needs."""

    def usable(self, seq: Sequence, found: int) -> int:
        """How many of the `found` blocks of its prefix the sequence can start after."""
        return found

    def coming(self, seq: Sequence, usable: int) -> bool:
        """Whether an earlier sequence is about to make more than `usable` blocks usable."""
        return False

    def seat(self, seq: Sequence, found: int) -> None:
        """The sequence starts at `seq.computed`, though `found` blocks were in the cache."""

    def plan(self, seq: Sequence, stop: int) -> tuple[int, StateSlots | None]:
        """Where its next chunk ends, which is `stop` at the latest, and that chunk's slots."""
        return stop, None

    def commit(self, seq: Sequence, start: int, stop: int) -> None:
        """That chunk has succeeded."""

    def spoilt_by(self, chunk: Chunk) -> bool:
        """Whether a sequence has to be seated again after this chunk was abandoned midway."""
        return False

    def release(self, seq: Sequence, forget: bool) -> None:
        """The sequence leaves its seat."""

    def check(self, running: list[Sequence]) -> None:
        """Raise if a slot is leaked or owned twice."""


@dataclass
class _Seat:
    seq: Sequence
    slot: int  # its own
    marks: list[int]  # the positions ahead at which it takes a snapshot, in order
    # By position, the snapshots that its chunks write or read, until the reading one has succeeded.
    snapshots: dict[int, int] = field(default_factory=dict)


class States(Stateless):
    """Each seat has a slot, and the slots that are left over are a cache of snapshots.

    Nothing is copied. A chunk that ends at a mark writes a snapshot's slot in place of its own,
    and a chunk that starts at a snapshot reads that. A snapshot has the key of the block that it
    ends, and is of use only while that block and all before it are cached too.
    """

    def __init__(self, capacity: Capacity, seats: int, prefix_caching: bool) -> None:
        budget = capacity.state_slots - seats
        assert budget >= 0, "a seat has no state slot"
        self.block_size = capacity.block_size
        self.snapshots = BlockPool(budget if prefix_caching else 0)
        self._own = range(budget, capacity.state_slots)
        self._free = list(self._own)  # a stack, so that few distinct slots are ever touched
        self._seats: dict[int, _Seat] = {}

    def usable(self, seq: Sequence, found: int) -> int:
        while found and self.snapshots.find(seq.key(found - 1)) is None:
            found -= 1
        return found

    def coming(self, seq: Sequence, usable: int) -> bool:
        return any(
            seat.seq.rank < seq.rank
            and usable * self.block_size < mark < len(seq.tokens)
            and self._key(seat.seq, mark) == self._key(seq, mark)
            for seat in self._seats.values()
            for mark in seat.marks
        )

    def seat(self, seq: Sequence, found: int) -> None:
        self._seats[seq.id] = seat = _Seat(seq, self._free.pop(), self._marks(seq, found))
        if seq.computed:
            slot = self.snapshots.find(self._key(seq, seq.computed))
            assert slot is not None
            self.snapshots.share([slot])
            seat.snapshots[seq.computed] = slot

    def plan(self, seq: Sequence, stop: int) -> tuple[int, StateSlots]:
        seat, start = self._seats[seq.id], seq.planned
        for mark in [mark for mark in seat.marks if start < mark <= stop]:
            if self.snapshots.free and self.snapshots.find(self._key(seq, mark)) is None:
                seat.snapshots[mark], stop = self.snapshots.take(), mark
                break
            seat.marks.remove(mark)
        source = seat.snapshots.get(start, seat.slot) if start else -1
        return stop, StateSlots(source, seat.snapshots.get(stop, seat.slot))

    def commit(self, seq: Sequence, start: int, stop: int) -> None:
        seat = self._seats[seq.id]
        if start in seat.snapshots:
            self.snapshots.release((seat.snapshots.pop(start),))
        if stop in seat.snapshots:
            self.snapshots.publish(seat.snapshots[stop], self._key(seq, stop))
            seat.marks.remove(stop)

    def spoilt_by(self, chunk: Chunk) -> bool:
        return True

    def release(self, seq: Sequence, forget: bool) -> None:
        if (seat := self._seats.pop(seq.id, None)) is None:
            return
        self._free.append(seat.slot)
        self.snapshots.release(tuple(seat.snapshots.values()))
        for block in range(seq.computed // self.block_size if forget else 0):
            if (slot := self.snapshots.find(seq.key(block))) is not None:
                self.snapshots.share([slot])
                self.snapshots.release((slot,), forget=True)

    def check(self, running: list[Sequence]) -> None:
        seats = self._seats.values()
        self.snapshots.check(tuple(seat.snapshots.values()) for seat in seats)
        slots = sorted([*self._free, *(seat.slot for seat in seats)])
        if slots != list(self._own) or self._seats.keys() != {seq.id for seq in running}:
            raise AssertionError("a state slot is leaked or owned twice")

    def _marks(self, seq: Sequence, found: int) -> list[int]:
        """The prompt's end, for a chat's next turn, and where it parts from an earlier prompt.

        That is the end of a shared system prompt or image, which more requests are likely to share.
        """
        start = seq.computed // self.block_size
        end = (seq.prompt_length - UNSETTLED_TOKENS) // self.block_size
        if end <= start or not self.snapshots.size:
            return []
        blocks = [found, end] if start + 1 < found < end else [end]
        return [block * self.block_size for block in blocks]

    def _key(self, seq: Sequence, position: int) -> bytes:
        return seq.key(position // self.block_size - 1)
