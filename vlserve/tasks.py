"""Ways to run coroutines together. None leaves a task running behind it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")

AT_ONCE = 8  # one request's share of the workers' queue and of outgoing connections


async def first(*rivals: Awaitable[T]) -> T:
    """The result or the error of the first to end. The others are cancelled."""
    return (await _run_until(asyncio.FIRST_COMPLETED, rivals))[0].result()


async def together(*work: Awaitable[T]) -> list[T]:
    """The results of all, in order. The first error cancels the rest, and is raised as it is."""
    return [task.result() for task in await _run_until(asyncio.FIRST_EXCEPTION, work)]


async def each(work: Callable[[Item], Awaitable[T]], items: Iterable[Item]) -> list[T]:
    """Results in order, with `AT_ONCE` in progress at most. The first error stops the rest."""
    queue = list(enumerate(items))
    if len(queue) < 2:
        return [await work(item) for _, item in queue]
    results: dict[int, T] = {}
    remaining = iter(queue)

    async def drain() -> None:
        for index, item in remaining:
            results[index] = await work(item)
            await asyncio.sleep(0)

    await together(*(drain() for _ in queue[:AT_ONCE]))
    return [results[index] for index in range(len(queue))]


async def in_thread_if(slow: bool, work: Callable[[], T]) -> T:
    """Slow work would hold up the event loop. Quick work takes less time than the hand-over."""
    return await asyncio.to_thread(work) if slow else work()


async def _run_until(when: str, work: Iterable[Awaitable[T]]) -> list[asyncio.Future[T]]:
    """The tasks that ended by themselves, in order."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=when)
    finally:
        await _cancel(tasks)
    return [task for task in tasks if task in done]


async def _cancel(tasks: Sequence[asyncio.Future[T]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class TaskSet:
    """Tasks that outlast the call that starts them. An error goes only to who awaits its task."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Future[None]] = set()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def cancel(self) -> None:
        await _cancel(list(self._tasks))

    def _forget(self, task: asyncio.Future[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log it
