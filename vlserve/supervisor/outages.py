"""The features that are refused because they break the engine. Time is passed in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vlserve.supervisor.errors import FeatureRefused
from vlserve.supervisor.features import Features, features_of, name
from vlserve.types import Prompt, SamplingParams

FIRST_PAUSE = 10.0
LONGEST_PAUSE = 600.0
# A test that fails holds up everyone, so a pause is at least this many times as long.
PAUSE_PER_DOWNTIME = 20


@dataclass
class Outage:
    features: Features
    kind: str  # of the fault
    bundle: Path | None
    pause: float = FIRST_PAUSE / 2
    next_test: float = math.inf

    def back_off(self, now: float, downtime: float) -> None:
        self.pause = max(min(2 * self.pause, LONGEST_PAUSE), PAUSE_PER_DOWNTIME * downtime)
        self.next_test = now + self.pause

    def refusal(self, now: float) -> FeatureRefused:
        seconds = math.ceil(max(0, self.next_test - now)) + 1
        message = (
            f"Requests with {name(self.features)} are refused for now, because that breaks the "
            f"engine ({self.kind}). Others are served. It is tested again within {seconds} s."
        )
        if self.bundle is not None:
            message += f" The crash bundle is {self.bundle.name}."
        return FeatureRefused(message, name(self.features), seconds)


class Outages:
    def __init__(self) -> None:
        self._outages: dict[Features, Outage] = {}

    def __iter__(self) -> Iterator[Outage]:
        return iter(self._outages.values())

    def begin(self, outage: Outage) -> None:
        self._outages[outage.features] = outage

    def end(self, outage: Outage) -> None:
        del self._outages[outage.features]

    def due(self, now: float) -> Outage | None:
        return next((outage for outage in self if outage.next_test <= now), None)

    def refusal(self, prompt: Prompt, params: SamplingParams, now: float) -> FeatureRefused | None:
        if not self._outages:
            return None
        used = features_of(prompt, params)
        return next((outage.refusal(now) for outage in self if outage.features <= used), None)
