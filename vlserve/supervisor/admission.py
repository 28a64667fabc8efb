"""The bounds on what may wait in the server."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from vlserve.config import Settings
from vlserve.errors import invalid, queue_full
from vlserve.types import Prompt

# A reply counts in steps of this size, so one that is smaller never fails for want of room.
REPLY_STEP = 1 << 18


class Admission:
    """Background requests take no live request's place, and at most half of the bytes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.live = self.background = self.bytes = 0
        self._background_sequences = 0
        self._sharers: Counter[int] = Counter()  # by the `id` of their prompt
        self._replies: dict[object, int] = {}

    @contextlib.contextmanager
    def hold(self, nbytes: int, background: bool, waiting: int) -> Iterator[None]:
        """A place for one request. `waiting` is how many sequences the engine cannot seat."""
        limit = self._settings.max_queued_requests
        if not background and (
            self.live >= self._settings.max_num_seqs + limit
            or waiting - self._background_sequences >= max(limit, 1)
        ):
            raise queue_full(f"{limit} requests (--max-queued-requests)")
        self._check_bytes(nbytes, background, others=self.live + self.background)
        self._count(1, nbytes, background)
        try:
            yield
        finally:
            self._count(-1, -nbytes, background)

    @contextlib.contextmanager
    def hold_more(self, nbytes: int, background: bool) -> Iterator[None]:
        """Further bytes, of a request that holds a place."""
        self._check_bytes(nbytes, background, others=self.live + self.background - 1)
        self.bytes += nbytes
        try:
            yield
        finally:
            self.bytes -= nbytes

    def take(self, prompt: Prompt, background: bool) -> None:
        """Count a sequence of a request that holds a place. Its choices share their prompt."""
        if id(prompt) not in self._sharers:
            self._check_bytes(prompt.nbytes, background, others=self.live + self.background - 1)
            self.bytes += prompt.nbytes
        self._sharers[id(prompt)] += 1
        self._background_sequences += background

    def release(self, prompt: Prompt, background: bool) -> None:
        self._background_sequences -= background
        self._sharers[id(prompt)] -= 1
        if self._sharers[id(prompt)] == 0:
            del self._sharers[id(prompt)]
            self.bytes -= prompt.nbytes

    def hold_reply(self, reply: object, nbytes: int) -> None:
        """Count a whole reply as it grows, and with no bytes when it has been sent."""
        counted = nbytes - nbytes % REPLY_STEP
        grown = counted - self._replies.get(reply, 0)
        if not grown:
            return
        self.bytes += grown
        self._replies[reply] = counted
        if not counted:
            del self._replies[reply]
        limit = self._settings.max_queued_bytes
        if counted > limit:
            message = f"The reply is over {limit} bytes (--max-queued-bytes). Stream it."
            raise invalid(message, "stream", "reply_too_large")
        if grown > 0 and sum(self._replies.values()) > limit:
            raise queue_full(f"{limit} bytes (--max-queued-bytes)")

    def _check_bytes(self, nbytes: int, background: bool, others: int) -> None:
        """A request that has the server to itself always fits."""
        limit = self._settings.max_queued_bytes
        if others > 0 and self.bytes + nbytes > (limit // 2 if background else limit):
            raise queue_full(f"{limit} bytes (--max-queued-bytes)")

    def _count(self, requests: int, nbytes: int, background: bool) -> None:
        self.bytes += nbytes
        if background:
            self.background += requests
        else:
            self.live += requests
