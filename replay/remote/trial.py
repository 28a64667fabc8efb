"""Send some of a source's requests to an engine, and see whether it fails."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from replay.client import Client, Reply
from replay.run import leaving, outcome_of
from replay.traffic import Source
from vlserve.errors import UsageError
from vlserve.gateway.address import Address
from vlserve.gateway.engine import Engine, Fault
from vlserve.gateway.process import split_command
from vlserve.gateway.transport import LeanTransport
from vlserve.gateway.watchdog import MAX_PATIENCE, Flight, patience_for, streams_alike
from vlserve.journal import bodies
from vlserve.journal.records import Outcome, Request
from vlserve.resources import raise_file_limit
from vlserve.tasks import first

# A request that an otherwise working engine has not answered by then has hung.
DEADLINE_SECONDS = 600.0


@dataclass(frozen=True)
class Target:
    url: str
    launch: str | None = None
    api_key: str | None = None
    model: str | None = None
    watchdog_timeout: float | None = None


@dataclass(frozen=True)
class Plan:
    requests: Sequence[Request]
    at_once: int | None = None  # how many are kept in flight; None keeps their recorded times


@dataclass
class Trial:
    sent: list[Request] = field(default_factory=list)  # each with the time of its sending
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # of those that ended
    fault: Fault | None = None
    suspects: list[str] = field(default_factory=list)  # the keys of those in flight at the fault


class Harness:
    """Runs trials on one engine, and starts it again after each fault."""

    def __init__(self, source: Source, target: Target) -> None:
        self.source = source
        self.media: dict[str, bytes] = {}  # the files that shrinking has made
        self.trials = 0
        command = None if target.launch is None else split_command(target.launch)
        address = Address.parse(target.url, target.api_key)
        self.engine = Engine(address, command, target.watchdog_timeout or _timeout_of(source))
        self._client = Client(target.url, target.api_key, transport=LeanTransport())
        self._model = target.model
        self._used: bool | None = None  # None while no engine serves
        raise_file_limit()

    def file(self, digest: str) -> bytes:
        return self.media.get(digest) or self.source.file(digest)

    def body(self, request: Request) -> dict[str, Any]:
        """As it is sent."""
        body = bodies.join(request, self.file)
        body["model"] = self._model or self.engine.model_for(body.get("model"))
        if request.seed is not None:
            body["seed"] = request.seed
        if self.engine.counters is None and streams_alike(body):
            body["stream"] = True  # or a long answer would look like a hang
        return body

    async def run(self, plan: Plan, fresh: bool = False) -> Trial:
        """An engine that has survived a trial serves the next, unless that is to be `fresh`."""
        if self._used is None or (fresh and self._used and self.engine.command):
            await self._restart()
        self.trials += 1
        trial, stalled = Trial(), asyncio.Queue[Flight]()
        watchdog = self.engine.watchdog
        trial.fault = await first(
            self.engine.fault(stalled.put_nowait),
            self._send_all(plan, trial),
            self._stall(stalled, trial),
        )
        self._used = None if trial.fault else True
        if not trial.suspects:
            trial.suspects = [flight.owner for flight in watchdog.flights | watchdog.abandoned]
        return trial

    async def close(self) -> None:
        await self.engine.stop()

    async def _restart(self) -> None:
        engine = self.engine
        await engine.stop()
        if engine.command is None and not await engine.client.listens():
            raise UsageError(f"nothing listens at {engine.url}: start the engine, or give --launch")
        patience = None if engine.command else MAX_PATIENCE * engine.watchdog.timeout
        try:
            await asyncio.wait_for(engine.start(), patience)
        except TimeoutError:
            raise UsageError(f"{engine.url} does not serve: {engine.problem}") from None

    async def _stall(self, stalled: asyncio.Queue[Flight], trial: Trial) -> Fault:
        trial.suspects = [(await stalled.get()).owner]
        return Fault("stall", "a stream stopped while later requests were served")

    async def _send_all(self, plan: Plan, trial: Trial) -> Fault | None:
        """Returns only if the engine as a whole still works."""
        try:
            async with asyncio.TaskGroup() as tasks:
                if plan.at_once:
                    queue = iter(plan.requests)
                    for _ in plan.requests[: plan.at_once]:
                        tasks.create_task(self._send_each(queue, trial))
                else:
                    flying: set[asyncio.Task[None]] = set()
                    async for request in _on_time(plan.requests, flying):
                        flying.add(task := tasks.create_task(self._send(request, trial)))
                        task.add_done_callback(flying.discard)
        except* (UsageError, OSError) as errors:
            raise errors.exceptions[0] from None
        await self.engine.confirm_working()
        dropped = [o for o in trial.outcomes.values() if o.end == "hung" or o.code == "broken"]
        trial.suspects = [outcome.key for outcome in dropped]
        return Fault("stall", f"a request was dropped: {dropped[0].message}") if dropped else None

    async def _send_each(self, queue: Iterator[Request], trial: Trial) -> None:
        for request in queue:
            await self._send(request, trial)

    async def _send(self, request: Request, trial: Trial) -> None:
        engine, watchdog = self.engine, self.engine.watchdog
        while watchdog.doubts:  # what is sent to a dead engine would only pass for a suspect
            await asyncio.sleep(0.01)
        body = self.file(request.raw) if request.raw else self.body(request)
        flight = self._flight(request, body if isinstance(body, dict) else {})
        seconds, tokens = leaving(request, self.source.outcomes.get(request.key))

        def on_output(reply: Reply) -> bool:
            watchdog.heard(flight)
            return tokens is not None and reply.received >= tokens

        trial.sent.append(structs.replace(request, time=time.time()))
        watchdog.watch(flight)
        reply = await self._client.send(
            request.endpoint,
            body,
            deadline=DEADLINE_SECONDS,
            leave_after=seconds,
            on_output=on_output,
        )
        if reply.ok:
            watchdog.progressed()
        elif reply.outcome != "left" and not 400 <= reply.status < 500:
            await engine.confirm_working()
        watchdog.forget(flight, abandoned=reply.outcome == "left")
        outcome = structs.replace(outcome_of(request.key, reply), choices=())
        broken = reply.outcome == "broken" and request.endpoint.endswith("/completions")
        trial.outcomes[request.key] = structs.replace(outcome, code="broken") if broken else outcome

    def _flight(self, request: Request, body: dict[str, Any]) -> Flight:
        shows = body.get("stream") or self.engine.counters
        patience = patience_for(body) if shows else MAX_PATIENCE
        fault = self.source.fault
        if fault and fault.kind == "stall" and body.get("stream"):
            return Flight(request.key, patience, patience, begun=True)
        return Flight(request.key, patience, MAX_PATIENCE if body.get("tools") else 1.0)


async def _on_time(
    requests: Sequence[Request], flying: set[asyncio.Task[None]]
) -> AsyncIterator[Request]:
    """Each when it is due. Time in which the engine would be idle is skipped."""
    for before, request in zip([requests[0], *requests], requests, strict=False):
        gap = (request.time or 0) - (before.time or 0)
        if gap > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(gap):
                    while flying:
                        await asyncio.wait(flying)
        yield request


def _timeout_of(source: Source) -> float:
    recorded = (manifest.settings.get("watchdog_timeout") for manifest in source.manifests)
    return next((float(t) for t in recorded if isinstance(t, int | float) and 0 < t < 1e6), 30.0)
