"""Keeps the engines running, and sees each request through their faults."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Protocol

from vlserve.errors import ApiError, UsageError, unavailable
from vlserve.gateway.client import Broken
from vlserve.gateway.engine import KNOCK_SECONDS, POLL, Engine, Fault
from vlserve.gateway.history import History
from vlserve.gateway.router import Router
from vlserve.gateway.ticket import WHOLE, Ticket, Upstream
from vlserve.gateway.watchdog import Flight
from vlserve.journal.records import End
from vlserve.metrics import Metrics
from vlserve.supervisor.blame import MAX_RESTARTS, RESTART_WINDOW, Blame
from vlserve.supervisor.quarantine import Quarantine

log = logging.getLogger(__name__)

START_ATTEMPTS = 3
# A request that a working engine fails this often, at the same token, is convicted.
MAX_MISHAPS = 3
# After a second fault in company, each suspect runs among this share of as many.
COMPANY_SHARE = 0.25


class Reporter(Protocol):
    metrics: Metrics

    async def report(
        self, upstream: Upstream, fault: Fault, suspects: Sequence[Ticket]
    ) -> Path | None:
        """Writes a bundle of what is known at the moment of the call."""


class Fleet:
    def __init__(self, engines: Sequence[Engine], seats: int, reporter: Reporter) -> None:
        self.upstreams = [Upstream(engine, since=time.monotonic()) for engine in engines]
        self.restarts = 0
        self.given_up = asyncio.Event()
        self._blame = Blame()
        self._quarantine = Quarantine()
        self.router = Router(self.upstreams, self._blame, seats)
        self._reporter = reporter
        self._started = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Returns when one engine serves, and with it all that we launch and all that listen."""
        launches = {u: self._spawn(self._keep(u)) for u in self.upstreams}
        self._spawn(self._dispatch_regularly())
        awaited = [u for u in launches if u.engine.command or await u.engine.client.listens()]
        began = told = time.monotonic()
        while True:
            for task in launches.values():
                if task.done():
                    task.result()
            late = [u for u in self.upstreams if u.status == "starting"]
            overdue = time.monotonic() - began > self.upstreams[0].engine.watchdog.timeout
            if len(late) < len(launches) and not any(
                u in awaited and (u.engine.command or not overdue) for u in late
            ):
                self._started = True
                return
            if time.monotonic() - told > (3 if told == began else 30):
                told = time.monotonic()
                for upstream in late:
                    log.info("Waiting for %s: %s.", upstream.engine.url, upstream.engine.problem)
            await asyncio.sleep(POLL / 10)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(upstream.engine.stop() for upstream in self.upstreams))

    def submit(self, ticket: Ticket) -> asyncio.Task[None]:
        """The task ends with the request. Call `withdraw` when the client has what it wants."""
        return self._spawn(self._see_through(ticket))

    def withdraw(self, ticket: Ticket, task: asyncio.Task[None]) -> None:
        """A trial goes on without its client, who may give up sooner than a hang shows."""
        ticket.left = True
        if ticket.scope is None or not self._blame.on_probation(ticket.seq):
            task.cancel()

    # A request's side.

    async def _admit(self, ticket: Ticket) -> None:
        """A client's retry of a suspect must not carry it to another engine."""
        while any(
            self._blame.on_probation(suspect.seq) and suspect.fingerprint() == ticket.fingerprint()
            for suspect in self.router.struck
        ):
            await asyncio.sleep(POLL)
        if refusal := self._quarantine.refusal(ticket):
            raise refusal
        self._blame.recall(ticket)
        if self._blame.on_probation(ticket.seq):
            self._suspect(ticket)

    async def _see_through(self, ticket: Ticket) -> None:
        await self._admit(ticket)
        try:
            while not await self._attempt(ticket, await self.router.seat(ticket)):
                self.router.release(ticket)
                if ticket.verdict is not None:
                    raise ticket.verdict
                if ticket.left:
                    return
                if obstacle := ticket.obstacle():
                    message = f"The engine failed, and {obstacle}. Send the request again."
                    raise unavailable(message)
        finally:
            self.router.release(ticket)
            self.router.struck.discard(ticket)
            self._blame.adjourn(ticket)
            self.router.dispatch()

    async def _attempt(self, ticket: Ticket, upstream: Upstream) -> bool:
        """True if that settled the request, and False if it needs another attempt."""
        if upstream.status != "ok":
            return False
        watchdog, history = upstream.engine.watchdog, upstream.history
        watchdog.watch(flight := ticket.flight(upstream.engine))
        end: End = "cut"
        status = ticket.sent = None
        try:
            async with asyncio.timeout(None) as ticket.scope:
                await self._ask(ticket, upstream, flight)
            end = "answered"
            self._blame.served()
        except ApiError as error:
            end, status = "error", error.status
            raise
        except asyncio.CancelledError:
            end = "left"
            raise
        except (Broken, TimeoutError) as error:
            ticket.scope = None
            if upstream.status == "ok" and not ticket.left:
                detail = str(error) or "it got no token while later requests were served"
                await self._mishap(ticket, upstream, detail)
        finally:
            ticket.scope = None
            watchdog.forget(flight, abandoned=end == "left")
            if ticket.sent is not None:
                history.end(ticket.sent, end, status)
                ticket.false_starts = 0
            if end in ("answered", "error"):
                self._advance(ticket, WHOLE)
        return end == "answered"

    async def _ask(self, ticket: Ticket, upstream: Upstream, flight: Flight) -> None:
        """An error is the request's own only once the engine is seen to work."""
        try:
            await ticket.attempt(upstream, flight)
        except ApiError as error:
            if error.status >= 500:
                await upstream.engine.vouch()
            raise
        except Broken as error:
            if error.refused:  # it never got there, so it is no suspect
                upstream.engine.watchdog.forget(flight)
                upstream.history.discard(ticket.sent)
                ticket.sent = None
            await upstream.engine.vouch()
            raise

    async def _mishap(self, ticket: Ticket, upstream: Upstream, detail: str) -> None:
        """The engine works, and failed this one request. That takes no restart."""
        if ticket.sent is None:  # what broke was a connection, or a question of our own
            ticket.false_starts += 1
            if ticket.false_starts >= MAX_MISHAPS:
                message = f"The engine keeps failing ({detail}). Send the request again."
                ticket.verdict = unavailable(message)
            return
        ticket.home = upstream
        ticket.mishaps.append(ticket.position)
        guilty = ticket.mishaps.count(ticket.position) >= MAX_MISHAPS
        now, fault = time.monotonic(), Fault("stall", detail, upstream.engine.output)
        # A network's hiccup fails many at once, and their bundles would push out all others.
        if guilty or now - upstream.reported_at > upstream.engine.watchdog.timeout:
            upstream.reported_at = now
            bundle = await self._reporter.report(upstream, fault, [ticket])
            if guilty:
                self._convict(ticket, fault, bundle)

    def _advance(self, ticket: Ticket, position: int) -> None:
        if self._blame.advanced(ticket.seq, position):
            if ticket.home is not None:
                ticket.home.width += 1
            if ticket.left:
                ticket.interrupt()
            self.router.dispatch()

    # An engine's side.

    async def _keep(self, upstream: Upstream) -> None:
        engine = upstream.engine
        try:
            await engine.start()
            reason = None
            while reason is None:
                upstream.status, upstream.history = "ok", History()
                self.router.dispatch()
                fault = await engine.fault(lambda flight: flight.owner.interrupt())
                reason = await self._recover(upstream, fault)
            log.error("The gateway gives up on %s: %s.", engine.url, reason)
        except UsageError as error:
            if engine.output or self._started:
                log.error("%s", error, extra={"stack": engine.last_lines})
            raise
        except Exception:
            log.exception("The gateway's hold on %s failed.", engine.url)
        finally:
            upstream.status = "failed"
            if all(other.status == "failed" for other in self.upstreams):
                self.given_up.set()
        await engine.stop()

    async def _recover(self, upstream: Upstream, fault: Fault) -> str | None:
        """Returns when the engine serves again, or with the reason for giving it up."""
        engine, metrics = upstream.engine, self._reporter.metrics
        upstream.status, upstream.since, upstream.width = "recovering", time.monotonic(), 1
        suspects, accused = self._examine(upstream, fault)
        bundle = await self._reporter.report(upstream, fault, suspects)
        if accused is not None:
            self._convict(accused, fault, bundle)
        for ticket in upstream.seated:
            ticket.interrupt()
        await engine.stop()
        if engine.command and self._blame.too_many_restarts():
            return f"engines failed over {MAX_RESTARTS} times in {RESTART_WINDOW:.0f} s"
        failures = 0
        while True:
            try:
                await engine.start()
                break
            except UsageError as error:
                log.error("%s", error, extra={"stack": engine.last_lines})
                await engine.stop()
                failures += engine.command is not None
                if failures == START_ATTEMPTS:
                    return "a new engine does not start"
                await asyncio.sleep(KNOCK_SECONDS * (failures or 10))
        self.restarts += 1
        metrics.restarts.inc()
        metrics.restart_seconds.observe(seconds := time.monotonic() - upstream.since)
        log.info("%s serves again after %.1f s.", engine.url, seconds)
        return None

    def _examine(self, upstream: Upstream, fault: Fault) -> tuple[list[Ticket], Ticket | None]:
        """The suspects, and the one that is accused. Those whose clients have just left count."""
        watchdog = upstream.engine.watchdog
        flights = watchdog.flights | watchdog.abandoned
        struck_at = watchdog.progress_at if fault.kind == "hang" else watchdog.now
        for flight in watchdog.abandoned:
            self._blame.recall(flight.owner)
        tickets: dict[int, Ticket] = {flight.owner.seq: flight.owner for flight in flights}
        accused = self._blame.fault(
            time.monotonic(),
            {seq: ticket.site() for seq, ticket in tickets.items()},
            # One end shows as an exit, an error or a closed port, by the luck of the moment.
            "hang" if fault.kind == "hang" else "death",
            outside=fault.outside,
            in_step=bool(tickets),
        )
        for flight in watchdog.abandoned:
            self._blame.adjourn(flight.owner)
        for flight in watchdog.flights:
            ticket = flight.owner
            if ticket in self.router.struck:
                ticket.company = max(1, int(len(tickets) * COMPANY_SHARE))
            ticket.home = upstream
            ticket.rank = (ticket.company, abs(flight.sent_at - struck_at), -flight.number)
            self._suspect(ticket)
        return list(tickets.values()), None if accused is None else tickets[accused]

    def _suspect(self, ticket: Ticket) -> None:
        self.router.struck.add(ticket)
        ticket.on_progress = lambda: self._advance(ticket, ticket.position)

    def _convict(self, accused: Ticket, fault: Fault, bundle: Path | None) -> None:
        self._reporter.metrics.convictions.inc()
        self._blame.convict(accused.seq)
        accused.verdict = self._quarantine.add(accused, accused.id, fault, bundle)
        for ticket in list(self.router.waiting):
            if refusal := self._quarantine.refusal(ticket):
                self.router.turn_away(ticket, refusal)
        for ticket in list(self.router.struck):
            if not self._blame.on_probation(ticket.seq):  # its faults are explained
                ticket.company = math.inf
                self.router.struck.discard(ticket)

    async def _dispatch_regularly(self) -> None:
        while True:
            await asyncio.sleep(POLL)
            self.router.dispatch()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # nobody awaits a request whose client has left
