"""The bounds on clients' connections, and who loses theirs when there is not room for all."""

import asyncio
import resource
from collections.abc import Callable
from operator import attrgetter
from typing import Protocol

from vlserve.config import Settings

# Time is counted in ticks, so a pause of the server itself counts against no client.
TICK_SECONDS = 0.25
# A client gets this long for a request's head, and may be silent this long in a body or a reply.
STALL_SECONDS = 60.0
# A client that falls this far behind its pace gives way to others.
LAG_SECONDS = 1.0
LEAST_BYTES_PER_SECOND = 16 << 10

# For the engine, the workers, the stores and fetches, whatever clients do.
RESERVED_FILES = 256
SPARE_CONNECTIONS = 4096  # beyond those of the requests that may run or wait
LARGE_UNSENT_BYTES = 256 << 10  # more than a stream or a download holds
PROBE_SHARE = 8  # one connection in this many is kept for probes and for refusals

_LAG = attrgetter("lag")
_TOO_SLOW = "The request was coming too slowly, and the server is short of room."


class Connection(Protocol):
    unsent: int  # bytes of replies that wait for its client, at the last tick

    def tick(self) -> None:
        """Called every `TICK_SECONDS` while it is busy."""

    def drop(self, reason: str) -> None: ...

    @property
    def lag(self) -> float:
        """How many seconds its client is behind the pace."""


class Pace:
    """How well a client keeps up while the server waits for it to send or to read."""

    def __init__(self) -> None:
        self.moved = 0  # bytes since the last tick
        self.lag = self.silence = 0.0

    def tick(self, waiting: bool, held: int) -> None:
        """A client that holds more of the server's memory owes more speed."""
        moved, self.moved = self.moved, 0
        rate = max(LEAST_BYTES_PER_SECOND, held / STALL_SECONDS)
        self.lag = max(0.0, self.lag + TICK_SECONDS - moved / rate) if waiting else 0.0
        self.silence = self.silence + TICK_SECONDS if waiting and not moved else 0.0

    @property
    def stalled(self) -> bool:
        return self.silence > STALL_SECONDS


def connection_limit(settings: Settings) -> int:
    """Each connection may need a second descriptor: for a file, or for an upstream engine."""
    wanted = SPARE_CONNECTIONS + 2 * (settings.max_num_seqs + settings.max_queued_requests)
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, max(files - RESERVED_FILES, files // 4) // 2)


class Connections:
    """Every connection is in one of three states. Each state keeps the order of entry."""

    def __init__(self, limit: int, keep_alive_seconds: float, max_unsent: int) -> None:
        self.limit = limit
        self.request_limit = limit - limit // PROBE_SHARE
        self._keep_alive_seconds = keep_alive_seconds
        self._max_unsent = max_unsent
        self._now = 0.0
        self._opening: dict[Connection, float] = {}  # new, or part of the way through a head
        self._idle: dict[Connection, float] = {}  # between two requests
        self._busy: dict[Connection, float] = {}  # from a head to the last byte of its reply

    def add(self, connection: Connection) -> None:
        """A newcomer is let in at the cost of a connection that is doing nothing."""
        self.opening(connection)
        if len(self._opening) + len(self._idle) + len(self._busy) > self.limit:
            # The larger group pays, so a flood of one kind does not push out the other.
            larger = max(self._idle, self._opening, key=len)
            oldest = next(iter(larger))
            oldest.drop("The server needed this connection for another client.")

    def remove(self, connection: Connection) -> None:
        for state in (self._opening, self._idle, self._busy):
            state.pop(connection, None)

    def opening(self, connection: Connection) -> None:
        self._move(connection, self._opening)

    def idle(self, connection: Connection) -> None:
        self._move(connection, self._idle)

    def busy(self, connection: Connection) -> bool:
        """Whether there is room for its request."""
        self._move(connection, self._busy)
        if len(self._busy) > self.request_limit:
            self._shed()
        # In a flood of uploads that bring nothing, none may have had the time to fall far behind.
        if len(self._busy) > self.request_limit and (last := max(self._busy, key=_LAG)).lag:
            last.drop(_TOO_SLOW)
        return len(self._busy) <= self.request_limit

    async def watch(self, half_full: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._now += TICK_SECONDS
            self._expire(self._opening, STALL_SECONDS)
            self._expire(self._idle, self._keep_alive_seconds)
            for connection in list(self._busy):
                connection.tick()
            if half_full():
                self._shed()
            self._bound_unsent()

    def _bound_unsent(self) -> None:
        """Nothing else counts a long list or a stored response. One reply always fits."""
        large = [each for each in self._busy if each.unsent > LARGE_UNSENT_BYTES]
        excess = sum(each.unsent for each in large) - self._max_unsent
        for connection in sorted(large, key=_LAG, reverse=True)[:-1]:
            if excess > 0:
                excess -= connection.unsent
                connection.drop(_TOO_SLOW)

    def _shed(self) -> None:
        for connection in [each for each in self._busy if each.lag > LAG_SECONDS]:
            connection.drop(_TOO_SLOW)

    def _expire(self, state: dict[Connection, float], seconds: float) -> None:
        while state and state[oldest := next(iter(state))] < self._now - seconds:
            oldest.drop(f"No whole request came in {seconds:g} s.")

    def _move(self, connection: Connection, state: dict[Connection, float]) -> None:
        if connection not in state:
            self.remove(connection)
            state[connection] = self._now
