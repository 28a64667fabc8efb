"""Bring a fault back on an engine, and find the fewest requests that do."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence

from replay.crash.reduce import reduce
from replay.remote.trial import Harness, Plan, Trial
from replay.run import DEFAULT_CONCURRENCY
from replay.traffic import Source
from vlserve.gateway.engine import Fault
from vlserve.journal.records import Outcome, Request

# More would only queue in the engine.
MOST_AT_ONCE = 256
# A fault that comes this often in a row is taken to come always.
CALIBRATION_HITS = 4
# A flaky trial is repeated until the chance of missing its fault is this low, up to MAX_REPEATS.
MISS_CHANCE = 0.02
MAX_REPEATS = 16


class Search:
    """Holds the smallest plan so far that fails as the first did."""

    best: Plan  # these three are set once `reproduce` has succeeded
    seen: Trial
    _first: Fault

    def __init__(self, harness: Harness, loop: asyncio.Runner, seconds: float = math.inf) -> None:
        self.repeats = 1  # of a trial, before it counts as passed
        self.fresh = False  # whether each trial gets a new engine
        self.hits = self.runs = 0  # of plans that are known to fail
        self._harness = harness
        self._loop = loop
        self._seconds = seconds
        self._deadline = math.inf

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def reproduce(self, tries: int) -> bool:
        plans = list(_plans(self._harness.source))
        for attempt in range(1, tries + 1):
            for plan in plans:
                trial = self._run(plan, fresh=False)
                if trial.fault is not None:
                    self.best, self.seen, self._first = _as_sent(plan, trial), trial, trial.fault
                    self.hits, self.runs = 1, attempt
                    self._deadline = time.monotonic() + self._seconds
                    return True
        return False

    def isolate(self) -> None:
        """Sent together, requests overlap however few are left, and a trial is soonest over."""
        whole = self.best.requests
        suspects = [request for request in whole if request.key in self.seen.suspects]
        for requests in (suspects, whole):
            if requests and self.attempt(Plan(requests, MOST_AT_ONCE)):
                break
        at_once = self.best.at_once
        reduce(self.best.requests, lambda kept: self.attempt(Plan(kept, at_once), trim=False))

    def calibrate(self) -> bool:
        """Learn how often the best plan fails a new engine. False if it never does."""
        hits = misses = 0
        while hits < CALIBRATION_HITS and misses < MAX_REPEATS and not (hits and self.out_of_time):
            hit = self._fails(self.best, fresh=True)
            hits, misses = hits + hit, misses + (not hit)
        if hits:
            self.hits, self.runs = self.hits + hits, self.runs + hits + misses
        if hits and self.hits < self.runs:
            needed = math.log(MISS_CHANCE) / math.log(1 - self.hits / self.runs)
            self.repeats = min(MAX_REPEATS, math.ceil(needed))
        return bool(hits)

    def confirm(self) -> bool:
        return any(self._fails(self.best, fresh=True) for _ in range(2 * self.repeats))

    def attempt(self, plan: Plan, trim: bool = True) -> bool:
        """Whether this plan fails in the same way. If so, it becomes the best."""
        if plan == self.best:
            return True
        for _ in range(self.repeats):
            if not self.out_of_time and self._fails(plan, self.fresh):
                self.best = _as_sent(plan, self.seen) if trim else plan
                return True
        return False

    def _fails(self, plan: Plan, fresh: bool) -> bool:
        trial = self._run(plan, fresh)
        if same := trial.fault is not None and _alike(self._first, trial.fault):
            self.seen = trial
        return same

    def _run(self, plan: Plan, fresh: bool) -> Trial:
        return self._loop.run(self._harness.run(plan, fresh))


def _as_sent(plan: Plan, trial: Trial) -> Plan:
    """Without the requests whose turn never came."""
    sent = {request.key for request in trial.sent}
    return Plan([r for r in plan.requests if r.key in sent] or plan.requests, plan.at_once)


def _plans(source: Source) -> Iterator[Plan]:
    """From the quickest to the most forceful."""
    requests, named = source.complete_requests(), source.suspects
    suspects = [
        request
        for request in requests
        if (request.key in named if named else _ended_badly(source.outcomes.get(request.key)))
    ]
    if 0 < len(suspects) < len(requests):
        yield Plan(suspects[:MOST_AT_ONCE], MOST_AT_ONCE)
    yield Plan(requests, None if _timed(requests) else DEFAULT_CONCURRENCY)
    # This engine may be quicker than the recorded one, and then their times overlap less.
    if len(requests) > 1:
        yield Plan(requests, MOST_AT_ONCE)


def _timed(requests: Sequence[Request]) -> bool:
    return all(request.time is not None for request in requests)


def _ended_badly(outcome: Outcome | None) -> bool:
    if outcome is None or outcome.end in ("cut", "hung"):
        return True
    return outcome.end == "error" and (outcome.status or 500) >= 500


def _alike(first: Fault, other: Fault) -> bool:
    """A crash may be noticed as an exit or as error replies, so its printed cause is compared."""
    ends = {first.kind, other.kind} <= {"death", "exception"}
    if not ends:
        return first.kind == other.kind
    crashed = first.detail.startswith("SIG") and not first.outside
    if crashed:
        return first.detail == other.detail
    return not first.errors or first.errors[-1] in other.errors
