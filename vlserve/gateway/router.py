"""Which request goes to which engine, and when.

An engine that failed holds a trial: it takes the requests that it had, and no others, until each
is cleared or one is convicted. The likeliest goes first, alone, and each that is cleared makes
room for two. So a fatal request is mostly convicted at the second restart, and after a fault that
was nobody's, N suspects take log N rounds. Everything else goes to the other engines, or waits.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

from vlserve.errors import ApiError, unavailable
from vlserve.gateway.ticket import Ticket, Upstream
from vlserve.gateway.watchdog import MAX_PATIENCE
from vlserve.serving.affinity import Affinity
from vlserve.supervisor.blame import Blame

# Batch lines leave this share of an engine's seats to live requests.
LIVE_SHARE = 0.25
# A suspect waits this many timeouts for its own engine before it may risk the last one that works.
LAST_ENGINE_PATIENCE = 4


class Router:
    def __init__(self, upstreams: Sequence[Upstream], blame: Blame, seats: int) -> None:
        self.waiting: dict[Ticket, asyncio.Future[Upstream]] = {}
        self.suspected: set[Ticket] = set()  # open, and once under suspicion
        self._upstreams = upstreams
        self._blame = blame
        self._seats = seats
        self._affinity = Affinity()

    async def seat(self, ticket: Ticket) -> Upstream:
        """Call `release` however this ends."""
        seat: asyncio.Future[Upstream] = asyncio.get_running_loop().create_future()
        self.waiting[ticket] = seat
        self.dispatch()
        return await seat

    def release(self, ticket: Ticket) -> None:
        self.waiting.pop(ticket, None)
        for upstream in self._upstreams:
            upstream.seated.discard(ticket)

    def turn_away(self, ticket: Ticket, error: ApiError) -> None:
        if (seat := self.waiting.pop(ticket, None)) and not seat.done():
            seat.set_exception(error)

    def is_suspect(self, ticket: Ticket) -> bool:
        return self._blame.on_probation(ticket.seq) or ticket.max_concurrency < self._seats

    def dispatch(self) -> None:
        """Seat whatever may be seated. Call it when anything changes, and as time passes."""
        if not self.waiting:
            return
        # An engine that has just failed a request may be dead, and a newcomer would be a suspect.
        serving = [u for u in self._upstreams if u.status == "ok"]
        trusted = [u for u in serving if not u.engine.watchdog.doubts]
        suspects = sorted(filter(self.is_suspect, self.suspected), key=lambda ticket: ticket.rank)
        for ticket in suspects:
            if ticket in self.waiting and serving and self._must_move(ticket, len(serving)):
                self._move(ticket, serving, {other.home for other in suspects})
        for upstream in list(trusted):
            if tried := [ticket for ticket in suspects if ticket.home is upstream]:
                self._seat_suspects(upstream, tried)
                trusted.remove(upstream)
        self._seat_innocents(trusted, set(suspects))
        if not serving and all(map(self._is_lost, self._upstreams)):
            for ticket in list(self.waiting):
                self.turn_away(ticket, unavailable("No engine is serving."))

    def _seat_suspects(self, upstream: Upstream, suspects: list[Ticket]) -> None:
        seated = upstream.seated
        if any(ticket.home is not upstream for ticket in seated):
            return  # innocent requests end first
        for ticket in suspects:
            if ticket in self.waiting:
                room = min(self._seats, *(one.max_concurrency for one in (ticket, *seated)))
                uncleared = sum(self._blame.on_probation(one.seq) for one in seated)
                if len(seated) >= room or uncleared >= upstream.trial_size:
                    return
                self._assign(ticket, upstream)

    def _seat_innocents(self, upstreams: list[Upstream], suspects: set[Ticket]) -> None:
        for background, seats in ((False, self._seats), (True, self._seats * (1 - LIVE_SHARE))):
            for ticket in [t for t in self.waiting if t.background == background]:
                if not (free := [u for u in upstreams if len(u.seated) < seats]):
                    break
                if ticket not in suspects and (upstream := self._choose(ticket, free)):
                    self._assign(ticket, upstream)

    def _choose(self, ticket: Ticket, free: list[Upstream]) -> Upstream | None:
        if ticket.stalls and ticket.home and ticket.home.status == "ok":
            return ticket.home if ticket.home in free else None  # it may yet prove fatal
        if len(self._upstreams) == 1:
            return free[0]
        load = Counter({u.engine.url: len(u.seated) for u in free})
        usual = self._affinity.find(ticket.conversation, load, len(free))
        chosen = min(free, key=lambda u: (u.engine.url != usual, len(u.seated), u.last_seated))
        self._affinity.remember(ticket.conversation, chosen.engine.url)
        return chosen

    def _assign(self, ticket: Ticket, upstream: Upstream) -> None:
        if not (seat := self.waiting.pop(ticket)).done():
            upstream.seated.add(ticket)
            upstream.last_seated = ticket.seq
            seat.set_result(upstream)

    def _must_move(self, ticket: Ticket, serving: int) -> bool:
        """Whether a suspect has waited long enough for its own engine.

        Most faults strike in a prompt, so a stream that had begun may move sooner.
        """
        if (home := ticket.home) is None or home.status == "failed":
            return True
        patience = 1 if serving > 1 or ticket.position else LAST_ENGINE_PATIENCE
        return _overdue(home, patience)

    def _move(self, ticket: Ticket, serving: list[Upstream], tried: set[Upstream | None]) -> None:
        ticket.home = min(serving, key=lambda u: (u not in tried, len(u.seated)))
        if ticket.home not in tried:
            ticket.home.trial_size = 1

    @staticmethod
    def _is_lost(upstream: Upstream) -> bool:
        return upstream.status == "failed" or _overdue(upstream, MAX_PATIENCE)


def _overdue(upstream: Upstream, timeouts: float) -> bool:
    """An engine that we launch is never overdue: it comes back, or it has failed."""
    away = upstream.status != "ok" and upstream.engine.command is None
    return away and time.monotonic() - upstream.since > timeouts * upstream.engine.watchdog.timeout
