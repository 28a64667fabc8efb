"""When a line was written, from its prefix or from a field of its JSON."""

import contextlib
import re
from datetime import datetime

FORMS = "ISO dates (2026-03-01 10:00:00), vLLM's (03-01 10:00:00) and times since the Unix epoch"

_ISO = re.compile(
    r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?)"
)
_YEARLESS = re.compile(r"(?<![\d-])\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?")
# From 2001 to 2096, in seconds or in thousandths, millionths or billionths of one.
_EPOCH = re.compile(r"[\s\[]*([1-3]\d{9})((?:\d{3}){0,3})(?:\.(\d+))?(?![\w.-])")
_CLOCK = re.compile(r"[^\[\]()|]{0,20}\d:\d\d:\d\d[^\[\]()|]{0,6}")


def parse_time(text: str, modified: float) -> float | None:
    """`modified` gives a year to a date that lacks one. No zone means the local one."""
    if match := _ISO.search(text):
        candidates, latest = ["{}-{}-{}T{}".format(*match.groups())], 1e11
    elif match := _YEARLESS.search(text):
        year = datetime.fromtimestamp(modified).year
        candidates, latest = [f"{year - back}-{match[0]}" for back in range(5)], modified + 86400
    else:
        match = _EPOCH.match(text)
        return float("{}.{}{}".format(*match.groups(""))) if match else None
    for candidate in candidates:
        with contextlib.suppress(ValueError, OverflowError, OSError):
            if 0 < (time := datetime.fromisoformat(candidate).timestamp()) <= latest:
                return time
    return None


def find_clock(prefix: str) -> str:
    """The part of a prefix that looks like a time in any form, or nothing."""
    match = _CLOCK.search(prefix[:200])
    return match[0].strip() if match else ""
