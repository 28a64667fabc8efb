"""One engine process, from its start to its post-mortem."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable

from vlserve.channel import CallbackChannel
from vlserve.children import describe_exit, import_path, is_frozen, shielded
from vlserve.messages import FromEngine

STACK_WAIT = 0.5
EXIT_WAIT = 10.0
POLL = 0.01


class EngineProcess:
    def __init__(self, receive: Callable[[FromEngine], None]) -> None:
        self.channel = CallbackChannel(FromEngine, receive)
        self._socket, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill`)
        fds = (theirs.fileno(), self._stacks.fileno())
        with theirs, shielded():
            # -P: a `vlserve` folder in the working directory must not stand in for this package.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlserve.engine.process", *map(str, fds)],
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": import_path()},
            )
        self.pid = self._process.pid

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self.channel, sock=self._socket)

    @property
    def exited(self) -> bool:
        return self._process.poll() is not None

    @property
    def frozen(self) -> bool:
        return is_frozen(self.pid)

    async def cause_of_death(self) -> str:
        await self._until(lambda: self.exited, EXIT_WAIT)
        code = self._process.returncode
        return "a closed channel" if code is None else describe_exit(code)

    async def stacks(self) -> str:
        """Every thread's Python stack: now, or as a fatal signal found them."""
        fd = self._stacks.fileno()
        if not self.exited:
            self._process.send_signal(signal.SIGUSR1)
            self._process.send_signal(signal.SIGCONT)
            await self._until(lambda: os.fstat(fd).st_size > 0, STACK_WAIT)
            await asyncio.sleep(5 * POLL)  # the dump takes many writes
        return os.pread(fd, 1 << 20, 0).decode(errors="replace")

    async def kill(self) -> None:
        """Waits for the exit, since the next engine needs this one's memory."""
        self._process.kill()
        self.channel.close()
        self._stacks.close()
        await self._until(lambda: self.exited, EXIT_WAIT)

    @staticmethod
    async def _until(done: Callable[[], bool], seconds: float) -> None:
        for _ in range(round(seconds / POLL)):
            if done():
                return
            await asyncio.sleep(POLL)
