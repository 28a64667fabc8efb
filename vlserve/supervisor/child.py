"""Engine processes, from their start to their post-mortem. `engine.process` is the other side."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Iterator

import psutil

from vlserve import stack_dump
from vlserve.channel import CallbackChannel
from vlserve.children import describe_exit, has_exited, is_frozen, start_child
from vlserve.messages import FromEngine

EXIT_WAIT = 10.0
POLL = 0.01
RESERVED_DESCRIPTORS = 12


class _Reserve:
    """Descriptors held back, so that an engine can be replaced when all others are in use."""

    def __init__(self) -> None:
        self._held: list[int] = []

    @contextlib.contextmanager
    def spent(self) -> Iterator[None]:
        """For work that does not await, so that no connection is accepted meanwhile."""
        self.release()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                while len(self._held) < RESERVED_DESCRIPTORS:
                    self._held.append(os.open(os.devnull, os.O_RDONLY))

    def release(self) -> None:
        while self._held:
            os.close(self._held.pop())


class _Zygote:
    """Our own child. It forks each engine or, where the model cannot be forked, becomes one."""

    def __init__(self) -> None:
        self.forks = False  # known from its first engine on
        self.control, theirs = socket.socketpair()
        self.control.setblocking(False)
        self.stacks = stack_dump.new_file()
        fds = (theirs.fileno(), self.stacks.fileno())
        with theirs:
            self.process = start_child("vlserve.engine.process", fds)

    @property
    def exited(self) -> bool:
        return self.process.poll() is not None

    async def kill(self) -> None:
        self.process.kill()
        self.control.close()
        self.stacks.close()
        await _until(lambda: self.exited, EXIT_WAIT)


class Launcher:
    """Keeps what the next engine need not do again: on a CPU its load, elsewhere its imports."""

    def __init__(self) -> None:
        self._reserve = _Reserve()
        self._next: _Zygote | None = None

    def warm(self) -> None:
        """Begin the next engine's imports. If that cannot be done now, `launch` tries again."""
        with contextlib.suppress(OSError), self._reserve.spent():
            self._next = self._next or _Zygote()

    async def launch(self, receive: Callable[[FromEngine], None]) -> "EngineProcess":
        """Raises `OSError` when the machine has no room for a process.

        A fork may speak at once, so nothing is received until the caller calls `connect`.
        """
        if self._next is not None and self._next.exited:
            await self.discard()
        with self._reserve.spent():
            self._next = self._next or _Zygote()
            return EngineProcess(self._next, self._reserve, receive)

    def started(self, engine: "EngineProcess", pid: int) -> None:
        """An engine has said which process it is."""
        assert self._next is not None
        engine.pid = pid
        with contextlib.suppress(psutil.Error), self._reserve.spent():
            engine.ranks = psutil.Process(pid).children()
        self._next.forks = pid != self._next.process.pid
        if not self._next.forks:
            self._next = None
            self.warm()

    async def discard(self) -> None:
        """The next engine starts from nothing."""
        if (zygote := self._next) is not None:
            self._next = None
            await zygote.kill()

    async def close(self) -> None:
        await self.discard()
        self._reserve.release()


class EngineProcess:
    def __init__(
        self, zygote: _Zygote, reserve: _Reserve, receive: Callable[[FromEngine], None]
    ) -> None:
        self.channel = CallbackChannel(FromEngine, receive)
        self.loads = not zygote.forks
        # Until a fork has said its own, a signal can only go to the zygote.
        self.pid = zygote.process.pid
        self.ranks: list[psutil.Process] = []  # the other ones, which end with it
        self._zygote = zygote
        self._reserve = reserve
        self._code: int | None = None
        stack_dump.take(zygote.stacks.fileno())  # whatever the last engine left
        self._socket, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):  # It shows as the engine's death.
            socket.send_fds(zygote.control, [b"e"], [theirs.fileno()])

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self.channel, sock=self._socket)

    @property
    def exited(self) -> bool:
        """A fork ends with its zygote."""
        if self._code is None:
            try:
                self._code = int(self._zygote.control.recv(16))
            except (OSError, ValueError):
                self._code = self._zygote.process.poll()
        return self._code is not None

    @property
    def frozen(self) -> bool:
        with self._reserve.spent():
            return any(map(is_frozen, (self.pid, *(rank.pid for rank in self.ranks))))

    async def cause_of_death(self) -> str:
        await self._exit()
        return "a closed channel" if self._code is None else describe_exit(self._code)

    async def stacks(self) -> str:
        """The main thread's Python stack now, or every thread's as a fatal signal found them."""
        fd = self._zygote.stacks.fileno()
        if not self.exited:
            stack_dump.request(self.pid)
            await _until(lambda: stack_dump.is_whole(fd) or self.exited, stack_dump.WAIT_SECONDS)
        return stack_dump.take(fd)

    async def kill(self) -> None:
        """Waits for the exit, since the next engine needs this one's memory."""
        self.channel.close()
        if not self.exited:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        await self._exit()
        if self._code is None or self.pid == self._zygote.process.pid:
            await self._zygote.kill()
        await _until(self._ranks_exited, EXIT_WAIT)

    def _ranks_exited(self) -> bool:
        with self._reserve.spent():
            return all(map(has_exited, self.ranks))

    async def _exit(self) -> None:
        self._zygote.process.send_signal(signal.SIGCONT)  # a stopped one would report nothing
        await _until(lambda: self.exited, EXIT_WAIT)


async def _until(done: Callable[[], bool], seconds: float) -> None:
    for _ in range(round(seconds / POLL)):
        if done():
            return
        await asyncio.sleep(POLL)
