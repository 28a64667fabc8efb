"""Find the least part of a bundle in which its fault still comes back."""

import math
import re
import time

from replay.crash import edits
from replay.crash.faults import Observed
from replay.crash.machine import device_kind
from replay.crash.reduce import reduce
from replay.crash.rig import Rig
from replay.crash.schedule import write_schedule
from replay.crash.script import write_script
from vlserve.errors import UsageError
from vlserve.journal.bundle import Bundle

_SCHEDULER_FILE = re.compile(r"/vlserve/(engine/scheduler|scheduling)/")  # now, and in version 1


class Search:
    """Holds the smallest bundle so far whose steps fail in the recorded way."""

    plans = False  # whether the scheduler runs

    def __init__(
        self, bundle: Bundle, rig: Rig, seconds: float = math.inf, hasty: bool = True
    ) -> None:
        """If `hasty`, a process that pauses where the recorded hang was counts as hung at once."""
        fault = bundle.manifest.fault
        self.best = edits.until_fault(bundle)
        self.observed: Observed | None = None  # what `best` ends in, once that is known
        self.other: Observed | None = None  # the latest run's fault, if it was another one
        self.trials = 0
        self._hasty = hasty
        self._rig = rig
        self._recorded = Observed(fault.kind, fault.detail, bundle.stack)
        self._deadline = time.monotonic() + seconds

    @property
    def out_of_time(self) -> bool:
        return self.observed is not None and time.monotonic() > self._deadline

    def attempt(self, bundle: Bundle | None) -> bool:
        """Whether this bundle fails in the same way. If so, it becomes the best."""
        if bundle is None or not bundle.sequences or self.out_of_time:
            return False
        if self.observed is not None and bundle == self.best:
            return True
        return self._run(bundle, self._hasty)

    def confirm(self) -> bool:
        """Run the best bundle with the full timeout."""
        return bool(self.best.sequences) and self._run(self.best, hasty=False)

    def isolate(self) -> bool:
        """Leave the fewest requests and steps. False if the fault does not come back at all."""
        whole = self.best
        suspects = edits.only(whole, set(whole.manifest.fault.seqs))
        if not (self._shorten(suspects) or self._shorten(whole)):
            return False
        bundle = self.best
        groups = reduce(_by_request(bundle), lambda kept: self._attempt_with(bundle, kept))
        seqs = [[seq] for group in groups for seq in group]
        if len(seqs) > len(groups):
            reduce(seqs, lambda kept: self._attempt_with(bundle, kept))
        self._shorten(self.best)
        return True

    def culprits(self) -> list[str]:
        """The ids of the requests at fault: several may each have been enough for it."""
        whole, ids = self.best, []
        while self.isolate():
            ids += [request.id for request in self.best.requests.values()]
            keys = {sequence.request for sequence in self.best.sequences.values()}
            rest = {seq for seq, s in whole.sequences.items() if s.request not in keys}
            whole = edits.only(whole, rest)
            if not self.attempt(edits.only(whole, set(whole.manifest.fault.seqs))):
                break
        return ids

    def _attempt_with(self, bundle: Bundle, groups: list[list[int]]) -> bool:
        return self.attempt(edits.only(bundle, {seq for group in groups for seq in group}))

    def _shorten(self, bundle: Bundle) -> bool:
        """Try the last step alone, then ever more of those before it."""
        count = 1
        while count < len(bundle.steps):
            if self.attempt(edits.last(bundle, count)):
                return True
            count *= 8
        return self.attempt(bundle)

    def _run(self, bundle: Bundle, hasty: bool) -> bool:
        target = self.observed or self._recorded
        if not bundle.steps or (target.kind == "non_finite" and not bundle.manifest.fault.seqs):
            return False
        self.trials += 1
        script = write_script(bundle, self._rig.capacity)
        seen = self._rig.run(script, target.stack if hasty and target.kind == "hang" else "")
        if seen is None or not (seen.is_like(target) or self._is_same_on_another_device(seen)):
            self.other = seen
            return False
        assert seen.step is not None
        self.best, self.observed = edits.until(bundle, seen.step), seen
        return True

    def _is_same_on_another_device(self, seen: Observed) -> bool:
        """What a GPU reports as an illegal access, a CPU reports as an IndexError or a signal."""
        manifest = self.best.manifest
        return (
            self.observed is None
            and device_kind(manifest.engine) != device_kind(self._rig.capacity.details)
            and {seen.kind, self._recorded.kind} <= {"exception", "death"}
            and seen.step in manifest.fault.steps
            and not seen.rebuilding
        )


class SchedulerSearch(Search):
    """Its steps are planned again. The recorded ones only tell when each request came and left."""

    plans = True

    def __init__(
        self, bundle: Bundle, rig: Rig, seconds: float = math.inf, hasty: bool = True
    ) -> None:
        super().__init__(edits.between_steps(bundle), rig, seconds, hasty)

    def _shorten(self, bundle: Bundle) -> bool:
        return self.attempt(bundle)

    def _run(self, bundle: Bundle, hasty: bool) -> bool:
        target = self.observed or self._recorded
        self.trials += 1
        schedule = write_schedule(bundle, self._rig.capacity)
        seen = self._rig.run(schedule, target.stack if hasty and target.kind == "hang" else "")
        if seen is None or not seen.is_like(target):
            self.other = seen
            return False
        self.best, self.observed = bundle, seen
        return True


def search_for(bundle: Bundle, scheduler: bool | None = None) -> type[Search]:
    """By default, the scheduler runs for a fault that the recorded steps could not bring back."""
    fault = bundle.manifest.fault
    if scheduler is None:
        outside_steps = fault.kind in ("stall", "starvation") or not fault.steps
        scheduler = outside_steps or _SCHEDULER_FILE.search(bundle.stack) is not None
    if scheduler and fault.kind == "non_finite":
        raise UsageError("non-finite logits come back in the recorded steps: omit --scheduler")
    return SchedulerSearch if scheduler else Search


def _by_request(bundle: Bundle) -> list[list[int]]:
    groups: dict[str | None, list[int]] = {}
    for seq, sequence in bundle.sequences.items():
        groups.setdefault(sequence.request, []).append(seq)
    return list(groups.values())
