"""Runs a benchmark's parts, each in a process of its own and for a limited time.

So a part has the whole GPU, and neither a CUDA fault nor a hang spoils another.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vlserve.logs import setup_logging

Row = dict[str, Any]  # a row whose "status" is "fail" fails its part
Part = Callable[..., Iterator[Row]]
LONGEST_SECONDS = 470


class Report:
    """Each row is printed and saved as it comes, so a part that is cut off keeps what it found."""

    def __init__(self, path: Path, seconds: float = LONGEST_SECONDS) -> None:
        self.parts: dict[str, dict[str, Any]] = {}
        self._path, self._seconds = path, seconds

    @property
    def failed(self) -> list[str]:
        return [name for name, part in self.parts.items() if part["status"] != "pass"]

    def run(self, name: str, function: Part, *args: Any) -> list[Row]:
        print(f"\n== {name}", flush=True)
        rows: list[Row] = []
        self.parts[name] = {"status": "running", "rows": rows}
        context, began = multiprocessing.get_context("spawn"), time.monotonic()
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(theirs, function, args))
        with theirs:
            process.start()
        try:
            status = self._follow(ours, rows, began + self._seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any server that it started
            process.kill()
            process.join()
        self.parts[name] |= {"status": status, "seconds": round(time.monotonic() - began, 1)}
        print(f"-- {status}, in {self.parts[name]['seconds']} s", flush=True)
        self._save()
        return rows

    def _follow(self, connection: Connection, rows: list[Row], deadline: float) -> str:
        with contextlib.suppress(EOFError):
            while (left := deadline - time.monotonic()) > 0 and connection.poll(left):
                if (row := connection.recv()) is None:
                    return "fail" if any(row.get("status") == "fail" for row in rows) else "pass"
                rows.append(row)
                print("  ".join(f"{key}={_short(value)}" for key, value in row.items()), flush=True)
                self._save()
            return "timeout"
        return "fail"

    def _save(self) -> None:
        self._path.write_text(json.dumps(self.parts, indent=2) + "\n")


def _work(connection: Connection, function: Part, args: tuple[Any, ...]) -> None:
    os.setsid()
    setup_logging()
    for row in function(*args):
        connection.send(row)
    connection.send(None)


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) and value < 1e4 else str(value)
