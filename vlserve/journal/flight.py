"""The flight recorder: recent steps and their sequences, from which a crash bundle is made."""

import functools
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from vlserve.config import MIB, Settings
from vlserve.errors import ApiError
from vlserve.journal import bodies, retention
from vlserve.journal.bundle import write_bundle
from vlserve.journal.manifest import server_manifest
from vlserve.journal.records import Incident
from vlserve.journal.snapshot import Decode, Snapshot, TrackedSequence, TrackedStep, origin_size
from vlserve.journal.stacks import signature
from vlserve.messages import Capacity, Fault, FinishReason, Step, Stepped, Submit
from vlserve.spec import Checkpoint
from vlserve.supervisor.generation import Origin

MAX_STEPS = 1024
# For steps and for sequences that have ended. The supervisor holds the open ones anyway.
MAX_BYTES = 64 * MIB
# More than can be in flight.
MIN_STEPS = 4


class FlightRecorder:
    """Implements `vlserve.supervisor.recorder.Recorder`."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        decode: Decode | None = None,
        on_fault: Callable[[Incident], None] | None = None,
    ) -> None:
        self._decode, self._on_fault = decode, on_fault
        self._settings = settings
        self._checkpoint = checkpoint
        self._on = settings.max_crash_bundles > 0
        self._capacity: Capacity | None = None
        self._steps: deque[TrackedStep] = deque()
        self._in_flight: dict[int, TrackedStep] = {}
        self._sequences: dict[int, TrackedSequence] = {}
        self._ended: OrderedDict[int, int] = OrderedDict()  # bytes by sequence, oldest first
        self._bundles = retention.BundleStore(settings)
        self.nbytes = 0

    def started(self, capacity: Capacity) -> None:
        if self._on and self._capacity is None:
            self._bundles.prune_regularly()
        self._capacity = capacity
        self._steps.clear()
        self._in_flight.clear()
        self._sequences.clear()
        self._ended.clear()
        self.nbytes = 0

    def submitted(self, submit: Submit, origin: Origin) -> None:
        if not self._on:
            return
        self.nbytes -= self._ended.pop(submit.seq, 0)
        if (known := self._sequences.get(submit.seq)) is not None:
            known.output = list(submit.output)
            return
        # The choices of one request come one after another, and it is measured once.
        latest = self._sequences.get(submit.seq - 1)
        size = latest.origin_bytes if latest and latest.origin is origin else origin_size(origin)
        self._sequences[submit.seq] = TrackedSequence(submit, origin, size, list(submit.output))

    def taking(self, seq: int) -> None:
        if (sequence := self._sequences.get(seq)) is not None:
            sequence.joined = self._latest_step

    def aborted(self, seq: int) -> None:
        if (sequence := self._sequences.get(seq)) is not None and sequence.left is None:
            sequence.left = self._latest_step

    def planned(self, step: Step) -> None:
        if not self._on:
            return
        # Packed, a step takes a tenth of the memory and gives the collector no work.
        packed = msgspec.msgpack.encode(step)
        tracked = TrackedStep(step.index, packed, time.monotonic(), bool(self._in_flight))
        self._steps.append(tracked)
        self._in_flight[step.index] = tracked
        self.nbytes += len(packed)
        for work in step.encodes:
            if (sequence := self._sequences.get(work.seq)) is not None:
                sequence.last_step = step.index
        for chunk in step.chunks:
            if (sequence := self._sequences.get(chunk.seq)) is not None:
                sequence.last_step = step.index
                if chunk.blocks:
                    sequence.add_blocks(step.index, chunk, oldest=self._steps[0].index)
                if chunk.start == chunk.cached:
                    sequence.admissions.append((step.index, chunk.cached))
        self._trim()

    def stepped(self, result: Stepped) -> None:
        step = self._in_flight.pop(result.index, None)
        if step is None:
            return
        step.ended = now = time.monotonic()
        step.discarded = result.out_of_memory
        for sample in result.samples:
            if sample.error == "non_finite":
                step.non_finite += (sample.seq,)
            elif sample.error is None and (sequence := self._sequences.get(sample.seq)):
                sequence.output.append(sample.token)
                sequence.first_token = sequence.first_token or now
        for seq, reason in result.finished:
            if (sequence := self._sequences.get(seq)) is not None:
                sequence.finish_reason, sequence.left = reason, self._latest_step

    def released(self, seq: int, outcome: FinishReason | ApiError | None) -> None:
        sequence = self._sequences.get(seq)
        if sequence is None or seq in self._ended:
            return
        sequence.ended = time.monotonic()
        if isinstance(outcome, ApiError):
            sequence.error = (outcome.status, outcome.code)
        else:
            sequence.finish_reason = sequence.finish_reason or outcome
        self._ended[seq] = sequence.nbytes
        self.nbytes += self._ended[seq]
        self._trim()

    async def write_bundle(self, fault: Fault, known: Path | None = None) -> Path | None:
        when, folder = time.time(), await self._bundle(fault, known)
        if self._on_fault is not None:
            detail, name = bodies.scrub(fault.detail), folder.name if folder else None
            self._on_fault(Incident(kind=fault.kind, detail=detail, time=when, bundle=name))
        return folder

    @property
    def _latest_step(self) -> int:
        return self._steps[-1].index if self._steps else 0

    async def _bundle(self, fault: Fault, known: Path | None) -> Path | None:
        if not self._on or self._capacity is None:
            return None
        snapshot = Snapshot(
            fault,
            self._capacity,
            [step.copy() for step in self._steps if not step.discarded],
            {seq: sequence.copy() for seq, sequence in self._sequences.items()},
            self._decode,
        )
        writer = functools.partial(self._write, snapshot)
        return await self._bundles.write(fault.kind, writer, signature(fault), known)

    def _write(self, snapshot: Snapshot, folder: Path) -> None:
        manifest = server_manifest(self._settings, self._checkpoint, snapshot.capacity.details)
        write_bundle(snapshot.bundle(manifest), folder)

    def _trim(self) -> None:
        """Forget the oldest steps, and each ended sequence that no remaining step names."""
        steps = self._steps
        while len(steps) > MAX_STEPS:
            self.nbytes -= len(steps.popleft().packed)
        while True:
            full = self.nbytes > MAX_BYTES
            if self._ended and self._can_forget(self._sequences[next(iter(self._ended))], full):
                seq, nbytes = self._ended.popitem(last=False)
                del self._sequences[seq]
                self.nbytes -= nbytes
            elif full and len(steps) > MIN_STEPS:
                self.nbytes -= len(steps.popleft().packed)
            else:
                return

    def _can_forget(self, sequence: TrackedSequence, full: bool) -> bool:
        if sequence.last_step is None:
            # It may be in a plan that is still on its way here, so it stays while there is room.
            passed = bool(self._steps) and self._steps[0].planned > (sequence.ended or 0.0)
            return full or passed
        return sequence.last_step < self._steps[0].index
