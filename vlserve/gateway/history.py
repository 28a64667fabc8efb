"""What an engine was sent lately, kept for the day that it fails."""

import time
from collections import deque
from dataclasses import dataclass, field, replace

from msgspec import structs

from vlserve.config import MIB
from vlserve.journal import bodies
from vlserve.journal.bundle import Failure, Traffic, TrafficManifest
from vlserve.journal.records import End, Manifest, Outcome, Request

# For requests that have ended. The open ones are held anyway.
MAX_REQUESTS = 1024
MAX_BYTES = 32 * MIB


@dataclass(eq=False, slots=True)
class Sent:
    """One attempt, as the engine got it."""

    id: str
    endpoint: str | None  # None if a replay could not send it
    body: bytes
    time: float = field(default_factory=time.time)
    first_token: float | None = None
    duration: float | None = None
    end: End = "cut"
    status: int | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    @property
    def age(self) -> float:
        return round(max(0.0, time.time() - self.time), 6)


class History:
    def __init__(self) -> None:
        self._open: set[Sent] = set()
        self._ended: deque[Sent] = deque()
        self._bytes = 0

    def begin(self, request_id: str, endpoint: str | None, body: bytes) -> Sent:
        self._open.add(sent := Sent(request_id, endpoint, body))
        return sent

    def discard(self, sent: Sent | None) -> None:
        self._open -= {sent}

    def end(self, sent: Sent, end: End, status: int | None = None) -> None:
        self._open.remove(sent)
        sent.end, sent.status, sent.duration = end, status, sent.age
        self._ended.append(sent)
        self._bytes += len(sent.body)
        while len(self._ended) > MAX_REQUESTS or self._bytes > MAX_BYTES:
            self._bytes -= len(self._ended.popleft().body)

    def snapshot(self, suspects: set[Sent]) -> list[tuple[Sent, bool]]:
        """Copies in order of sending, each with whether it is a suspect."""
        every = sorted({*self._ended, *self._open, *suspects}, key=lambda sent: sent.time)
        return [(replace(sent), sent in suspects) for sent in every if sent.endpoint]


def as_traffic(
    snapshot: list[tuple[Sent, bool]], manifest: Manifest, fault: Failure, output: str
) -> Traffic:
    """Takes a while for large bodies."""
    keys = [f"bundle-{number}" for number in range(1, len(snapshot) + 1)]
    suspects = tuple(key for key, (_, suspect) in zip(keys, snapshot, strict=True) if suspect)
    described = TrafficManifest(**structs.asdict(manifest), fault=fault, suspects=suspects)
    traffic = Traffic(described, output, {}, {}, {})
    for key, (sent, _) in zip(keys, snapshot, strict=True):
        assert sent.endpoint is not None
        request = Request(key=key, id=sent.id, endpoint=sent.endpoint, time=round(sent.time, 6))
        traffic.requests[key], media = bodies.split(request, sent.body, {})
        traffic.media.update(media)
        traffic.outcomes[key] = Outcome(
            key=key,
            end=sent.end,
            status=sent.status,
            prompt_tokens=sent.prompt_tokens,
            completion_tokens=sent.completion_tokens,
            first_token=sent.first_token,
            duration=sent.duration,
        )
    return traffic
