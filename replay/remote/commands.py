"""What `replay crash` and `replay minimize` do when they are given an engine's address."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from replay.crash.content import BodyShrinker, Json, shrink_bodies
from replay.crash.report import OUT_OF_TIME, Minimized, Sizes, report_files
from replay.output import Progress, require_unused, writing
from replay.remote.search import Search
from replay.remote.trial import Harness, Plan, Target, Trial
from replay.traffic import Source, digests
from vlserve.errors import UsageError
from vlserve.journal import bodies
from vlserve.journal.bundle import Failure, Traffic, TrafficManifest, write_bundle
from vlserve.journal.manifest import tool_manifest
from vlserve.journal.records import Request
from vlserve.logs import counted

SHOWN_LINES = 40


@dataclass(frozen=True)
class Repeated:
    recorded: Failure | None
    trial: Trial | None  # the one that ended in a fault
    notes: list[str]

    @property
    def request_ids(self) -> list[str]:
        trial = self.trial or Trial()
        return [request.id for request in trial.sent if request.key in trial.suspects]

    def as_json(self) -> dict[str, Any]:
        seen = self.trial.fault if self.trial else None
        fault = seen or self.recorded
        return {
            "reproduced": seen is not None,
            "fault": fault and fault.kind,
            "request_ids": self.request_ids,
            "detail": fault and fault.detail,
            "observed": seen and {"kind": seen.kind, "detail": seen.detail, "stack": seen.output},
            "differences": [],
            "notes": self.notes,
        }

    def as_text(self) -> str:
        if self.trial is None or (seen := self.trial.fault) is None:
            return "\n".join([*self.notes, "Not reproduced: the engine neither died nor hung."])
        return "\n".join(
            [
                *seen.output.splitlines()[-SHOWN_LINES:],
                *self.notes,
                f"Reproduced: {seen.kind} ({seen.detail})",
                f"Requests in flight: {', '.join(self.request_ids) or 'none'}",
            ]
        )


def repeat(source: Source, target: Target, tries: int, progress: Progress) -> Repeated:
    with _searching(source, target, progress) as (_, search):
        if not search.reproduce(tries):
            return Repeated(source.fault, None, [])
        notes = [f"It took {search.runs} tries."] if search.runs > 1 else []
        return Repeated(source.fault, search.seen, notes)


def minimize(
    source: Source, target: Target, out: Path, tries: int, seconds: float, progress: Progress
) -> Minimized:
    if target.launch is None:
        raise UsageError("--url needs --launch here: the engine is restarted after each fault")
    require_unused(out)
    with _searching(source, target, progress, seconds) as (harness, search):
        if not search.reproduce(tries):
            raise UsageError(f"the engine neither died nor hung in {tries} tries")
        whole = search.best
        # A fault may owe something to what earlier trials left in the engine's caches.
        for fresh in (False, True):
            search.best, search.fresh = whole, fresh
            if _shrink(harness, search, progress):
                break
        else:
            raise UsageError("the fault does not come back on a new engine, so it is not minimized")
        small = _finished(harness, search)
        notes = [OUT_OF_TIME] if search.out_of_time else []
        if search.hits < search.runs:
            notes.append(f"The fault is flaky: it came in {search.hits} of {search.runs} runs.")
        files = report_files(small, harness.engine.url, search.best.at_once is not None, notes)
    with writing(out):
        write_bundle(small, out.resolve(), files)
    before = _sizes(list(source.requests.values()), len(source.steps))
    after = _sizes(list(small.requests.values()))
    return Minimized(before, after, small, out, harness.trials, notes)


@contextlib.contextmanager
def _searching(
    source: Source, target: Target, progress: Progress, seconds: float = float("inf")
) -> Iterator[tuple[Harness, Search]]:
    harness = Harness(source, target)
    launching = "Launching the engine, and sending" if target.launch else "Sending"
    progress(f"{launching} {len(source.requests)} requests to {harness.engine.url}")
    with asyncio.Runner() as loop:
        try:
            yield harness, Search(harness, loop, seconds)
        finally:
            loop.run(harness.close())


def _shrink(harness: Harness, search: Search, progress: Progress) -> bool:
    """False if what is left does not fail a new engine."""
    progress(f"The fault came back. Looking for its requests among {len(search.best.requests)}")
    search.isolate()
    if not search.calibrate():
        return False
    if search.repeats > 1:
        progress(f"The fault is flaky, so each trial is run up to {search.repeats} times")
        search.isolate()
    progress(f"Shrinking the content of {counted(len(search.best.requests), 'request')}")
    shrink_bodies([_Shrinker(harness, search, r) for r in search.best.requests if not r.raw])
    progress("Checking the result")
    return search.confirm()


class _Shrinker(BodyShrinker):
    def __init__(self, harness: Harness, search: Search, request: Request) -> None:
        self._harness, self._search, self._request = harness, search, request
        self._body = bodies.join(request, harness.file)

    def _fails_with(self, body: Json) -> bool:
        changed, media = bodies.split(self._request, body, None)
        self._harness.media.update(media)
        best = self._search.best
        requests = [changed if request.key == changed.key else request for request in best.requests]
        return self._search.attempt(Plan(requests, best.at_once), trim=False)


def _finished(harness: Harness, search: Search) -> Traffic:
    """The last trial as a bundle, with its requests as they were sent."""
    trial, engine = search.seen, harness.engine
    assert trial.fault is not None
    described = structs.replace(
        tool_manifest("minimize", str(engine.cards[0]["id"])),
        engine=engine.details,
        settings={"watchdog_timeout": engine.watchdog.timeout},
    )
    manifest = TrafficManifest(
        **structs.asdict(described),
        fault=Failure(kind=trial.fault.kind, detail=trial.fault.detail),
        suspects=tuple(sorted(trial.suspects)),
    )
    small = Traffic(manifest, trial.fault.output, {}, dict(trial.outcomes), {})
    for request in trial.sent:
        if not request.raw:
            request, _ = bodies.split(request, harness.body(request), None)
        small.requests[request.key] = request
        small.media.update({digest: harness.file(digest) for digest in digests(request)})
        if (before := harness.source.outcomes.get(request.key)) and before.end == "left":
            small.outcomes[request.key] = structs.replace(before, choices=())
    return small


def _sizes(requests: list[Request], steps: int = 0) -> Sizes:
    """An engine tells no count for a request that it dies of, so four characters make a token."""

    def tokens(value: Any) -> int:
        if isinstance(value, dict):
            return tokens(value.get("content") or value.get("text"))
        if isinstance(value, list):
            return sum(map(tokens, value))
        return -(-len(value) // 4) if isinstance(value, str) else int(isinstance(value, int))

    prompts = [(r.body or {}).get("messages") or (r.body or {}).get("prompt") for r in requests]
    images = sum(len(request.media) for request in requests)
    return Sizes(len(requests), steps, images, tokens(prompts))
