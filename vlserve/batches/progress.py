"""How far a command has got: a bar or, with no terminal, a line in the log now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress as columns
from rich.console import Console

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0


@contextmanager
def progress(
    unit: str, total: int, done: int, failed: int = 0
) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how many more have ended, and how many of those failed."""
    bar = columns.Progress(
        columns.BarColumn(),
        columns.MofNCompleteColumn(),
        columns.TextColumn(unit + ", {task.fields[failed]} failed"),
        columns.TimeElapsedColumn(),
        columns.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("", total=total, completed=done, failed=failed)
    next_log = time.monotonic()

    def advance(ended: int, of_them_failed: int) -> None:
        nonlocal done, failed, next_log
        done, failed = done + ended, failed + of_them_failed
        bar.update(task, completed=done, failed=failed)
        if bar.disable and time.monotonic() >= next_log:
            next_log = time.monotonic() + LOG_SECONDS
            log.info("%d/%d %s done, %d failed.", done, total, unit, failed)

    with nullcontext() if bar.disable else bar:
        yield advance
