"""Which sequences hold cache blocks and state slots, and which wait for them."""

from bisect import insort
from operator import attrgetter

from vlserve.engine.scheduler.blocks import BlockPool
from vlserve.engine.scheduler.sequence import Sequence
from vlserve.engine.scheduler.states import Stateless, States
from vlserve.messages import Capacity

RANK = attrgetter("rank")


class CacheManager:
    """Rank is strict: a sequence that lacks a seat or a block takes it from the last one."""

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = BlockPool(capacity.num_blocks)
        self.block_size = capacity.block_size
        self.seats = min(capacity.max_num_seqs, capacity.max_num_batched_tokens)
        self.prefix_caching = prefix_caching
        self.states = (
            States(capacity, self.seats, prefix_caching) if capacity.state_slots else Stateless()
        )
        self.running: list[Sequence] = []  # both in order of rank
        self.waiting: list[Sequence] = []
        self.preemptions = self.prefix_queries = self.prefix_hits = 0

    def add(self, seq: Sequence) -> None:
        insort(self.waiting, seq, key=RANK)

    def remove(self, seq: Sequence, *, forget: bool = False) -> None:
        (self.running if seq.blocks else self.waiting).remove(seq)
        self.pool.release(seq.blocks, forget=forget)
        self.states.release(seq, forget)
        seq.blocks, seq.announced = (), 0

    def grow(self) -> None:
        """Give each running sequence room for its next token."""
        for seq in self.running:  # preemption shortens the list from its end
            if seq.limit > seq.length > len(seq.blocks) * self.block_size:
                while seq.blocks and self.pool.free == 0:
                    self.preempt(self.running[-1])
                if seq.blocks:
                    seq.blocks += (self.pool.take(),)

    def reserve(self, seq: Sequence, tokens: int) -> int:
        """Room for up to this many tokens, from blocks that no one is about to need. How many."""
        while len(seq.blocks) * self.block_size < tokens and self.pool.free > len(self.running):
            seq.blocks += (self.pool.take(),)
        return min(tokens, len(seq.blocks) * self.block_size)

    def admit(self) -> None:
        """Seat waiting sequences in order, each with blocks for the tokens that it has now."""
        index = 0
        while index < len(self.waiting):
            seq = self.waiting[index]
            if seq.in_flight or (len(self.running) >= self.seats and not self._outranks(seq)):
                return
            found = self._cached_prefix(seq)
            usable = self.states.usable(seq, len(found))
            if self._being_computed(seq, len(found)) or self.states.coming(seq, usable):
                index += 1
            elif self._seat(seq, found[:usable]):
                self.states.seat(seq, len(found))
            else:
                return

    def publish(self, seq: Sequence, start: int, stop: int) -> None:
        """Tokens [start, stop) are safely in the sequence's blocks."""
        seq.computed = stop
        self.states.commit(seq, start, stop)
        first, full = start // self.block_size, stop // self.block_size
        if self.prefix_caching and first < full:
            for index in range(first, full):
                self.pool.publish(seq.blocks[index], seq.key(index))

    def preempt(self, seq: Sequence) -> None:
        """It waits again, and then recomputes what the prefix cache has not kept."""
        self.remove(seq)
        seq.computed = seq.planned = 0
        self.add(seq)
        self.preemptions += 1

    def _outranks(self, seq: Sequence) -> bool:
        return bool(self.running) and seq.rank < self.running[-1].rank

    def _reusable_blocks(self, seq: Sequence) -> int:
        """The last token is always run, for its logits."""
        reuses = self.prefix_caching and not seq.scoring
        return (len(seq.tokens) - 1) // self.block_size if reuses else 0

    def _cached_prefix(self, seq: Sequence) -> list[int]:
        hits = []
        for index in range(self._reusable_blocks(seq)):
            if (block := self.pool.find(seq.key(index))) is None:
                break
            hits.append(block)
        return hits

    def _being_computed(self, seq: Sequence, index: int) -> bool:
        """Whether the first missing block is worth waiting for: so `n` choices share a prefill."""
        stop = (index + 1) * self.block_size
        return index < self._reusable_blocks(seq) and any(
            other.rank < seq.rank
            and other.computed < stop <= len(other.tokens)
            and other.key(index) == seq.key(index)
            for other in self.running
        )

    def _seat(self, seq: Sequence, hits: list[int]) -> bool:
        fresh = -(-len(seq.tokens) // self.block_size) - len(hits)
        # A spare block for each sequence ahead, or their next tokens would undo this at once.
        spare = sum(other.rank < seq.rank for other in self.running)
        while len(self.running) >= self.seats or self.pool.free < fresh + spare + sum(
            self.pool.owners[block] == 0 for block in hits
        ):
            if not self._outranks(seq):
                return False
            self.preempt(self.running[-1])
        self.pool.share(hits)
        seq.blocks = (*hits, *(self.pool.take() for _ in range(fresh)))
        seq.computed = seq.planned = seq.cached = len(hits) * self.block_size
        self.waiting.remove(seq)
        insort(self.running, seq, key=RANK)
        if self.prefix_caching and not seq.admitted_before:
            self.prefix_queries += len(seq.tokens)
            self.prefix_hits += seq.cached
        seq.admitted_before = True
        return True
