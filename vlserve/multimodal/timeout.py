"""A time limit that a pause does not use up, as when a machine sleeps or a container is frozen."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICKS = 16


@asynccontextmanager
async def running_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but it counts ticks, and a pause of any length costs one."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TICKS, tick, left - 1)
        else:
            deadline.reschedule(0)

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
        try:
            yield
        finally:
            timer.cancel()
