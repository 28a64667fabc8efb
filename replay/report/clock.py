"""Times as a clock shows them, in UTC."""

import math
from datetime import UTC, datetime

MAX_TICKS = 6
_HOUR, _DAY = 3600, 86400
_STEPS = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60, 120, 300, 600, 900, 1800, _HOUR, 2 * _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR),
)


def date(when: float) -> str:
    return _written(when, "%Y-%m-%d %H:%M:%S.%f") + " UTC"


def ticks(start: float, width: float) -> list[tuple[float, str]]:
    """Round times, each with its share of the width."""
    least = width / MAX_TICKS
    step = next((step for step in _STEPS if step >= least), _DAY * math.ceil(least / _DAY))
    if step >= _DAY:
        form = "%Y-%m-%d"
    elif width >= _DAY:
        form = "%b %d %H:%M"
    else:
        form = "%H:%M" if step >= 60 else "%H:%M:%S" if step >= 1 else "%H:%M:%S.%f"
    numbers = range(math.ceil(start / step), math.floor((start + width) / step) + 1)
    return [((n * step - start) / width, _written(n * step, form)) for n in numbers]


def _written(when: float, form: str) -> str:
    text = datetime.fromtimestamp(round(when, 3), UTC).strftime(form)
    return text[:-3] if form.endswith("%f") else text
