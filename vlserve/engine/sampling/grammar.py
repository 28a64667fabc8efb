"""Which tokens a grammar allows next.

A client chooses how much time and memory one mask takes, and nothing can interrupt llguidance. So
masks are made in a worker process, which ends when a grammar overdraws its budget.
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import psutil
from cachetools import TTLCache
from msgspec import Struct, msgpack
from numpy.typing import NDArray

from vlserve.children import import_path, shielded
from vlserve.engine.sequence import SequenceState
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)

# A grammar that overdrew is refused for this long, so that its other choices cost nothing.
REFUSED_SECONDS = 60.0
LOOK_SECONDS = 0.2  # between looks at a worker that is slow to answer

# A sequence, the index of the output token to be drawn, and a draft of the tokens from there on.
Position = tuple[SequenceState, int, Sequence[int]]


class Masks(NamedTuple):
    """A row for the position, and one after each draft token that the grammar allows."""

    bits: NDArray[np.uint8]  # [rows, vocabulary / 8], the lowest bit first
    forced: list[int]  # what must follow the last row's position


class Ask(Struct, array_like=True):
    matcher: int
    grammar: str | None  # given when the matcher begins again
    tokens: list[int]  # to consume first
    draft: Sequence[int]


class Answer(Struct, array_like=True):
    bits: bytes = b""
    forced: list[int] = []
    error: str = ""
    ended: int = 0  # the exit code of the worker's fork. The next knows no matcher.


class _Overdrawn(Exception):
    """Its argument is `Answer.ended`."""


@dataclass
class _Cursor:
    matcher: int
    consumed: int


class Grammars:
    """A matcher catches up with its sequence's output when asked, which also covers resuming."""

    def __init__(self, checkpoint: Checkpoint, tick: Callable[[], None] = lambda: None) -> None:
        self._checkpoint = checkpoint
        self._tick = tick
        self._worker: _Worker | None = None  # started on first use, to keep it out of restarts
        self._refused: TTLCache[str | None, bool] = TTLCache(32, REFUSED_SECONDS)

    def masks(self, positions: Sequence[Position]) -> list[Masks | None]:
        """None where the grammar cannot go on."""
        masks: list[Masks | None] = [None] * len(positions)
        left = deque(enumerate(positions))
        retried = None
        while left := deque(e for e in left if e[1][0].params.grammar not in self._refused):
            worker = self._worker = self._worker or _Worker(self._checkpoint, self._tick)
            try:
                worker.ask([position for _, position in left])
                while left:
                    masks[left[0][0]] = self._read(worker.answer())
                    left.popleft()
                    self._tick()
            except (_Overdrawn, EOFError, ConnectionError) as error:
                if not isinstance(error, _Overdrawn):
                    self._worker = None
                    worker.end()
                row, (state, _, _) = left[0]
                # Memory is shared, so only a new worker can show whose fault a lack of it is.
                if error.args == (-signal.SIGPROF,) or row == retried:
                    log.warning("A grammar cannot go on: it takes too much time or memory.")
                    self._refused[state.params.grammar] = True
                retried = row
        return masks

    def _read(self, answer: Answer) -> Masks | None:
        if not answer.bits:
            log.warning("A grammar cannot go on: %s", answer.error)
            return None
        width = -(-self._checkpoint.text.vocab_size // 8)
        return Masks(np.frombuffer(answer.bits, np.uint8).reshape(-1, width), answer.forced)


class _Worker:
    """The engine's end of `mask_worker`, and what that process knows of each sequence."""

    def __init__(self, checkpoint: Checkpoint, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._channel, theirs = multiprocessing.Pipe()
        with theirs, shielded():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.mask_worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": import_path()},
            )
        self.end = weakref.finalize(self, _end, self._process)
        self._cursors: weakref.WeakKeyDictionary[SequenceState, _Cursor]
        self._cursors = weakref.WeakKeyDictionary()
        self._ids = itertools.count()
        self._channel.send_bytes(msgpack.encode(checkpoint))
        self._receive()  # so a worker that cannot start is no grammar's fault

    def ask(self, positions: Sequence[Position]) -> None:
        asks = [self._ask(*position) for position in positions]
        kept = [cursor.matcher for cursor in self._cursors.values()]
        self._channel.send_bytes(msgpack.encode((kept, asks)))

    def answer(self) -> Answer:
        answer = msgpack.decode(self._receive(), type=Answer)
        if answer.ended:
            self._cursors.clear()
            raise _Overdrawn(answer.ended)
        return answer

    def _receive(self) -> bytes:
        """Its CPU time is bounded, so a worker that uses some is progress, however slow."""
        used = None
        while not self._channel.poll(LOOK_SECONDS):
            with contextlib.suppress(psutil.Error):
                worker, before = psutil.Process(self._process.pid), used
                used = sum(sum(each.cpu_times()[:2]) for each in (worker, *worker.children()))
                if used != before:
                    self._tick()
        return self._channel.recv_bytes()

    def _ask(self, state: SequenceState, index: int, draft: Sequence[int]) -> Ask:
        cursor, grammar = self._cursors.get(state), None
        if cursor is None or cursor.consumed > index:
            cursor = self._cursors[state] = _Cursor(next(self._ids), 0)
            grammar = state.params.grammar
        tokens, cursor.consumed = state.output(index, cursor.consumed), index
        return Ask(cursor.matcher, grammar, tokens, draft)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
