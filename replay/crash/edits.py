"""Smaller bundles made from larger ones. Each result is a whole bundle in its own right."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from msgspec import structs

from vlserve.journal.bundle import Bundle, Chunk, Encode, Sequence, Step


def only(bundle: Bundle, seqs: Collection[int]) -> Bundle:
    """Without the other sequences. The rest share the same steps, blocks and cache hits."""
    sequences = {seq: sequence for seq, sequence in bundle.sequences.items() if seq in seqs}
    return _tidy(
        replace(bundle, sequences=sequences), _work_of(bundle, seqs, _unused_blocks(bundle))
    )


def _work_of(bundle: Bundle, seqs: Collection[int], numbers: Iterator[int]) -> list[Step]:
    size = bundle.manifest.limits.block_size
    written: set[int] = set()
    renamed: dict[int, int] = {}
    steps = []
    for step in bundle.steps:
        chunks = []
        for chunk in step.chunks:
            touched = chunk.blocks[chunk.start // size : -(-chunk.reach // size)]
            if chunk.seq in seqs:
                written.update(touched)
                blocks = tuple(renamed.get(b, b) for b in chunk.blocks) if renamed else chunk.blocks
                chunks.append(structs.replace(chunk, blocks=blocks))
                continue
            # What a sequence that is gone overwrote must not pass for what it wrote.
            for block in written.intersection(touched):
                renamed[block] = next(numbers)
                written.remove(block)
        encodes = tuple(work for work in step.encodes if work.seq in seqs)
        steps.append(structs.replace(step, encodes=encodes, chunks=tuple(chunks)))
    return steps


def between_steps(bundle: Bundle) -> Bundle:
    """As the record of a fault in no one step, whose edits keep the requests that never ran."""
    fault = bundle.manifest.fault
    phase = "between" if fault.phase == "step" else fault.phase
    fault = structs.replace(fault, phase=phase, steps=())
    return replace(bundle, manifest=structs.replace(bundle.manifest, fault=fault))


def until(bundle: Bundle, index: int) -> Bundle:
    return _tidy(bundle, [step for step in bundle.steps if step.index <= index])


def until_fault(bundle: Bundle) -> Bundle:
    """An engine goes on after a non-finite row, and its bundle may hold later steps."""
    failing = bundle.manifest.fault.steps
    return until(bundle, max(failing)) if failing else bundle


def last(bundle: Bundle, count: int) -> Bundle:
    """With only this many steps. Those that were in flight together count as one."""
    failing = bundle.manifest.fault.steps
    cut = max(0, len(bundle.steps) - count - max(0, len(failing) - 1))
    hits = {c.seq: c.cached for s in bundle.steps[:cut] for c in s.chunks if c.start == c.cached}
    sequences = {
        seq: structs.replace(sequence, cached=hits.get(seq, sequence.cached))
        for seq, sequence in bundle.sequences.items()
    }
    return _tidy(replace(bundle, sequences=sequences), list(bundle.steps[cut:]))


def rewritten(bundle: Bundle, new: Sequence, keep_hit: bool = True) -> Bundle | None:
    """With other tokens and images for one sequence, which keeps its steps and its cache hit.

    None if a step would then be larger than the engine allows.
    """
    old = bundle.sequences[new.seq]
    limits = bundle.manifest.limits
    size = limits.block_size
    move = _alignment(old.token_ids + old.output, new.token_ids + new.output)
    length = len(new.token_ids) + len(new.output)
    numbers = _unused_blocks(bundle)
    table = tuple(itertools.islice(numbers, length // size + 2))
    others = _work_of(bundle, bundle.sequences.keys() - {new.seq}, numbers)

    def hit(cached: int) -> int:
        if not (cached and keep_hit):
            return 0
        return size * min(max(1, (move(cached + 1) - 1) // size), (length - 1) // size)

    steps = []
    reached: int | None = None
    for step, rest in zip(bundle.steps, others, strict=True):
        chunks = list(rest.chunks)
        for place, chunk in enumerate(step.chunks):
            if chunk.seq != new.seq:
                continue
            end = max(1, move(chunk.end))
            if chunk.start == chunk.cached:
                start = cached = hit(chunk.cached)
                end = max(end, start + 1)
            else:
                start, cached = min(move(chunk.start), end - 1) if reached is None else reached, 0
            if start < end:
                blocks, sample = table[: -(-end // size)], chunk.sample or end >= length
                fitted = Chunk(seq=new.seq, start=start, count=end - start, blocks=blocks)
                chunks.insert(place, structs.replace(fitted, sample=sample, cached=cached))
            reached = max(start, end)
        if sum(chunk.count for chunk in chunks) > limits.max_num_batched_tokens:
            return None
        encodes = _encodes(step, old, new)
        steps.append(structs.replace(step, chunks=tuple(chunks), encodes=encodes))
    sequences = {**bundle.sequences, new.seq: structs.replace(new, cached=hit(old.cached))}
    return _tidy(replace(bundle, sequences=sequences), steps)


def cache_hit(bundle: Bundle, seq: int) -> int:
    """The most tokens that this sequence found in the prefix cache."""
    hits = [chunk.cached for step in bundle.steps for chunk in step.chunks if chunk.seq == seq]
    return max(bundle.sequences[seq].cached, *hits) if hits else 0


def _encodes(step: Step, old: Sequence, new: Sequence) -> tuple[Encode, ...]:
    """An image that was changed is encoded in the step in which the original was."""
    before, after = ([span.digest for span in sequence.spans] for sequence in (old, new))
    gone = [digest for digest in before if digest not in after]
    fresh = [digest for digest in after if digest not in before]
    encodes: dict[str, Encode] = {}
    for work in step.encodes:
        if work.seq == old.seq and work.digest in gone:
            if not fresh:
                continue
            work = structs.replace(work, digest=fresh[min(gone.index(work.digest), len(fresh) - 1)])
        encodes.setdefault(work.digest, work)
    return tuple(encodes.values())


def _alignment(old: tuple[int, ...], new: tuple[int, ...]) -> Callable[[int], int]:
    """Where each position of `old` is in `new`, which differs from it in one stretch."""
    shortest = min(len(old), len(new))
    head = next((i for i in range(shortest) if old[i] != new[i]), shortest)
    tail = next((i for i in range(shortest - head) if old[~i] != new[~i]), shortest - head)
    old_gap, new_gap = len(old) - head - tail, len(new) - head - tail

    def move(position: int) -> int:
        if position >= head + old_gap:
            return position - old_gap + new_gap
        return position if position <= head else head + (position - head) * new_gap // old_gap

    return move


def _unused_blocks(bundle: Bundle) -> Iterator[int]:
    used = set[int]().union(*(chunk.blocks for step in bundle.steps for chunk in step.chunks))
    return (block for block in itertools.count() if block not in used)


def _tidy(bundle: Bundle, steps: list[Step]) -> Bundle:
    """Drop empty steps and, if the fault was in a step, whatever no step names."""
    steps = [step for step in steps if step.encodes or step.chunks]
    seqs = set[int]().union(*(step.seqs for step in steps))
    if bundle.manifest.fault.phase != "step":
        seqs |= bundle.sequences.keys()
    sequences = {seq: sequence for seq, sequence in bundle.sequences.items() if seq in seqs}
    keys = {sequence.request for sequence in sequences.values()}
    fault = bundle.manifest.fault
    fault = structs.replace(
        fault,
        steps=tuple(step.index for step in steps if step.index in fault.steps),
        seqs=tuple(seq for seq in fault.seqs if seq in seqs),
    )
    return replace(
        bundle,
        manifest=structs.replace(bundle.manifest, fault=fault),
        requests={key: request for key, request in bundle.requests.items() if key in keys},
        sequences=sequences,
        steps=tuple(steps),
    )
