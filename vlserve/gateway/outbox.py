"""An answer on its way from the engine to the client, within `--max-queued-bytes`."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

import msgspec

from vlserve.errors import ApiError
from vlserve.serving.events import Delta, Usage
from vlserve.supervisor.admission import Admission
from vlserve.supervisor.backlog import Backlog

# As Python objects: an event, and each byte that its content takes in JSON.
EVENT_BYTES, JSON_GROWTH = 200, 4
# The backlog is summed whenever a stream falls this much further behind.
CHECK_BYTES = 1 << 14


class Outbox:
    """The engine is read at its own pace, so that a slow client never looks like a stall."""

    def __init__(self, backlog: Backlog, admission: Admission) -> None:
        self.origin = object()  # the backlog groups streams by this, and a request has one
        self.unread_bytes = 0
        self.on_abandon: Callable[[], None] = lambda: None
        self._backlog, self._admission = backlog, admission
        self._unread: deque[tuple[Delta | Usage, int]] = deque()  # each with its size
        self._changed = asyncio.Event()
        self._ended = False
        self._error: ApiError | None = None
        self._held = 0
        backlog.watch(self)

    def hold(self, nbytes: int) -> None:
        """Counts more of an unstreamed reply, and raises `ApiError` if there is no room."""
        self._held += nbytes
        self._admission.hold_reply(self, self._held)

    def release(self) -> None:
        self._held = 0
        self._admission.hold_reply(self, 0)

    def put(self, event: Delta | Usage, nbytes: int = 0) -> None:
        """`nbytes` count towards the backlog until it is read."""
        if self._ended:
            return
        self._unread.append((event, nbytes))
        self._changed.set()
        self.unread_bytes += nbytes
        if self.unread_bytes % CHECK_BYTES < nbytes:
            self._backlog.trim()

    def end(self) -> None:
        """Later events are dropped."""
        self._ended = True
        self._changed.set()

    def abandon(self, error: ApiError | None = None) -> None:
        """Its reader, if it still has one, gets this error in place of the unread events."""
        self._unread.clear()
        self.unread_bytes, self._error = 0, error
        self.end()
        # Forgotten, or it would keep the request's body in a cycle.
        on_abandon, self.on_abandon = self.on_abandon, lambda: None
        on_abandon()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta | Usage:
        while not self._unread:
            if self._ended:
                raise self._error or StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        event, nbytes = self._unread.popleft()
        self.unread_bytes -= nbytes
        return event


def size_of(delta: Delta) -> int:
    content = delta.text, delta.reasoning, delta.tokens, delta.calls, delta.scores, delta.extra
    return EVENT_BYTES + JSON_GROWTH * len(msgspec.json.encode(content))
