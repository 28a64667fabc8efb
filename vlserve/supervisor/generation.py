"""One sequence as the front end holds it: all that is needed to resume it, and its stream."""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec import msgpack, structs

from vlserve.errors import ApiError
from vlserve.messages import FinishReason, Sample
from vlserve.types import Prompt, SamplingParams

# As Python objects: a sample, and each of its alternatives.
SAMPLE_BYTES, ALTERNATIVE_BYTES = 200, 120


@dataclass(frozen=True)
class Origin:
    """The request that a sequence serves."""

    request_id: str
    endpoint: str
    body: dict[str, Any] = field(default_factory=dict)
    media: dict[str, bytes] = field(default_factory=dict)  # each file's bytes, by its URL as sent
    arrival: float = field(default_factory=time.monotonic)


class Generation:
    """An async iterator of samples. It ends with `finish_reason` set, or raises `ApiError`.

    Unread samples wait here, so a slow reader holds up no one. `Backlog` bounds them.
    """

    def __init__(
        self,
        seq: int,
        origin: Origin,
        prompt: Prompt,
        params: SamplingParams,
        background: bool,
        on_cancel: Callable[["Generation"], None],
    ) -> None:
        self.seq = seq
        self.origin = origin
        self.prompt = prompt
        self.params = params
        self.background = background
        self.output: list[int] = []
        self.cached_tokens = 0
        self.ended = False
        self.outcome: FinishReason | ApiError | None = None  # None once ended: it was cancelled
        self.scheduled_at: float | None = None  # its first step, on the monotonic clock
        self._on_cancel = on_cancel
        self._unread: deque[Sample] = deque()
        self._changed = asyncio.Event()

    @property
    def finish_reason(self) -> FinishReason | None:
        """Set once the last sample has been read."""
        return self.outcome if isinstance(self.outcome, str) and not self._unread else None

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + len(self.output)

    @property
    def unread_bytes(self) -> int:
        return len(self._unread) * (SAMPLE_BYTES + ALTERNATIVE_BYTES * (self.params.logprobs or 0))

    def fingerprint(self) -> bytes:
        """Equal for a request that is sent again, whatever seed it is given."""
        work = (self.prompt.token_ids, self.prompt.spans, structs.replace(self.params, seed=0))
        return hashlib.sha256(msgpack.encode(work)).digest()

    def cancel(self, reason: FinishReason | None = None) -> None:
        """Stop the work and free its memory. With a reason, it counts as a success."""
        self._unread.clear()
        if not self.ended:
            self.outcome = reason
            self._on_cancel(self)

    def abandon(self, error: ApiError) -> None:
        """Its reader gets this error in place of the unread samples, even if it has finished."""
        self._unread.clear()
        self.outcome = error
        if not self.ended:
            self._on_cancel(self)

    def deliver(self, sample: Sample) -> None:
        self.output.append(sample.token)
        self._unread.append(sample)
        self._changed.set()

    def end(self, outcome: FinishReason | ApiError | None) -> None:
        assert not self.ended, "a request ends exactly once"
        self.ended, self.outcome = True, outcome
        self._changed.set()

    async def peek(self) -> Sample:
        """The next sample, which stays unread."""
        self._unread.appendleft(await anext(self))
        return self._unread[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sample:
        while not self._unread:
            if isinstance(self.outcome, ApiError):
                raise self.outcome
            if self.ended:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._unread.popleft()
