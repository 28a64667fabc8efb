"""What becomes of a batch whose lines break the engine."""

import asyncio
import time
from collections.abc import Callable

from vlserve.batches.records import Problem
from vlserve.supervisor.errors import BrokeEngine, FeatureRefused

# Paused lines hold places that other batches could use, so they wait for this long at most.
PAUSE_SECONDS = 60.0
# Each conviction costs everyone two restarts. A batch may have this many, and one more for every
# so many lines that were answered.
CONVICTIONS = 10
ANSWERS_PER_CONVICTION = 20


class KeepsBreaking(Exception):
    def __init__(self, convictions: int, latest: BrokeEngine) -> None:
        message = f"{convictions} lines of the batch broke the engine. The latest: {latest.message}"
        super().__init__(message)
        self.problem = Problem(latest.code, message)


class Trouble:
    """Of one batch. `show` is told why it is paused, and None when it goes on."""

    def __init__(self, show: Callable[[Problem | None], None]) -> None:
        self._show = show
        self._answers = self._convictions = 0
        self._latest: BrokeEngine | None = None
        self._pause_ends: float | None = None

    def answered(self, after_pause: bool) -> None:
        self._answers += 1
        if after_pause:
            self._pause_ends = None
            self._show(None)

    def convicted(self, error: BrokeEngine) -> None:
        self._convictions += 1
        self._latest = error

    def check(self) -> None:
        if (
            self._latest
            and self._convictions >= CONVICTIONS + self._answers // ANSWERS_PER_CONVICTION
        ):
            raise KeepsBreaking(self._convictions, self._latest)

    async def pause(self, refusal: FeatureRefused) -> bool:
        """Wait until a refused feature is tested again. False if the batch has waited enough."""
        now = time.monotonic()
        self._pause_ends = self._pause_ends or now + PAUSE_SECONDS
        if now >= self._pause_ends:
            self._show(None)
            return False
        self._show(Problem(refusal.code, f"The batch is paused. {refusal.message}"))
        await asyncio.sleep(min(refusal.retry_after, self._pause_ends - now))
        return True
