"""The bound on tokens that are drawn and not yet read. The engine waits for no reader."""

from collections import Counter
from typing import Protocol
from weakref import WeakSet

from vlserve.config import Settings
from vlserve.errors import ApiError

SHARE = 4  # unread tokens may take this part of --max-queued-bytes, beside it
CHECK_STEPS = 16


class Stream(Protocol):
    @property
    def origin(self) -> object:
        """The streams of one request share it."""

    @property
    def unread_bytes(self) -> int: ...

    def abandon(self, error: ApiError) -> None: ...


class Backlog:
    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_queued_bytes // SHARE
        self._streams: WeakSet[Stream] = WeakSet()  # one that has ended may still be unread

    def watch(self, stream: Stream) -> None:
        self._streams.add(stream)

    def stepped(self, index: int) -> None:
        if index % CHECK_STEPS == 0:
            self.trim()

    def trim(self) -> None:
        """Past the bound, the requests that are furthest behind fail."""
        behind = [stream for stream in self._streams if stream.unread_bytes]
        requests: Counter[int] = Counter()
        for stream in behind:
            requests[id(stream.origin)] += stream.unread_bytes
        excess = requests.total() - self._limit
        for request, size in requests.most_common():
            if excess <= 0:
                return
            excess -= size
            message = (
                f"The answer was read too slowly: unread answers hold over {self._limit} bytes, "
                "the limit. Read it faster, or ask for fewer choices or log-probabilities."
            )
            for stream in behind:
                if id(stream.origin) == request:
                    stream.abandon(ApiError(408, "request_stalled", message))
