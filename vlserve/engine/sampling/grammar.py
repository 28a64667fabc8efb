"""Which tokens a grammar allows next, at a bounded cost to the requests that share its steps.

A client chooses how much time and memory one mask takes, and nothing can interrupt llguidance. So
each grammar has a process of its own, which ends when it overdraws and takes no other with it.
"""

import itertools
import logging
import signal
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cachetools import TTLCache
from numpy.typing import NDArray

from vlserve.engine.sampling.mask_client import MEMORY, Answer, GrammarProcess, MaskWorker, Position
from vlserve.engine.sequence import SequenceState
from vlserve.messages import RowError
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)

# The CPU time that a grammar earns with each token: over twice that of a mask which has to try
# every token of the vocabulary. It starts with full savings, which all its sequences share.
SECONDS_PER_TOKEN, SECONDS_PER_TOKEN_ID = 2e-3, 60e-9
SAVED_SECONDS = 0.1
# A grammar with the engine to itself gets this much more in each step. Only a newcomer would wait.
ALONE_SECONDS = 0.2
# Anything more comes from one pool for all grammars, which earns this share of the time.
POOL_SHARE, POOL_SECONDS = 0.1, 1.0
# A grammar that overdrew is refused for this long, so that asking again costs nothing.
REFUSED_SECONDS, MAX_REFUSED = 60.0, 4096
IDLE_GRAMMARS = 16  # stay compiled for their next request


class Masks(NamedTuple):
    """A row for the position, and one after each draft token that the grammar allows."""

    bits: NDArray[np.uint8]  # [rows, vocabulary / 8], the lowest bit first
    forced: list[int]  # what must follow the last row's position


class _Pool:
    def __init__(self) -> None:
        self._seconds, self._counted_at = POOL_SECONDS, time.monotonic()

    def left(self) -> float:
        now = time.monotonic()
        self._seconds = min(self._seconds + POOL_SHARE * (now - self._counted_at), POOL_SECONDS)
        self._counted_at = now
        return max(0.0, self._seconds)

    @property
    def full(self) -> bool:
        return self.left() == POOL_SECONDS

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds


@dataclass
class _Grammar:
    process: GrammarProcess
    saved: float = SAVED_SECONDS


class Grammars:
    """A grammar is known by the hash of its source, since comparing sources would take long."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tick: Callable[[], None] = lambda: None,
        running: Collection[SequenceState] = (),
    ) -> None:
        """`running` is a live view of all the engine's sequences."""
        self._checkpoint = checkpoint
        self._tick = tick
        self._running = running
        self._width = -(-checkpoint.text.vocab_size // 8)
        self._per_token = SECONDS_PER_TOKEN + SECONDS_PER_TOKEN_ID * checkpoint.text.vocab_size
        self._worker: MaskWorker | None = None  # started on first use, to keep it out of restarts
        self._grammars: dict[int, _Grammar] = {}  # the most recently used comes last
        self._refused: TTLCache[int, bool] = TTLCache(MAX_REFUSED, REFUSED_SECONDS)
        self._deferred: TTLCache[int, bool] = TTLCache(MAX_REFUSED, REFUSED_SECONDS)
        self._pool = _Pool()

    def masks(self, positions: Sequence[Position]) -> list[Masks | RowError]:
        """An error stands where the grammar cannot go on, or cannot begin yet."""
        groups: dict[int, list[int]] = {}
        for row, (state, _, _) in enumerate(positions):
            groups.setdefault(_key(state), []).append(row)
        alone = len(groups) == 1 and all(_key(state) in groups for state in self._running)
        masks: dict[int, Masks | RowError] = {}
        for key, rows in groups.items():
            answers = self._answers(key, [positions[row] for row in rows], alone * ALONE_SECONDS)
            if isinstance(answers, list):
                masks.update(zip(rows, map(self._read, answers), strict=True))
            else:
                masks.update(dict.fromkeys(rows, answers))
            self._tick()
        return [masks[row] for row in range(len(positions))]

    def _answers(self, key: int, positions: list[Position], free: float) -> list[Answer] | RowError:
        if key in self._refused:
            return "grammar"
        # Compiling may take the whole pool. A new grammar that runs out with less is not at fault,
        # and it is not tried again until it can have all of it.
        early = key not in self._grammars and not _resumes(positions) and not self._pool.full
        if early and key in self._deferred:
            return "grammar_busy"
        for _ in range(2):  # A process that is killed from outside is no fault of its grammar.
            worker = self._worker = self._worker or MaskWorker(self._checkpoint, self._tick)
            try:
                return self._ask(worker, key, positions, free)
            except ConnectionError:
                if self._end(key) not in (None, -signal.SIGKILL):
                    break
        if early:
            self._deferred[key] = True
            return "grammar_busy"
        self._refuse(key, "time or memory")
        return "grammar"

    def _ask(
        self, worker: MaskWorker, key: int, positions: list[Position], free: float
    ) -> list[Answer]:
        if key not in self._grammars:
            self._end_idle()
            self._grammars[key] = _Grammar(worker.fork())
            if _resumes(positions):  # It has paid for compiling.
                free += POOL_SECONDS
        grammar = self._grammars[key] = self._grammars.pop(key)
        asks = grammar.process.catch_up(positions)
        tokens = sum(max(1, len(ask.tokens)) + len(ask.draft) for ask in asks)
        own, lent = grammar.saved + tokens * self._per_token, self._pool.left()
        try:
            reply = grammar.process.ask(asks, free + own + lent)
        except ConnectionError:
            self._pool.spend(lent)
            raise
        left = own - max(0.0, reply.seconds - free)
        grammar.saved = min(max(0.0, left), SAVED_SECONDS)
        self._pool.spend(max(0.0, -left))
        if grammar.process.weigh():
            self._bound_memory()
        return reply.answers

    def _bound_memory(self) -> None:
        sizes = {key: grammar.process.memory for key, grammar in self._grammars.items()}
        if sum(sizes.values()) > MEMORY:
            self._end(largest := max(sizes, key=sizes.__getitem__))
            self._refuse(largest, "memory")

    def _end_idle(self) -> None:
        idle = [key for key, grammar in self._grammars.items() if grammar.process.idle]
        for key in itertools.islice(reversed(idle), IDLE_GRAMMARS, None):
            self._end(key)

    def _end(self, key: int) -> int | None:
        """Its process's exit code, or None if the worker itself is gone."""
        grammar = self._grammars.pop(key, None)
        code = grammar.process.end() if grammar else None
        if code is None:
            self._worker = None
            self._grammars.clear()
        return code

    def _refuse(self, key: int, resource: str) -> None:
        log.warning("A grammar cannot go on: it takes more than its share of %s.", resource)
        self._refused[key] = True

    def _read(self, answer: Answer) -> Masks | RowError:
        if not answer.bits:
            log.warning("A grammar cannot go on: %s", answer.error)
            return "grammar"
        return Masks(np.frombuffer(answer.bits, np.uint8).reshape(-1, self._width), answer.forced)


def _resumes(positions: list[Position]) -> bool:
    return any(index for _, index, _ in positions)


def _key(state: SequenceState) -> int:
    return hash(state.params.grammar)
