"""An engine that we launched: its whole tree of processes, and the last of its output."""

import asyncio
import contextlib
import logging
import os
import shlex
import signal
import sys
from asyncio.subprocess import PIPE

import psutil

from vlserve.children import describe_exit, import_path, is_frozen
from vlserve.errors import UsageError

log = logging.getLogger(__name__)

OUTPUT_BYTES = 1 << 18
# A process that is stuck in a driver outlives SIGKILL.
EXIT_SECONDS = 30.0


def split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", ""))
    except ValueError as error:
        raise UsageError(f"--launch cannot be split into words: {error}") from None
    if not words:
        raise UsageError("--launch is empty")
    return words


class ProcessTree:
    """`start` once, and `stop` however that went."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self._keeper: asyncio.subprocess.Process | None = None
        self._output = bytearray()
        self._tasks: list[asyncio.Task[None]] = []
        self._cause = ""
        self._exited = asyncio.Event()

    async def start(self, command: list[str]) -> None:
        # In a session of its own, the keeper outlives a signal to our whole group.
        self._keeper = keeper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _BOOT, import_path(), *command),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,
        )
        assert keeper.stdout and keeper.stderr
        self._tasks.append(asyncio.create_task(self._read_output(keeper.stderr)))
        news = (await keeper.stdout.readline()).decode().strip()
        if not news.isdigit():
            advice = ". It is run with no shell: use env NAME=VALUE" if "=" in command[0] else ""
            raise UsageError(f"--launch cannot run {command[0]}: {news or self.output}{advice}")
        self.pid = int(news)
        self._tasks.append(asyncio.create_task(self._read_exit(keeper.stdout)))

    @property
    def output(self) -> str:
        return self._output.decode(errors="replace")

    @property
    def frozen(self) -> bool:
        return any(is_frozen(process.pid) for process in self._processes())

    async def exit(self) -> str:
        """Returns when the command has ended, with the name of its signal or its exit status."""
        await self._exited.wait()
        return self._cause

    async def stop(self) -> None:
        """Waits for the last process, since the next engine needs its memory and its port."""
        if (keeper := self._keeper) is None:
            return
        assert keeper.stdin
        keeper.stdin.close()
        await asyncio.wait([asyncio.create_task(keeper.wait()), *self._tasks], timeout=EXIT_SECONDS)
        for task in self._tasks:
            task.cancel()
        self._keeper = self.pid = None

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._keeper is not None:
                return psutil.Process(self._keeper.pid).children(recursive=True)
        return []

    async def _read_exit(self, news: asyncio.StreamReader) -> None:
        assert self._keeper is not None
        status = await news.readline()
        if not status:  # the keeper itself was killed, which leaves its group to us
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
        self._cause = describe_exit(int(status or -signal.SIGKILL))
        self._exited.set()

    async def _read_output(self, output: asyncio.StreamReader) -> None:
        while piece := await output.read(1 << 16):
            self._output += piece
            del self._output[:-OUTPUT_BYTES]
            if log.isEnabledFor(logging.DEBUG):
                log.debug("Engine %s: %s", self.pid, piece.decode(errors="replace").rstrip())


# The path is an argument, as PYTHONPATH would reach the engine, which may have another Python.
_BOOT = (
    "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); "
    "from vlserve.gateway.keeper import main; main(sys.argv[2:])"
)
