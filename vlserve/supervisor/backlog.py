"""The bound on tokens that are drawn and not yet read. The engine waits for no reader."""

from collections import Counter
from weakref import WeakSet

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.supervisor.generation import Generation

SHARE = 4  # unread tokens may take this part of --max-queued-bytes, beside it
CHECK_STEPS = 16


class Backlog:
    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_queued_bytes // SHARE
        self._generations: WeakSet[Generation] = WeakSet()  # one that has ended may still be unread

    def watch(self, generation: Generation) -> None:
        self._generations.add(generation)

    def stepped(self, index: int) -> None:
        """Past the bound, the requests that are furthest behind fail."""
        if index % CHECK_STEPS:
            return
        behind = [generation for generation in self._generations if generation.unread_bytes]
        requests: Counter[int] = Counter()
        for generation in behind:
            requests[id(generation.origin)] += generation.unread_bytes
        excess = requests.total() - self._limit
        for request, size in requests.most_common():
            if excess <= 0:
                return
            excess -= size
            message = (
                f"The answer was read too slowly: unread answers hold over {self._limit} bytes, "
                "the limit. Read it faster, or ask for fewer choices or log-probabilities."
            )
            for generation in behind:
                if id(generation.origin) == request:
                    generation.abandon(ApiError(408, "request_stalled", message))
