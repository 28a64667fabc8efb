"""Decides what each step runs, under one token budget: `plan`, then `commit` or `undo`."""

from dataclasses import dataclass, field

from vlserve.engine.scheduler.cache_manager import CacheManager
from vlserve.engine.scheduler.encoder import EncoderCache
from vlserve.engine.scheduler.sequence import Sequence
from vlserve.engine.scheduler.speculation import Speculation
from vlserve.messages import (
    Capacity,
    Chunk,
    Encode,
    FinishReason,
    Load,
    Sample,
    Step,
    Stepped,
    Submit,
)

# While live requests decode, background prompts get one step in this many.
BACKGROUND_PERIOD = 16
# For this many steps after a live request arrives, background prompts take a quarter of the budget
# at most: the next live request would have to wait for their step to end.
CAUTIOUS_STEPS = 256
# After running out of memory, budgets double again once this many steps have succeeded.
REGROWTH_STEPS = 64


@dataclass
class _Plan:
    tokens: int  # what is left of the budget
    encodes: list[Encode] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class Scheduler:
    """A step may be planned before the one before it is committed; they commit in order."""

    def __init__(self, capacity: Capacity, prefix_caching: bool = True) -> None:
        self.capacity = capacity
        self.sequences: dict[int, Sequence] = {}
        self.cache = CacheManager(capacity, prefix_caching)
        self.encoder = EncoderCache(capacity.encoder_cache_tokens, capacity.encoder_stages)
        self.speculation = Speculation(capacity, self.cache, self.sequences)
        self._token_budget = capacity.max_num_batched_tokens
        self._encoder_budget = capacity.encoder_budget
        self._good_steps = 0
        self._index = 0
        self._in_flight = 0
        self._turn = 0
        self._cautious_until = 0
        # Suspects are running, so no step may overlap other work: a fault must point at one thing.
        self.isolating = False
        self._image_queries = self._image_hits = 0

    def add(self, submit: Submit) -> None:
        seq = Sequence(submit, self.capacity.block_size, self.capacity.max_model_len)
        self.sequences[seq.id] = seq
        self.cache.add(seq)
        if not seq.background:
            self._cautious_until = self._index + CAUTIOUS_STEPS

    def abort(self, seq_id: int) -> None:
        if (seq := self.sequences.pop(seq_id, None)) is not None:
            self.cache.remove(seq)

    def rejoin(self, seq_id: int) -> None:
        if seq_id in self.sequences:
            self.sequences[seq_id].isolated = False

    def load(self) -> Load:
        cache = self.cache
        return Load(
            len(cache.running),
            len(cache.waiting),
            1 - cache.pool.free / cache.pool.size,
            cache.preemptions,
            cache.prefix_queries,
            cache.prefix_hits,
            self._image_queries,
            self._image_hits,
            self.speculation.drafted,
            self.speculation.accepted,
            self.speculation.drafts,
        )

    def check(self) -> None:
        self.cache.pool.check(seq.blocks for seq in self.sequences.values())
        self.cache.states.check(self.cache.running)

    def plan(self) -> Step | None:
        """None when nothing can run before a commit or a new request."""
        if self.speculation.pending:
            return None
        self.cache.grow()
        self.cache.admit()
        running = self.cache.running[: self._token_budget]
        groups = [[seq] for seq in running if seq.isolated]
        self.isolating = bool(groups)
        if self.isolating and self._in_flight:
            return None
        groups.append([seq for seq in running if not seq.isolated])
        wanted = {span.digest for seq in running if (span := seq.next_span()) is not None}
        for _ in groups:
            self._turn = (self._turn + 1) % len(groups)
            self.encoder.begin(self._encoder_budget, wanted)
            plan = self._fill(groups[self._turn])
            if plan.chunks or plan.encodes:
                self._index += 1
                self._in_flight += 1
                evict = self.encoder.take_evicted()
                chunks = self.speculation.extend(plan.chunks, plan.tokens)
                return Step(self._index, evict, tuple(plan.encodes), tuple(chunks))
        return None

    def commit(self, step: Step, samples: list[Sample]) -> Stepped:
        """Sequences that ended since the step was planned are passed over."""
        by_seq: dict[int, list[Sample]] = {}
        for sample in samples:
            by_seq.setdefault(sample.seq, []).append(sample)
        kept: list[Sample] = []
        finished: list[tuple[int, FinishReason]] = []
        for chunk in step.chunks:
            if (seq := self.sequences.get(chunk.seq)) is None:
                continue
            own = by_seq[seq.id] if chunk.sample else by_seq.get(seq.id, [])
            if chunk.draft:
                own = self.speculation.judge(chunk, own)
            if reason := self._advance(seq, chunk, own):
                finished.append((seq.id, reason))
            kept += own
        self.speculation.close(step.chunks)
        self._in_flight -= 1
        self._regrow()
        return Stepped(step.index, tuple(kept), tuple(finished), self.load())

    def undo(self, step: Step) -> bool:
        """The only step in flight ran out of memory. False if no smaller one is possible."""
        lost = 0
        for chunk in step.chunks:
            if (seq := self.sequences.get(chunk.seq)) is not None:
                seq.planned, seq.cached = seq.computed, chunk.cached
                seq.in_flight = seq.drawing = seq.announced = 0
                if self.cache.states.spoilt_by(chunk):
                    lost += seq.computed
                    self.cache.preempt(seq)
        for digest in (*step.evict, *(work.digest for work in step.encodes)):
            self.encoder.discard(digest)
        self.speculation.close(step.chunks)
        self._in_flight -= 1
        size = sum(chunk.count + len(chunk.draft) for chunk in step.chunks) + len(step.encodes)
        self._token_budget = max(1, size // 2)
        # Budgets stay small until what was lost is made up, or it could be lost again and again.
        self._good_steps = -(lost // self._token_budget)
        self._encoder_budget = max(1, self._encoder_budget // 2) if size > 1 else 1
        return size > 1 or any(work.stop - work.start > 1 for work in step.encodes)

    def _fill(self, group: list[Sequence]) -> _Plan:
        """Decodes go before prompts, and live requests before background ones."""
        plan = _Plan(self._token_budget)
        live = [seq for seq in group if not seq.background]
        prompts = self._decode(live, plan)
        if sum(self._prefill(seq, plan) for seq in prompts):
            return plan  # someone waits for a first token: the step stays short
        background = [seq for seq in group if seq.background]
        if not background:
            return plan
        # A live prompt of any group may be waiting for the encoder, which background work holds.
        waits = any(not (seq.background or seq.decoding) for seq in self.cache.running)
        spare = waits or not plan.chunks or self._index % BACKGROUND_PERIOD == 0
        prompts = self._decode(background, plan)
        if self._index < self._cautious_until:
            plan.tokens = min(plan.tokens, max(1, self._token_budget // 4))
        for seq in prompts if spare else ():
            self._prefill(seq, plan)
        return plan

    def _decode(self, seqs: list[Sequence], plan: _Plan) -> list[Sequence]:
        """Plan the sequences that decode, and return the others."""
        prompts = []
        for seq in seqs:
            if not seq.decoding:
                prompts.append(seq)
            elif (length := seq.length) < seq.limit:
                self._run(seq, length, plan)
        return prompts

    def _prefill(self, seq: Sequence, plan: _Plan) -> bool:
        """Plan a chunk as far as the budget and the encoded images reach."""
        before = plan.tokens
        stop = seq.length
        for index, span in seq.spans_ahead():
            if max(span.offset, seq.planned) >= seq.planned + plan.tokens:
                break
            hit = self.encoder.use(span.digest)
            work = None if hit else self.encoder.encode(seq.id, span)
            if (hit or work) and index >= seq.images_seen:
                seq.images_seen = index + 1
                self._image_queries += 1
                self._image_hits += hit
            if work is not None:
                plan.encodes.append(work)
                plan.tokens -= 1  # so that the smallest step is one piece of work
            if not self.encoder.use(span.digest):
                stop = span.offset
                break
        stop = min(stop, seq.planned + plan.tokens)
        if stop > seq.planned:
            self._run(seq, stop, plan)
        return plan.tokens < before

    def _run(self, seq: Sequence, stop: int, plan: _Plan) -> None:
        stop, state = self.cache.states.plan(seq, stop)
        start, count, sample = seq.planned, stop - seq.planned, stop == seq.length
        kept, blocks = seq.announce_blocks()
        plan.chunks.append(
            Chunk(seq.id, start, count, blocks, sample, seq.cached, state, kept, (), seq.scoring)
        )
        plan.tokens -= count
        seq.planned, seq.cached = stop, 0
        seq.drawing += sample
        seq.in_flight += 1

    def _advance(self, seq: Sequence, chunk: Chunk, samples: list[Sample]) -> FinishReason | None:
        """Take a chunk's samples. Those that follow the sequence's end are removed."""
        seq.in_flight -= 1
        seq.drawing -= chunk.sample
        reason = error = None
        for index, sample in enumerate(samples):
            if (error := sample.error) or (reason := seq.append(sample)):
                del samples[index + 1 :]
                break
        if error == "non_finite":
            self._purge(seq)
            return None
        if seq.blocks:  # or else it was preempted meanwhile
            accepted = len(samples) - 1 if chunk.draft else 0  # -1 if it has to run again
            seq.planned += accepted
            self.cache.publish(seq, chunk.start, chunk.start + chunk.count + accepted)
        if error or reason:
            self.abort(seq.id)
        return reason

    def _purge(self, seq: Sequence) -> None:
        """End a spoilt sequence so that nothing that it touched is offered to another."""
        del self.sequences[seq.id]
        self.cache.remove(seq, forget=True)
        for span in seq.spans:
            self.encoder.discard(span.digest)

    def _regrow(self) -> None:
        self._good_steps += 1
        if self._good_steps == REGROWTH_STEPS:
            self._good_steps = 0
            self._token_budget = min(2 * self._token_budget, self.capacity.max_num_batched_tokens)
            self._encoder_budget = min(2 * self._encoder_budget, self.capacity.encoder_budget)
