"""The open requests and their place in the current engine. It does no I/O and reads no clock."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec import structs

from vlserve.errors import ApiError
from vlserve.messages import (
    Abort,
    Fault,
    FinishReason,
    Phase,
    Rejoin,
    Sample,
    Step,
    Stepped,
    Submit,
    ToEngine,
)
from vlserve.supervisor.blame import Blame, Site
from vlserve.supervisor.generation import Generation
from vlserve.supervisor.watchdog import Watchdog

# Where a fault strikes a sequence that is being taken in: before its first token.
INTAKE: Site = (-1, 0)


class Observer(Protocol):
    def submitted(self, submit: Submit, generation: Generation) -> None: ...

    def released(self, generation: Generation) -> None: ...


@dataclass(frozen=True)
class Verdict:
    fault: Fault  # with its steps and suspects filled in
    suspects: list[Generation]
    accused: Generation | None = None  # to be convicted once a canary has passed
    repeat: bool = False  # every suspect has met this very fault before


class Dispatcher:
    """An engine goes through `attach`, a canary, `resume` and, at its end, `fail`."""

    def __init__(self, watchdog_timeout: float, observer: Observer) -> None:
        self.open: dict[int, Generation] = {}
        self.blame = Blame()
        self.watchdog = Watchdog(watchdog_timeout)
        self._observer = observer
        self._send: Callable[[ToEngine], None] | None = None
        self._resumed = False
        self._sent: dict[int, None] = {}  # in order
        self._leaving: dict[int, Generation] = {}  # withdrawn, which the engine may not know yet
        self._taking: int | None = None
        self._steps: deque[Step] = deque()  # in flight
        self._left: dict[int, Generation] = {}  # withdrawn, but in one of those steps
        # A fault outside any step points at no one. Suspects then enter one at a time, each when
        # the one before has been cleared, so that the next fault points at the newest.
        self._one_by_one = False

    def attach(self, send: Callable[[ToEngine], None]) -> None:
        self._send = send

    def resume(self) -> None:
        self._resumed = True
        self._feed()

    def try_canary(self, canary: Generation) -> None:
        """It waits for nothing, and shares no step."""
        self.open[canary.seq] = canary
        self._submit(canary, isolated=True)

    def add(self, generation: Generation) -> None:
        self.open[generation.seq] = generation
        self.blame.recall(generation)
        if self._resumed and not self._one_by_one:
            self._submit(generation)
        else:
            self._feed()

    def end(self, generation: Generation, outcome: FinishReason | ApiError | None) -> None:
        """The one way in which a request ends."""
        if generation.ended:
            return
        self.withdraw(generation)
        generation.end(outcome)
        self._observer.released(generation)

    def withdraw(self, generation: Generation) -> None:
        """Take a request out of the engine for good."""
        seq = generation.seq
        if self.open.pop(seq, None) is None:
            return
        if seq in self._sent and self._send is not None:
            self._leaving[seq] = generation
            self._send(Abort(seq))
        self._sent.pop(seq, None)
        if any(seq in step.seqs for step in self._steps):
            self._left[seq] = generation
        self.watchdog.forget(seq)
        self.blame.adjourn(generation)
        if self._one_by_one:
            self._feed()

    def taking(self, seq: int) -> None:
        self._taking = seq

    def taken(self, seq: int) -> None:
        self._taking = None
        if self.blame.advanced(seq, INTAKE[1]):
            self._cleared(seq)

    def aborted(self, seq: int) -> None:
        del self._leaving[seq]

    def planned(self, step: Step, now: float) -> None:
        self._steps.append(step)
        self.watchdog.planned(step)
        for chunk in step.chunks:
            generation = self.open.get(chunk.seq)
            if generation is not None and generation.scheduled_at is None:
                generation.scheduled_at = now
                generation.cached_tokens = chunk.cached

    def stepped(self, result: Stepped) -> list[tuple[Generation, Sample]]:
        """Deliver a step's tokens. Failed rows are withdrawn and returned, still to be ended."""
        step = self._steps.popleft()
        self._left = {
            seq: generation
            for seq, generation in self._left.items()
            if any(seq in later.seqs for later in self._steps)
        }
        self.watchdog.stepped()
        failed = []
        for sample in result.samples:
            if (generation := self.open.get(sample.seq)) is None:
                continue
            if sample.error is None:
                generation.deliver(sample)
            else:
                failed.append((generation, sample))
                self.withdraw(generation)
        if result.samples and self._resumed:
            self.blame.served()
        if not result.out_of_memory:
            for chunk in step.chunks:
                if self.blame.advanced(chunk.seq, chunk.start + chunk.count):
                    self._cleared(chunk.seq)
        for seq, reason in result.finished:
            if seq in self.open:
                del self._sent[seq]  # the engine has dropped it already
                self.end(self.open[seq], reason)
        return failed

    def fail(self, fault: Fault, cause: str, now: float, *, outside: bool = False) -> Verdict:
        """The engine is gone. `cause` is equal for faults that look alike.

        Requests that have just left are suspects too, or one that stayed would seem to be alone.
        """
        known = self.open | self._left | self._leaving
        phase, sites = self._scene(fault, known)
        in_step = phase != "between" or bool(fault.seqs)
        left = [known[seq] for seq in sites if seq in known and seq not in self.open]
        for generation in left:
            self.blame.recall(generation)
        repeat = all(self.blame.expects(seq, site, cause) for seq, site in sites.items())
        accused = self.blame.fault(now, sites, cause, outside=outside, in_step=in_step)
        for generation in left:
            self.blame.adjourn(generation)
        for seq in sites.keys() - known.keys():
            self.blame.forget(seq)
        steps = () if phase == "intake" else tuple(step.index for step in self._steps)
        fault = structs.replace(fault, phase=phase, steps=steps, seqs=tuple(sorted(sites)))
        self._one_by_one = self._one_by_one or not in_step
        self._send, self._resumed, self._taking = None, False, None
        self.watchdog = Watchdog(self.watchdog.timeout)
        self._sent.clear()
        self._leaving.clear()
        self._steps.clear()
        self._left.clear()
        suspects = [known[seq] for seq in fault.seqs if seq in known]
        return Verdict(fault, suspects, None if accused is None else known.get(accused), repeat)

    def _scene(self, fault: Fault, known: dict[int, Generation]) -> tuple[Phase, dict[int, Site]]:
        """What the engine was doing, and who may have broken it, at which tokens."""
        if fault.seqs:
            return "between", {s: self._next_token(s) for s in fault.seqs if s in self.open}
        if self._taking is not None:
            return "intake", {self._taking: INTAKE}
        if steps := [step for step in self._steps if step.seqs]:
            return "step", _sites(steps, known)
        newest = list(self._sent)[-1:]
        on_trial = self._one_by_one and any(map(self.blame.on_probation, newest))
        sites = {seq: self._next_token(seq) for seq in (newest if on_trial else self._sent)}
        return "between", sites | dict.fromkeys(self._leaving, (0, 1))

    def _feed(self) -> None:
        """Submit what the engine does not have yet, as far as the current trial allows."""
        if not self._resumed:
            return
        suspect = self.blame.on_probation
        unsent = [generation for seq, generation in self.open.items() if seq not in self._sent]
        if self._one_by_one:
            if any(map(suspect, self._sent)):
                return
            # The newest request is the likeliest cause, but no live one waits for a batch line.
            if suspects := [generation for generation in unsent if suspect(generation.seq)]:
                self._submit(max(suspects, key=lambda g: (not g.background, g.seq)))
                return
            self._one_by_one = False
            for seq in self._sent:
                self._rejoin(seq)
        for generation in unsent:
            self._submit(generation)

    def _submit(self, generation: Generation, isolated: bool = False) -> None:
        assert self._send is not None
        seq = generation.seq
        submit = Submit(
            seq,
            generation.prompt,
            generation.params,
            tuple(generation.output),
            generation.background,
            isolated or self.blame.isolated(seq),
        )
        self._sent[seq] = None
        self.watchdog.watch(submit)
        self._observer.submitted(submit, generation)
        self._send(submit)

    def _cleared(self, seq: int) -> None:
        if self._one_by_one:
            self._feed()
        else:
            self._rejoin(seq)

    def _rejoin(self, seq: int) -> None:
        if self._send is not None and not self.blame.isolated(seq):
            self._send(Rejoin(seq))

    def _next_token(self, seq: int) -> Site:
        length = self.open[seq].length
        return length - 1, length


def _sites(steps: list[Step], known: dict[int, Generation]) -> dict[int, Site]:
    found: dict[int, list[int]] = {}
    for step in steps:
        for chunk in step.chunks:
            found.setdefault(chunk.seq, []).extend((chunk.start, chunk.start + chunk.count))
        for work in step.encodes:
            spans = known[work.seq].prompt.spans if work.seq in known else ()
            site = next(((s.offset, s.end) for s in spans if s.digest == work.digest), (0, 1))
            found.setdefault(work.seq, []).extend(site)
    return {seq: (min(ends), max(ends)) for seq, ends in found.items()}
