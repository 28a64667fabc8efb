"""The geometry of the page's plots. Every x is a share of the width, from 0 to 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.report import clock
from replay.report.cards import Card
from replay.traffic import Source
from vlserve.journal.bundle import Step

MIN_BAR = 0.004
MAX_MARKS = 200
CURVE_POINTS = 200

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Bar:
    """A request: it arrives, gets its first token, and ends."""

    card: Card
    number: int  # the card's place on the page
    lane: int
    start: float
    first_token: float
    end: float


@dataclass(frozen=True)
class Column:
    """A step. Its heights are on a logarithmic scale, or decoding would not show."""

    step: Step
    start: float
    end: float
    height: float
    kind: str


@dataclass(frozen=True)
class Mark:
    """A moment: a fault of the engine, or the start of a server."""

    at: float
    kind: str
    title: str


@dataclass(frozen=True)
class Timeline:
    name: str
    start: float  # this and the next: since the Unix epoch
    end: float
    bars: list[Bar]
    lanes: int
    columns: list[Column]
    marks: list[Mark]
    ticks: Ticks


@dataclass(frozen=True)
class Plot:
    title: str
    curves: list[tuple[int, str, list[tuple[float, float]]]]  # which run, its name, its points
    ticks: Ticks


def timeline(source: Source, index: int, cards: list[Card]) -> Timeline | None:
    """Of the cards that are in this source, which is the page's `index`th."""
    spans = []
    for number, card in enumerate(cards):
        request = source.requests[card.keys[index]] if index in card.keys else None
        if request is not None and request.time is not None:
            outcome = source.outcomes.get(request.key)
            first, whole = (outcome.first_token, outcome.duration) if outcome else (None, None)
            spans.append((request.time, number, first, whole))
    if not spans:
        return None
    times = [t for at, _, first, whole in spans for t in (at, at + (whole or first or 0))]
    times += [t for step in source.steps for t in (step.time, step.time + (step.duration or 0))]
    times += [incident.time for incident in source.incidents if incident.time is not None]
    origin, latest = min(times), max(times)
    width = 1.02 * max(latest - origin, 0.002)

    bars: list[Bar] = []
    lanes: list[float] = []  # where each is free from
    for arrival, number, first, whole in sorted(spans):
        # In a bundle, a request with no end was still running when the engine failed.
        finish = arrival + whole if whole is not None else latest if source.steps else arrival
        start, end = (arrival - origin) / width, (finish - origin) / width
        middle = end if first is None else min(end, start + first / width)
        end = max(end, middle + MIN_BAR)
        lane = next((lane for lane, free in enumerate(lanes) if free <= start), len(lanes))
        lanes[lane : lane + 1] = [end + MIN_BAR / 2]
        bars.append(Bar(cards[number], number, lane, start, middle, end))
    columns, marks = _columns(source, origin, width), _marks(source, origin, width)
    ticks = clock.ticks(origin, width)
    return Timeline(source.name, origin, latest, bars, len(lanes), columns, marks, ticks)


def _marks(source: Source, origin: float, width: float) -> list[Mark]:
    moments = [(i.time, "fault", f"{i.kind}: {i.detail[:200]}") for i in source.incidents]
    # A server describes its engine once that is ready, and repeats the line in later segments.
    ready = {m.created for m in source.manifests if m.source == "serve" and m.engine}
    if not source.fault:
        moments += [(time, "start", "a server became ready") for time in sorted(ready)]
    return [
        Mark((time - origin) / width, kind, f"{clock.date(time)}, {title}")
        for time, kind, title in moments
        if time is not None and origin <= time <= origin + width
    ][:MAX_MARKS]


def _columns(source: Source, origin: float, width: float) -> list[Column]:
    sizes = [sum(c.count for c in step.chunks) + len(step.encodes) for step in source.steps]
    scale = math.log2(2 + max(sizes, default=0))
    columns = []
    for step, size in zip(source.steps, sizes, strict=True):
        kind = "prefill" if size > len(step.chunks) else "decode"
        if step.non_finite or (source.fault and step.index in source.fault.steps):
            kind = "failing"
        start = (step.time - origin) / width
        end = start + (step.duration or 0) / width
        height = 1.0 if kind == "failing" else math.log2(1 + size) / scale
        columns.append(Column(step, start, end, height, kind))
    return columns


def distribution(title: str, runs: Sequence[tuple[str, list[float]]]) -> Plot | None:
    """The share of requests that took at most each time."""
    longest = max((max(values) for _, values in runs if values), default=0.0)
    if not longest:
        return None
    width = 1.05 * longest
    curves = []
    for index, (name, values) in enumerate(runs):
        if count := min(len(values), CURVE_POINTS):
            times = np.quantile(values, np.linspace(0, 1, count)) / width
            points = [(float(x), (i + up) / count) for i, x in enumerate(times) for up in (0, 1)]
            curves.append((index, name, points))
    return Plot(title, curves, _ticks(width))


def _ticks(width: float) -> Ticks:
    unit = 10.0 ** math.floor(math.log10(width / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if width / (unit * factor) <= 6)
    return [(i * step / width, f"{i * step:g} s") for i in range(int(width / step) + 1)]
