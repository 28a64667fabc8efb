"""The engine's end of `mask_worker` and of its forks. A lost process raises `ConnectionError`."""

import contextlib
import itertools
import select
import socket
import subprocess
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import psutil
from msgspec import Struct

from vlserve.channel import Channel
from vlserve.children import start_child
from vlserve.config import GIB
from vlserve.engine.sequence import SequenceState
from vlserve.spec import Checkpoint

T = TypeVar("T")

MEMORY = GIB  # for all grammars together
LOOK_MILLISECONDS = 200  # between looks at a process that is slow to answer
WEIGH_SECONDS = 0.02  # of CPU time, in which a process cannot grow by much

# A sequence, the index of the output token to be drawn, and a draft of the tokens from there on.
Position = tuple[SequenceState, int, Sequence[int]]


class Fork(Struct, tag=True):
    """The new process's socket follows."""


class Reap(Struct, tag=True):
    pid: int


class Done(Struct):
    value: int = 0  # a new process's id, or an exit code


class Ask(Struct, array_like=True):
    matcher: int  # one that is not known begins at the grammar's start
    tokens: list[int]  # to consume first
    draft: Sequence[int]


class Order(Struct, array_like=True):
    source: str | None  # of the grammar, in a process's first order
    seconds: float  # of CPU time, after which the process ends
    asks: list[Ask]
    kept: set[int]  # the matchers that are still in use


class Answer(Struct, array_like=True):
    bits: bytes = b""
    forced: list[int] = []
    error: str = ""


class Reply(Struct, array_like=True):
    answers: list[Answer]
    seconds: float


class MaskWorker:
    """It ends, with its forks, when nothing refers to it."""

    def __init__(self, checkpoint: Checkpoint, tick: Callable[[], None]) -> None:
        self._tick = tick
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = start_child(f"{__package__}.mask_worker", [theirs.fileno()])
        weakref.finalize(self, _end, self._process, ours)
        self._channel = Channel[Done](ours, Done)
        self._channel.send(checkpoint)
        self._done()  # so a worker that cannot start is no grammar's fault
        self.memory = _memory(self._process.pid)

    def fork(self) -> "GrammarProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel.send(Fork())
            socket.send_fds(self._channel.socket, [b"s"], [theirs.fileno()])
        return GrammarProcess(self, self._done(), ours)

    def reap(self, pid: int) -> int:
        self._channel.send(Reap(pid))
        return self._done()

    def receive(self, channel: Channel[T], pid: int) -> T:
        """Its CPU time is bounded, so a process that uses some is progress, however slow."""
        readable, used = select.poll(), None
        readable.register(channel.socket, select.POLLIN)
        while not readable.poll(LOOK_MILLISECONDS):
            with contextlib.suppress(psutil.Error):
                before, used = used, psutil.Process(pid).cpu_times()
                if used != before:
                    self._tick()
        return channel.receive()

    def _done(self) -> int:
        return self.receive(self._channel, self._process.pid).value


@dataclass
class _Cursor:
    matcher: int
    consumed: int = 0


class GrammarProcess:
    """The fork that follows one grammar, and how much of each sequence it has seen."""

    def __init__(self, worker: MaskWorker, pid: int, sock: socket.socket) -> None:
        self.memory = 0  # beyond the worker's, when it was last weighed
        self._worker = worker
        self._pid = pid
        self._channel = Channel[Reply](sock, Reply)
        weakref.finalize(self, sock.close)
        self._cursors = weakref.WeakKeyDictionary[SequenceState, _Cursor]()
        self._ids = itertools.count()
        self._compiled = False
        self._unweighed = 0.0

    @property
    def idle(self) -> bool:
        return not self._cursors

    def catch_up(self, positions: Sequence[Position]) -> list[Ask]:
        """Each matcher is given the output that it has not seen, which also covers resuming."""
        asks = []
        for state, index, draft in positions:
            cursor = self._cursors.get(state)
            if cursor is None or cursor.consumed > index:
                cursor = self._cursors[state] = _Cursor(next(self._ids))
            asks.append(Ask(cursor.matcher, state.output(index, cursor.consumed), draft))
            cursor.consumed = index
        return asks

    def ask(self, asks: list[Ask], seconds: float) -> Reply:
        source = None if self._compiled else next(iter(self._cursors)).params.grammar
        kept = {cursor.matcher for cursor in self._cursors.values()}
        self._channel.send(Order(source, seconds, asks, kept))
        reply = self._worker.receive(self._channel, self._pid)
        self._compiled = True
        self._unweighed += reply.seconds
        return reply

    def weigh(self) -> bool:
        """Brings `memory` up to date, unless it can hardly have changed."""
        if due := self._unweighed > WEIGH_SECONDS:
            self.memory, self._unweighed = max(0, _memory(self._pid) - self._worker.memory), 0.0
        return due

    def end(self) -> int | None:
        """Its exit code, or None if the worker is gone."""
        with contextlib.suppress(ConnectionError):
            return self._worker.reap(self._pid)
        return None


def _memory(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().vms)
    return 0


def _end(process: "subprocess.Popen[bytes]", sock: socket.socket) -> None:
    process.kill()
    process.wait()
    sock.close()
