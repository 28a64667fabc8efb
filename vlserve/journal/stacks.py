"""Where a fault struck, read from its stack."""

import re
from pathlib import PurePath
from typing import NamedTuple

from vlserve.messages import Fault

_FRAME = re.compile(r'^ +File "(.*)", line (\d+|\?\?\?),? in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?:Current thread 0x|Thread 0x|Stack \().*$", re.MULTILINE)


class Frame(NamedTuple):
    file: str
    line: str
    function: str


def innermost(stack: str) -> Frame | None:
    """Of a traceback, or of the main thread in a dump."""
    threads = _THREAD.split(stack)
    frames = _FRAME.findall(threads[-1])
    if not frames:
        return None
    # A dump lists the main thread last, and each thread's latest call first.
    file, line, function = frames[0] if len(threads) > 1 else frames[-1]
    return Frame(PurePath(file).name, line, function)


def signature(fault: Fault) -> str:
    """Equal for faults of one kind that are alike. It holds nothing that a client can choose."""
    if fault.kind in ("stall", "starvation"):
        return ""  # The stack shows a loop at any point.
    cause = "" if fault.kind == "hang" else fault.detail.partition(":")[0]
    return f"{cause} {innermost(fault.stack)}"
