"""Tells a slow engine from a stuck one, by its messages alone. Time is passed in."""

from dataclasses import dataclass

from vlserve.messages import Fault, Step, Submit

# A step that keeps sending heartbeats is still a hang after this many timeouts.
LONGEST_STEP = 40
# Work is redone after a preemption or a lack of memory. More often in a row, it is no progress.
MAX_REPEATS = 3


@dataclass
class _Watched:
    rank: tuple[bool, int]
    isolated: bool
    served_at: int  # the count of steps when it last advanced
    work: object = None  # its latest piece of work
    repeats: int = 0
    passed_over: float = 0.0


class Watchdog:
    """One for each engine process."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.since_progress = 0.0
        self._since_message = 0.0
        self._step_age = 0.0
        self._watched: dict[int, _Watched] = {}
        self._advancing: list[bool] = []  # for each step in flight
        self._latest: Step | None = None  # planned since the last `advance`
        self._steps = self._prefill_at = 0

    def watch(self, submit: Submit) -> None:
        rank = (submit.background, submit.seq)
        self._watched[submit.seq] = _Watched(rank, submit.isolated, self._steps)

    def forget(self, seq: int) -> None:
        self._watched.pop(seq, None)

    def planned(self, step: Step) -> None:
        works: dict[int, object] = {work.seq: work for work in step.encodes}
        works.update((chunk.seq, (chunk.start, chunk.count)) for chunk in step.chunks)
        advancing = False
        self._steps += 1
        for seq, work in works.items():
            watched = self._watched.get(seq)
            if watched is None:
                advancing = True  # cancelled a moment ago
                continue
            watched.repeats = watched.repeats + 1 if watched.work == work else 0
            watched.work = work
            if watched.repeats <= MAX_REPEATS:
                watched.served_at, watched.passed_over, advancing = self._steps, 0.0, True
        if step.encodes or any(c.count > 1 or not c.sample for c in step.chunks):
            self._prefill_at = self._steps
        self._advancing.append(advancing)
        self._latest = step
        self.heard()

    def stepped(self) -> None:
        self.heard()
        self._advancing.pop(0)
        self._step_age = 0.0

    def heard(self) -> None:
        """A message is progress only if the engine has nothing to do or is doing something new."""
        self._since_message = 0.0
        if any(self._advancing) or not self._watched:
            self.since_progress = 0.0

    def advance(self, seconds: float) -> Fault | None:
        """Let time pass. The fault's steps, and its suspects unless it names one, are left out."""
        self.since_progress += seconds
        self._since_message += seconds
        self._step_age += seconds if self._advancing else 0.0
        if self._step_age > LONGEST_STEP * self.timeout:
            return Fault(kind="hang", detail=f"a step has run for {self._step_age:.0f} s")
        if self.since_progress > self.timeout:
            if self._since_message > self.timeout / 2:
                return Fault(kind="hang", detail=f"no sign of life for {self.timeout:g} s")
            return Fault(kind="stall", detail=f"no request advanced for {self.timeout:g} s")
        return self._starvation(seconds)

    def _starvation(self, seconds: float) -> Fault | None:
        """Rank is strict: only prompt work and suspects' turns justify overtaking."""
        step, self._latest = self._latest, None
        turns = 1 + sum(watched.isolated for watched in self._watched.values())
        if step is None or self._steps - self._prefill_at < turns:
            return None
        last = max((self._watched[s].rank for s in step.seqs if s in self._watched), default=None)
        for seq, watched in self._watched.items():
            if (
                last is not None
                and watched.rank < last
                and self._steps - watched.served_at >= turns
            ):
                watched.passed_over += seconds
                if watched.passed_over > self.timeout:
                    detail = f"a request was passed over for {self.timeout:g} s"
                    return Fault(kind="starvation", detail=detail, seqs=(seq,))
        return None
