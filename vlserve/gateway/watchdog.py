"""Tells a slow engine from a stuck one, from the outside. Time is passed in.

Progress is a token, a whole answer, an answered probe, or a rise in the engine's own count of
tokens. A full queue makes progress, on the requests at its head. A long prefill makes none that
shows, so a prompt earns patience by its size.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

# A prompt earns one more timeout for each image, and for this much text, up to a limit.
CHARACTERS_A_TIMEOUT = 32_000
MAX_PATIENCE = 10.0
# Some engine refuses each of these in a stream, or answers it otherwise there.
_WHOLE_ONLY = (
    *("tools", "functions", "logprobs", "prompt_logprobs", "return_token_ids", "echo"),
    *("best_of", "use_beam_search", "return_meta_info", "kv_transfer_params"),
)


@dataclass(eq=False, slots=True)
class Flight:
    """A request that the engine has."""

    owner: Any = None
    patience: float = 1.0  # timeouts that it may take to its first token
    stall_patience: float = 1.0  # timeouts for which it may be passed over, once it has begun
    begun: bool = False
    number: int = field(default_factory=itertools.count(1).__next__)
    sent_at: float = 0.0
    heard_at: float = 0.0
    passed_over: bool = False  # a probe that was sent after its latest token has been answered


class Watchdog:
    """One for each life of an engine."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.now = 0.0
        self.progress_at = 0.0
        self.flights: set[Flight] = set()
        # A client that gives up on a hang must not hide it, nor its request escape suspicion.
        self.abandoned: set[Flight] = set()
        self.doubts = 0  # errors that may mean the engine's end, until it makes progress

    @property
    def silence(self) -> float:
        return self.now - self.progress_at

    @property
    def wants_probe(self) -> bool:
        since = self.now - self.timeout / 2
        return self.progress_at < since or any(
            flight.begun and flight.heard_at < since and not flight.passed_over
            for flight in self.flights
        )

    def watch(self, flight: Flight) -> None:
        flight.sent_at = flight.heard_at = self.now
        self.flights.add(flight)

    def forget(self, flight: Flight, *, abandoned: bool = False) -> None:
        self.flights.discard(flight)
        if abandoned:
            self.abandoned.add(flight)

    def heard(self, flight: Flight) -> None:
        flight.begun, flight.heard_at, flight.passed_over = True, self.now, False
        self.progressed()

    def progressed(self) -> None:
        self.progress_at = self.now
        self.abandoned.clear()

    def probed(self, sent_at: float) -> None:
        self.progressed()
        for flight in self.flights:
            flight.passed_over |= flight.begun and flight.heard_at < sent_at

    def advance(self, seconds: float) -> bool:
        """Let time pass. True if the engine hangs."""
        self.now += seconds
        held = self.flights | self.abandoned
        if not held and not self.doubts:
            self.progress_at = self.now
        patience = max((flight.patience for flight in held if not flight.begun), default=1.0)
        return self.silence > patience * self.timeout

    def stalled(self) -> list[Flight]:
        """Streams that have stopped, in an engine that serves later requests."""
        return [
            flight
            for flight in self.flights
            if flight.passed_over
            and self.now - flight.heard_at > flight.stall_patience * self.timeout
        ]


def streams_alike(body: dict[str, Any]) -> bool:
    """Whether streaming it, so that its progress shows, gives the same answer on any engine."""
    generates = "messages" in body or "prompt" in body
    given = (body.get(name) for name in _WHOLE_ONLY)
    # `logprobs: 0` asks for scores with no alternatives.
    return generates and not any(value or type(value) is int for value in given)


def patience_for(body: dict[str, Any]) -> float:
    """Timeouts that the prompt of this chat or completion may take."""
    earned = 1.0
    pending = [body.get("messages"), body.get("prompt")]
    while pending and earned < MAX_PATIENCE:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, str | int):  # a text, or a token of about four characters
            earned += (len(value) if isinstance(value, str) else 4) / CHARACTERS_A_TIMEOUT
        elif isinstance(value, dict):
            if "role" in value or "text" in value:
                pending.append(value.get("content") or value.get("text"))
            else:
                earned += 1 if "image" in str(value.get("type")) else MAX_PATIENCE
    return min(earned, MAX_PATIENCE)
