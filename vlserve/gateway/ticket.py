"""A request in the gateway, and an engine as the router sees it."""

import asyncio
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from vlserve.errors import ApiError
from vlserve.gateway.engine import Engine
from vlserve.gateway.history import History, Sent
from vlserve.gateway.watchdog import Flight
from vlserve.supervisor.blame import Site

WHOLE = 1 << 62  # past any answer's end

_seqs = itertools.count(1)


@dataclass(eq=False)
class Upstream:
    engine: Engine
    status: Literal["starting", "ok", "recovering", "failed"] = "starting"
    since: float = 0.0  # when it last stopped serving
    seated: set["Ticket"] = field(default_factory=set)
    last_seated: int = 0  # the `seq` of its latest request
    trial_size: int = 1  # suspects that may be on trial at once
    history: History = field(default_factory=History)
    reported_at: float = -math.inf  # its latest fault of a single request


class Ticket(ABC):
    """It lasts through every attempt at the request. A subclass says what an attempt is."""

    def __init__(self, request_id: str, background: bool = False) -> None:
        self.seq = next(_seqs)
        self.id = request_id
        self.background = background
        self.conversation: bytes | None = None
        self.position = 0  # tokens that the client has been given
        self.left = False  # the client has gone
        # Set by faults.
        self.home: Upstream | None = None  # where it runs while it is a suspect
        self.rank: tuple[float, ...] = ()  # the likeliest cause sorts first
        self.max_concurrency = math.inf  # at its engine, itself included
        self.stalls: list[int] = []  # its positions when a working engine failed it
        self.false_starts = 0  # attempts in a row that a working engine failed before it was sent
        self.verdict: ApiError | None = None
        self.on_progress: Callable[[], None] = lambda: None  # called when `position` has grown
        # Set during an attempt.
        self.cancel_scope: asyncio.Timeout | None = None
        self.sent: Sent | None = None

    @abstractmethod
    def flight(self, engine: Engine) -> Flight:
        """What the watchdog may expect of an attempt on this engine."""

    @abstractmethod
    async def attempt(self, upstream: Upstream, flight: Flight) -> None:
        """Raises `ApiError` for the engine's refusal, and `Broken` for anything short of one."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why there can be no further attempt, if there cannot."""

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Equal for a request that is sent again."""

    def site(self) -> Site:
        """The output tokens on which a fault struck it. Past them, it is cleared."""
        return 0, WHOLE

    def interrupt(self) -> None:
        """End the attempt, if there is one."""
        if self.cancel_scope is not None and not self.cancel_scope.expired():
            self.cancel_scope.reschedule(0)
