"""Sees each request through its attempts, and finds the one that breaks an engine."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from vlserve.errors import ApiError, unavailable
from vlserve.gateway.client import Broken
from vlserve.gateway.engine import POLL, Fault
from vlserve.gateway.router import Router
from vlserve.gateway.ticket import WHOLE, Ticket, Upstream
from vlserve.gateway.watchdog import Flight
from vlserve.journal.records import End
from vlserve.metrics import Metrics
from vlserve.supervisor.blame import Blame
from vlserve.supervisor.quarantine import Quarantine
from vlserve.tasks import TaskSet

log = logging.getLogger(__name__)

# A request that a working engine fails this often, at the same token, is convicted.
MAX_STALLS = 3
# When a suspect meets a second fault, it next runs among this share of as many requests.
NARROWING = 0.25


class Reporter(Protocol):
    metrics: Metrics

    async def report(
        self, upstream: Upstream, fault: Fault, suspects: Sequence[Ticket]
    ) -> Path | None:
        """Writes a bundle of what is known at the moment of the call."""


class Dispatcher:
    def __init__(self, upstreams: Sequence[Upstream], seats: int, reporter: Reporter) -> None:
        self.blame = Blame()
        self.router = Router(upstreams, self.blame, seats)
        self._quarantine = Quarantine()
        self._reporter = reporter
        self._tasks = TaskSet()

    def start(self) -> None:
        self._tasks.spawn(self._dispatch_regularly())

    async def stop(self) -> None:
        await self._tasks.cancel()

    def submit(self, ticket: Ticket) -> asyncio.Task[None]:
        """The task ends with the request. Call `withdraw` when the client has what it wants."""
        return self._tasks.spawn(self._run(ticket))

    def withdraw(self, ticket: Ticket, task: asyncio.Task[None]) -> None:
        """A suspect runs on without its client, who may give up before a hang shows."""
        ticket.left = True
        if ticket.cancel_scope is None or not self.blame.on_probation(ticket.seq):
            task.cancel()

    async def fail(self, upstream: Upstream, fault: Fault) -> None:
        """An engine is down: report that, judge its requests, and end their attempts."""
        suspects, accused = self._examine(upstream, fault)
        bundle = await self._reporter.report(upstream, fault, suspects)
        if accused is not None:
            self._convict(accused, fault, bundle)
        for ticket in upstream.seated:
            ticket.interrupt()

    async def _admit(self, ticket: Ticket) -> None:
        """A client's retry of a suspect must not carry it to another engine."""
        while any(
            self.blame.on_probation(suspect.seq) and suspect.fingerprint() == ticket.fingerprint()
            for suspect in self.router.suspected
        ):
            await asyncio.sleep(POLL)
        if refusal := self._quarantine.refusal(ticket):
            raise refusal
        self.blame.recall(ticket)
        if self.blame.on_probation(ticket.seq):
            self._suspect(ticket)

    async def _run(self, ticket: Ticket) -> None:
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
            self.router.suspected.discard(ticket)
            self.blame.adjourn(ticket)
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
            async with asyncio.timeout(None) as ticket.cancel_scope:
                await self._ask(ticket, upstream, flight)
            end = "answered"
            self.blame.served()
        except ApiError as error:
            end, status = "error", error.status
            raise
        except asyncio.CancelledError:
            end = "left"
            raise
        except (Broken, TimeoutError) as error:
            ticket.cancel_scope = None
            if upstream.status == "ok" and not ticket.left:
                detail = str(error) or "it got no token while later requests were served"
                await self._stalled(ticket, upstream, detail)
        finally:
            ticket.cancel_scope = None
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
                await upstream.engine.confirm_working()
            raise
        except Broken as error:
            if error.refused:  # it never got there, so it is no suspect
                upstream.engine.watchdog.forget(flight)
                upstream.history.discard(ticket.sent)
                ticket.sent = None
            await upstream.engine.confirm_working()
            raise

    async def _stalled(self, ticket: Ticket, upstream: Upstream, detail: str) -> None:
        """The engine works, and failed this one request. That takes no restart."""
        if ticket.sent is None:  # what broke was a connection, or a question of our own
            ticket.false_starts += 1
            if ticket.false_starts >= MAX_STALLS:
                message = f"The engine keeps failing ({detail}). Send the request again."
                ticket.verdict = unavailable(message)
            return
        ticket.home = upstream
        ticket.stalls.append(ticket.position)
        guilty = ticket.stalls.count(ticket.position) >= MAX_STALLS
        now, fault = time.monotonic(), Fault("stall", detail, upstream.engine.output)
        # A network's hiccup fails many at once, and their bundles would push out all others.
        if guilty or now - upstream.reported_at > upstream.engine.watchdog.timeout:
            upstream.reported_at = now
            bundle = await self._reporter.report(upstream, fault, [ticket])
            if guilty:
                self._convict(ticket, fault, bundle)

    def _advance(self, ticket: Ticket, position: int) -> None:
        if self.blame.advanced(ticket.seq, position):
            if ticket.home is not None:
                ticket.home.trial_size += 1
            if ticket.left:
                ticket.interrupt()
            self.router.dispatch()

    def _examine(self, upstream: Upstream, fault: Fault) -> tuple[list[Ticket], Ticket | None]:
        """The suspects, with those whose clients have just left, and the one that is accused."""
        watchdog = upstream.engine.watchdog
        flights = watchdog.flights | watchdog.abandoned
        struck_at = watchdog.progress_at if fault.kind == "hang" else watchdog.now
        for flight in watchdog.abandoned:
            self.blame.recall(flight.owner)
        tickets: dict[int, Ticket] = {flight.owner.seq: flight.owner for flight in flights}
        accused = self.blame.fault(
            time.monotonic(),
            {seq: ticket.site() for seq, ticket in tickets.items()},
            # The same crash shows as an exit, an error or a closed port, whichever is seen first.
            "hang" if fault.kind == "hang" else "death",
            outside=fault.outside,
            in_step=bool(tickets),
        )
        for flight in watchdog.abandoned:
            self.blame.adjourn(flight.owner)
        for flight in watchdog.flights:
            ticket = flight.owner
            if ticket in self.router.suspected:
                ticket.max_concurrency = max(1, int(len(tickets) * NARROWING))
            ticket.home = upstream
            ticket.rank = (ticket.max_concurrency, abs(flight.sent_at - struck_at), -flight.number)
            self._suspect(ticket)
        return list(tickets.values()), None if accused is None else tickets[accused]

    def _suspect(self, ticket: Ticket) -> None:
        self.router.suspected.add(ticket)
        ticket.on_progress = lambda: self._advance(ticket, ticket.position)

    def _convict(self, accused: Ticket, fault: Fault, bundle: Path | None) -> None:
        self._reporter.metrics.convictions.inc()
        self.blame.convict(accused.seq)
        accused.verdict = self._quarantine.add(accused, accused.id, fault.kind, bundle)
        for ticket in list(self.router.waiting):
            if refusal := self._quarantine.refusal(ticket):
                self.router.turn_away(ticket, refusal)
        for ticket in list(self.router.suspected):
            if not self.blame.on_probation(ticket.seq):  # its faults are explained
                ticket.max_concurrency = math.inf
                self.router.suspected.discard(ticket)

    async def _dispatch_regularly(self) -> None:
        while True:
            await asyncio.sleep(POLL)
            self.router.dispatch()
