"""Turn a bundle's steps into what a fresh runner must be told.

A recorded step reads cache blocks, recurrent states and image embeddings. Those that no earlier
step of the bundle made are first rebuilt from the recorded prompts, in steps of their own.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct, convert, structs

from replay.crash.states import States
from vlserve.errors import UsageError
from vlserve.journal import bundle as stored
from vlserve.messages import Capacity, Chunk, Encode, StateSlots, Step, Submit
from vlserve.types import Prompt, SamplingParams


class Launch(Struct):
    step: Step
    recorded: int  # the index of the recorded step that this is, or prepares for
    rebuild: bool
    overlaps: bool = False
    add: list[Submit] = []
    remove: list[int] = []  # once the step is collected


class Script(Struct, tag=True):
    launches: list[Launch]
    fatal: set[int]  # a non-finite row of one of these sequences ends the run
    renumbered: bool


def write_script(bundle: stored.Bundle, capacity: Capacity) -> Script:
    return _Writer(bundle, capacity).write()


class _Blocks:
    """Recorded block numbers, placed in a cache that may be smaller. Those that fit are kept."""

    def __init__(self, recorded: set[int], capacity: Capacity) -> None:
        self.filled: dict[int, int] = {}  # how many tokens each recorded block holds
        self._count = capacity.num_blocks
        self._size = capacity.block_size
        self._places = OrderedDict((b, b) for b in sorted(recorded) if b < self._count)
        self._free = (place for place in range(self._count) if place not in recorded)
        self.renumbered = len(self._places) < len(recorded)

    def reserve(self, blocks: set[int]) -> None:
        """Give each a place. What the least recently used blocks hold may be lost."""
        if not self.renumbered:
            return
        if len(blocks) > self._count:
            raise UsageError(
                f"a step needs {len(blocks)} cache blocks and this machine's cache has "
                f"{self._count}: raise --kv-cache-memory-bytes"
            )
        for block in blocks & self._places.keys():
            self._places.move_to_end(block)
        for block in sorted(blocks - self._places.keys()):
            if (place := next(self._free, None)) is None:
                lost, place = self._places.popitem(last=False)
                self.filled.pop(lost, None)
            self._places[block] = place

    def first_gap(self, chunk: stored.Chunk) -> int:
        """The first position that the chunk reads and nothing wrote, or else its start."""
        for first, block in zip(range(0, chunk.start, self._size), chunk.blocks, strict=False):
            if (filled := self.filled.get(block, 0)) < min(self._size, chunk.start - first):
                return first + filled
        return chunk.start

    def write(self, chunk: stored.Chunk, state: StateSlots | None) -> Chunk:
        for index in range(chunk.start // self._size, -(-chunk.reach // self._size)):
            self.filled[chunk.blocks[index]] = min(self._size, chunk.reach - index * self._size)
        blocks = tuple(self._places[b] for b in chunk.blocks) if self.renumbered else chunk.blocks
        return structs.replace(
            convert(chunk, Chunk, from_attributes=True), blocks=blocks, state=state
        )


class _Writer:
    def __init__(self, bundle: stored.Bundle, capacity: Capacity) -> None:
        self._bundle = bundle
        self._capacity = capacity
        tables = (chunk.blocks for step in bundle.steps for chunk in step.chunks)
        self._blocks = _Blocks(set().union(*tables), capacity)
        self._submits = {seq: submission(bundle, s) for seq, s in bundle.sequences.items()}
        self._hits = {seq: sequence.cached for seq, sequence in bundle.sequences.items()}
        hits = {(c.seq, c.cached) for step in bundle.steps for c in step.chunks}
        self._states = States(capacity.state_slots, self._submits, hits | self._hits.items())
        self._lengths = {seq: _length(submit) for seq, submit in self._submits.items()}
        self._span_tokens = {
            span.digest: span.length for s in self._submits.values() for span in s.prompt.spans
        }
        self._stages: OrderedDict[str, int] = OrderedDict()  # done so far, least recent first
        self._new_seqs = itertools.count(max(bundle.sequences, default=0) + 1)
        self._fatal: set[int] = set()
        self._launches: list[Launch] = []
        self._recorded = 0

    def write(self) -> Script:
        fault = self._bundle.manifest.fault
        if fault.kind == "non_finite":
            self._fatal.update(fault.seqs)
        for step in self._bundle.steps:
            self._recorded = step.index
            self._replay(step)
        first: dict[int, Launch] = {}
        last: dict[int, Launch] = {}
        for launch in self._launches:
            for seq in sorted(launch.step.seqs):
                first.setdefault(seq, launch)
                last[seq] = launch
        for seq, launch in first.items():
            launch.add.append(self._submits[seq])
            last[seq].remove.append(seq)
        return Script(self._launches, self._fatal, self._blocks.renumbered)

    def _replay(self, step: stored.Step) -> None:
        self._blocks.reserve(set().union(*(chunk.blocks for chunk in step.chunks)))
        self._states.reserve(step.chunks)
        for chunk in step.chunks:
            if chunk.start == chunk.cached:
                self._hits[chunk.seq] = chunk.cached
            self._complete_tokens(chunk)
            self._rebuild(chunk)
        scale, stages = self._capacity.encoder_stages, self._bundle.manifest.limits.encoder_stages
        encodes = [
            Encode(work.seq, work.digest, work.start * scale // stages, work.stop * scale // stages)
            for work in step.encodes
        ]
        self._run([work for work in encodes if work.start < work.stop], step.chunks, step)

    def _complete_tokens(self, chunk: stored.Chunk) -> None:
        """A token drawn for a request that had just left is not on record: any will do."""
        submit = self._submits[chunk.seq]
        if chunk.end > self._lengths[chunk.seq]:
            padding = (0,) * (chunk.end - _length(submit))
            self._submits[chunk.seq] = structs.replace(submit, output=submit.output + padding)
        self._lengths[chunk.seq] = max(self._lengths[chunk.seq], chunk.end + chunk.sample)

    def _rebuild(self, chunk: stored.Chunk) -> None:
        """A stand-in computes what the sequence found in the cache, so that it is still a hit."""
        hit = min(self._hits[chunk.seq], chunk.start)
        gap = self._states.first_gap(chunk, hit, self._blocks.first_gap(chunk))
        if gap < hit:
            stand_in = next(self._new_seqs)
            self._submits[stand_in] = _prefix(self._submits[chunk.seq], stand_in, hit)
            if chunk.seq in self._fatal:
                self._fatal.add(stand_in)
            self._prefill(stand_in, gap, hit, chunk.blocks, cached=gap)
        if gap < chunk.start:
            self._prefill(chunk.seq, max(gap, hit), chunk.start, chunk.blocks, cached=hit)

    def _prefill(
        self, seq: int, start: int, stop: int, blocks: tuple[int, ...], cached: int
    ) -> None:
        """In chunks that need one image at most, since no cache is too small for that."""
        spans = self._submits[seq].prompt.spans
        while start < stop:
            ahead = [span.offset for span in spans if span.end > start]
            end = min(stop, start + self._capacity.max_num_batched_tokens, *ahead[1:2])
            chunk = stored.Chunk(
                seq=seq,
                start=start,
                count=end - start,
                blocks=blocks[: -(-end // self._capacity.block_size)],
                cached=cached if start == cached else 0,
            )
            self._run([], [chunk])
            start = end

    def _run(
        self,
        encodes: list[Encode],
        chunks: Iterable[stored.Chunk],
        recorded: stored.Step | None = None,
    ) -> None:
        """Add a step, after whatever encoding it takes for granted."""
        whole = self._capacity.encoder_stages
        chunks = list(chunks)
        read = {
            span.digest: chunk.seq
            for chunk in chunks
            for span in self._submits[chunk.seq].prompt.spans
            if span.offset < chunk.end and chunk.start < span.end
        }
        encodes = [work for work in encodes if work.stop == whole or work.digest not in read]
        made = {work.digest for work in encodes}
        wanted = made | read.keys()
        for digest, seq in read.items():
            if digest not in made:
                self._encode(seq, digest, whole, wanted)
        for work in encodes:
            if work.start:
                self._encode(work.seq, work.digest, work.start, wanted)
        self._emit(encodes, chunks, wanted, recorded)

    def _encode(self, seq: int, digest: str, stop: int, wanted: set[str]) -> None:
        """Bring an image to exactly this stage, within the budget of each step."""
        done = self._stages.get(digest, 0)
        stride = max(1, self._capacity.encoder_budget // self._span_tokens[digest])
        for start in range(0 if done > stop else done, stop, stride):
            self._emit([Encode(seq, digest, start, min(stop, start + stride))], [], wanted, None)

    def _emit(
        self,
        encodes: list[Encode],
        chunks: list[stored.Chunk],
        wanted: set[str],
        recorded: stored.Step | None,
    ) -> None:
        if not encodes and not chunks:
            return
        evict = self._evictions(encodes, wanted, recorded.evict if recorded else ())
        for work in encodes:
            self._stages[work.digest] = work.stop
        for digest in sorted(wanted & self._stages.keys()):
            self._stages.move_to_end(digest)
        placed = tuple(map(self._blocks.write, chunks, self._states.advance(chunks)))
        step = Step(len(self._launches) + 1, evict, tuple(encodes), placed)
        overlaps = bool(recorded and recorded.overlaps and self._capacity.lookahead)
        self._launches.append(Launch(step, self._recorded, recorded is None, overlaps))

    def _evictions(
        self, encodes: list[Encode], wanted: set[str], recorded: tuple[str, ...]
    ) -> tuple[str, ...]:
        """The recorded ones, and those that keep to the runner's limits."""
        evict = [digest for digest in recorded if digest not in wanted]
        if encodes:
            # One image at most is half made, and one that starts afresh is dropped first.
            resumed = {work.digest for work in encodes if work.start}
            fresh = {work.digest for work in encodes} - resumed
            for digest, done in self._stages.items():
                half_made = done < self._capacity.encoder_stages
                if digest in fresh or (half_made and digest not in resumed):
                    evict.append(digest)
            kept = [d for d in self._stages if d not in evict]
            held = sum(self._span_tokens[digest] for digest in (*kept, *fresh))
            for digest in kept:
                if held > self._capacity.encoder_cache_tokens and digest not in wanted:
                    evict.append(digest)
                    held -= self._span_tokens[digest]
        for digest in evict:
            self._stages.pop(digest, None)
        return tuple(dict.fromkeys(evict))


def submission(bundle: stored.Bundle, sequence: stored.Sequence) -> Submit:
    params = convert(sequence.sampling, SamplingParams, from_attributes=True)
    prompt, output = bundle.prompt(sequence), sequence.output
    return Submit(sequence.seq, prompt, params, output, sequence.background, sequence.isolated)


def _length(submit: Submit) -> int:
    return len(submit.prompt.token_ids) + len(submit.output)


def _prefix(submit: Submit, seq: int, length: int) -> Submit:
    """A request that shares its first `length` tokens with this one, and no more than it must."""
    spans = tuple(span for span in submit.prompt.spans if span.offset < length)
    length = max([length, *(span.end for span in spans)])
    pixels = {span.digest: submit.prompt.pixels[span.digest] for span in spans}
    prompt = Prompt((submit.prompt.token_ids + submit.output)[:length], spans, pixels)
    return Submit(seq, prompt, SamplingParams(max_tokens=1))
