"""What the flight recorder holds, and how that becomes a bundle."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from msgspec import structs

from vlserve.config import MIB
from vlserve.journal import bodies
from vlserve.journal import bundle as stored
from vlserve.journal.records import Choice, End, Manifest, Outcome, Request
from vlserve.messages import Capacity, Chunk, Fault, Step, Submit
from vlserve.supervisor import canary
from vlserve.supervisor.generation import Origin

# Older steps are left out to stay within this. The failing step's sequences are always kept.
MAX_BUNDLE_BYTES = 512 * MIB
# A bundle gives each chunk its whole block table. This many entries take seconds to write.
MAX_TABLE_ENTRIES = 16_000_000

Decode = Callable[[Sequence[int]], str]


@dataclass(slots=True)
class TrackedStep:
    """Times here and below are monotonic."""

    index: int
    packed: bytes
    planned: float
    overlaps: bool
    ended: float | None = None
    discarded: bool = False
    non_finite: tuple[int, ...] = ()

    def copy(self) -> "TrackedStep":
        return replace(self)


@dataclass(slots=True)
class TrackedSequence:
    submit: Submit
    origin: Origin
    origin_bytes: int
    output: list[int]
    admissions: list[tuple[int, int]] = field(default_factory=list)  # step, cached tokens
    # Its block tables, each with the step that began it. They only grow, so copies share them.
    tables: list[tuple[int, list[int]]] = field(default_factory=list)
    last_step: int | None = None
    joined: int | None = None  # these two as in a bundle
    left: int | None = None
    first_token: float | None = None
    ended: float | None = None
    finish_reason: str | None = None
    error: tuple[int, str | None] | None = None  # its status and code

    @property
    def nbytes(self) -> int:
        tokens = len(self.output) + len(self.submit.params.prediction)
        return self.submit.prompt.nbytes + self.origin_bytes + 40 * tokens

    def copy(self) -> "TrackedSequence":
        return replace(self, output=list(self.output), admissions=list(self.admissions))

    def add_blocks(self, step: int, chunk: Chunk, oldest: int) -> None:
        """A table that was replaced before step `oldest` is forgotten."""
        if chunk.kept and self.tables:
            self.tables[-1][1].extend(chunk.blocks)
        else:
            stale = sum(began <= oldest for began, _ in self.tables[1:])
            self.tables = [*self.tables[stale:], (step, list(chunk.blocks))]

    def whole(self, step: int, chunk: Chunk) -> Chunk:
        """The chunk of that step, with its whole block table."""
        table = next((table for began, table in reversed(self.tables) if began <= step), [])
        return structs.replace(chunk, blocks=(*table[: chunk.kept], *chunk.blocks), kept=0)


@dataclass(frozen=True)
class Snapshot:
    fault: Fault
    capacity: Capacity
    steps: list[TrackedStep]
    sequences: dict[int, TrackedSequence]
    decode: Decode | None = None
    epoch: float = field(default_factory=lambda: time.time() - time.monotonic())

    def bundle(self, manifest: Manifest) -> stored.Bundle:
        steps, seqs = self._window()
        fault = self.fault
        failing = tuple(step.index for step in steps if step.index in fault.steps)
        failure = stored.Failure(
            kind=fault.kind, detail=fault.detail, phase=fault.phase, steps=failing, seqs=fault.seqs
        )
        limits = stored.stored_limits(self.capacity)
        described = stored.BundleManifest(**structs.asdict(manifest), limits=limits, fault=failure)
        bundle = stored.Bundle(described, fault.stack, {}, {}, {}, steps, {}, {})
        requests: defaultdict[tuple[float, str], list[TrackedSequence]] = defaultdict(list)
        for seq in sorted(seqs):
            tracked = self.sequences[seq]
            requests[tracked.origin.arrival, tracked.origin.request_id].append(tracked)
        for number, (_, siblings) in enumerate(sorted(requests.items()), 1):
            key = None if siblings[0].origin.endpoint == canary.ENDPOINT else f"bundle-{number}"
            if key is not None:
                self._add_request(bundle, key, siblings)
            for tracked in siblings:
                _add_sequence(bundle, key, tracked)
        return bundle

    def _window(self) -> tuple[tuple[stored.Step, ...], set[int]]:
        """The latest steps that fit, and the sequences that they and the fault name.

        A scheduler's fault may also turn on sequences that never ran.
        """
        failing = min(self.fault.steps, default=self.steps[-1].index if self.steps else 0)
        steps: list[stored.Step] = []
        seqs: set[int] = set()
        size = entries = 0
        for tracked in reversed(self.steps):
            step = self._step(tracked)
            entries += sum(len(chunk.blocks) for chunk in step.chunks)
            size += sum(self.sequences[seq].nbytes for seq in step.seqs - seqs)
            if (size > MAX_BUNDLE_BYTES or entries > MAX_TABLE_ENTRIES) and step.index < failing:
                break
            steps.append(step)
            seqs |= step.seqs
        scheduled = self.fault.phase != "step" or self.fault.kind == "stall"
        for seq in (*self.fault.seqs, *(self.sequences if scheduled else ())):
            if seq in self.sequences and seq not in seqs:
                size += self.sequences[seq].nbytes
                if size <= MAX_BUNDLE_BYTES:
                    seqs.add(seq)
        return tuple(reversed(steps)), seqs

    def _step(self, tracked: TrackedStep) -> stored.Step:
        step = msgspec.msgpack.decode(tracked.packed, type=Step)
        encodes = [work for work in step.encodes if work.seq in self.sequences]
        chunks = [
            self.sequences[chunk.seq].whole(step.index, chunk)
            for chunk in step.chunks
            if chunk.seq in self.sequences
        ]
        return stored.Step(
            index=step.index,
            time=round(self.epoch + tracked.planned, 6),
            duration=_between(tracked.planned, tracked.ended),
            overlaps=tracked.overlaps,
            evict=step.evict,
            encodes=msgspec.convert(encodes, tuple[stored.Encode, ...], from_attributes=True),
            chunks=msgspec.convert(chunks, tuple[stored.Chunk, ...], from_attributes=True),
            non_finite=tracked.non_finite,
        )

    def _add_request(
        self, bundle: stored.Bundle, key: str, siblings: list[TrackedSequence]
    ) -> None:
        origin = siblings[0].origin
        request = Request(
            key=key,
            id=origin.request_id,
            endpoint=origin.endpoint,
            time=round(self.epoch + origin.arrival, 6),
        )
        bundle.requests[key], media = bodies.split(request, origin.body, origin.media)
        bundle.media.update(media)
        status, code = next((t.error for t in siblings if t.error), (None, None))
        ends = [tracked.ended for tracked in siblings if tracked.ended is not None]
        starts = [tracked.first_token for tracked in siblings if tracked.first_token is not None]
        bundle.outcomes[key] = Outcome(
            key=key,
            end="error" if status else _end(siblings),
            status=status,
            code=code,
            choices=tuple(
                Choice(
                    token_ids=tuple(tracked.output),
                    finish_reason=tracked.finish_reason,
                    decoded=self.decode(tracked.output) if self.decode else None,
                )
                for tracked in siblings
            ),
            cached_tokens=next((cached for _, cached in siblings[0].admissions), None),
            prompt_tokens=len(siblings[0].submit.prompt.token_ids),
            completion_tokens=sum(len(tracked.output) for tracked in siblings),
            first_token=_between(origin.arrival, min(starts, default=None)),
            duration=_between(origin.arrival, max(ends) if len(ends) == len(siblings) else None),
        )


def _end(siblings: list[TrackedSequence]) -> End:
    if all(tracked.finish_reason for tracked in siblings):
        return "answered"
    return "left" if all(tracked.ended is not None for tracked in siblings) else "cut"


def _add_sequence(bundle: stored.Bundle, key: str | None, tracked: TrackedSequence) -> None:
    submit = tracked.submit
    first = bundle.steps[0].index if bundle.steps else 0
    earlier = [cached for index, cached in tracked.admissions if index < first]
    bundle.sequences[submit.seq] = stored.Sequence(
        seq=submit.seq,
        request=key,
        token_ids=submit.prompt.token_ids,
        sampling=msgspec.convert(submit.params, stored.Sampling, from_attributes=True),
        spans=stored.stored_spans(submit.prompt),
        output=tuple(tracked.output),
        cached=earlier[-1] if earlier else 0,
        cache_salt=submit.prompt.cache_salt,
        text_layer=submit.prompt.text_layer,
        background=submit.background,
        isolated=submit.isolated,
        joined=tracked.joined,
        left=tracked.left,
    )
    bundle.pixels.update({digest: p.data for digest, p in submit.prompt.pixels.items()})


def _between(start: float, end: float | None) -> float | None:
    return None if end is None else round(max(0.0, end - start), 6)


def origin_size(origin: Origin) -> int:
    """About how much memory a request's files and decoded body take."""
    size = sum(map(len, origin.media.values()))
    pending: list[Any] = [origin.body]
    while pending:
        value = pending.pop()
        size += 64
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict):
            pending += value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return size
