"""A runner in a child process, watched from outside as the server watches its engine."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Self

import psutil

from replay.crash.faults import Observed, place
from replay.crash.schedule import Schedule
from replay.crash.script import Script
from replay.crash.worker import Began, Ended, Event, NonFinite, Reached, Stuck
from vlserve import stack_dump
from vlserve.channel import Channel
from vlserve.children import describe_exit, start_child
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.messages import Capacity, Crashed, FaultKind, Ready, Refused, Start
from vlserve.spec import Checkpoint
from vlserve.supervisor.link import LOAD_SILENCE
from vlserve.supervisor.watchdog import LONGEST_STEP

# A pause where a known hang was counts as that hang once it has lasted this many seconds, and this
# many times the longest pause that has ended well.
KNOWN_HANG_SECONDS = 0.4
KNOWN_HANG_FACTOR = 3
EXIT_WAIT = 30.0


class _Child:
    def __init__(self, start: Start) -> None:
        ours, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill`)
        fds = (theirs.fileno(), self._stacks.fileno())
        with theirs:  # Standard output is for the result alone.
            self.process = start_child("replay.crash.worker", fds, stdout=2)
        self.used = False  # a script has run in this very process
        self._channel = Channel[Event](ours, Event)
        self.send(start)

    def send(self, message: Start | Script | Schedule) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports the death.
            self._channel.send(message)

    def receive(self, seconds: float) -> Event | None:
        try:
            return self._channel.receive() if wait([self._channel.socket], seconds) else None
        except ConnectionError:
            return Ended(self.process.wait() or 1)

    def stacks(self, of: int | None = None) -> str:
        """Those written since the last call: by a fatal signal, or now by the process `of`."""
        fd = self._stacks.fileno()
        if of is not None:
            stack_dump.request(of)
            deadline = time.monotonic() + stack_dump.WAIT_SECONDS
            while not stack_dump.is_whole(fd) and time.monotonic() < deadline:
                if self.process.poll() is not None or not psutil.pid_exists(of):
                    break
                time.sleep(0.01)
        return stack_dump.take(fd)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._channel.socket.close()
        self._stacks.close()


class Rig:
    """Loads the model with the first of `choices` that this machine accepts."""

    capacity: Capacity

    def __init__(self, choices: Sequence[Settings], checkpoint: Checkpoint, timeout: float) -> None:
        self.loads = 0
        self.refusals: list[str] = []
        self._choices = list(choices)
        self._checkpoint = checkpoint
        self._timeout = timeout
        self._longest_silence = 0.0
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        self._load()
        return self

    def __exit__(self, *_: object) -> None:
        self._unload()

    def run(self, script: Script | Schedule, known_hang: str = "") -> Observed | None:
        """None if all went well. A pause in the place of the stack `known_hang` is a hang."""
        child = self._child or self._load()
        stale = child.used
        observed = self._watch(child, script, place(known_hang))
        if observed is not None and child.used:
            # Without forks, a runner serves until it fails, and then earlier runs may be to blame.
            self._unload()
            if stale:
                return self.run(script, known_hang)
        return observed

    def _load(self) -> _Child:
        while True:
            self._child = child = _Child(Start(self._choices[0], self._checkpoint))
            self.loads += 1
            try:
                while not isinstance(
                    event := child.receive(LOAD_SILENCE), Ready | Refused | Crashed | Ended | None
                ):
                    pass
            except BaseException:
                self._unload()
                raise
            if isinstance(event, Ready):
                self.capacity = event.capacity
                return child
            self._unload()
            if not isinstance(event, Refused) or len(self._choices) == 1:
                raise UsageError(f"the model could not be loaded: {_cause(event)}")
            self.refusals.append(event.reason)
            del self._choices[0]

    def _unload(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None

    def _watch(
        self, child: _Child, script: Script | Schedule, known: tuple[str, str] | None
    ) -> Observed | None:
        child.send(script)
        began = child.receive(LOAD_SILENCE)
        if not isinstance(began, Began):
            raise UsageError(f"the replay's engine was lost: {_cause(began)}")
        child.used = began.pid == child.process.pid
        position, step_began = 0, time.monotonic()
        found: tuple[FaultKind, str, str] | None = None
        event: Event | str | None = None
        while found is None:
            event = self._next(child, began.pid, known)
            if time.monotonic() - step_began > LONGEST_STEP * self._timeout:
                event = child.stacks(began.pid)
            match event:
                case Reached():
                    position, step_began = event.position, time.monotonic()
                case NonFinite():
                    position, found = event.position, ("non_finite", "non-finite logits", "")
                case Stuck(fault):
                    found = (fault.kind, fault.detail, "")
                case Crashed():
                    found = ("exception", event.error, event.stack)
                case str():
                    found = ("hang", f"no progress for {self._timeout:g} s", event)
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(began.pid, signal.SIGKILL)
                case Ended(0):
                    return None
                case Ended():
                    found = ("death", _cause(event), child.stacks())
        while not isinstance(event, Ended | None) and not child.used:
            event = child.receive(EXIT_WAIT)
        if event is None:
            self._unload()
        if isinstance(script, Schedule):
            return Observed(*found, position)
        launch = script.launches[position]
        return Observed(*found, launch.recorded, launch.rebuild)

    def _next(self, child: _Child, pid: int, known: tuple[str, str] | None) -> Event | str:
        """The next event, or else the stacks of a process that hangs."""
        start = time.monotonic()
        pause = max(KNOWN_HANG_SECONDS, KNOWN_HANG_FACTOR * self._longest_silence)
        while True:
            left = start + self._timeout - time.monotonic()
            if (event := child.receive(max(0, min(left, pause) if known else left))) is not None:
                self._longest_silence = max(self._longest_silence, time.monotonic() - start)
                return event
            stack = child.stacks(pid)
            if not known or left <= pause or place(stack) == known:
                return stack


def _cause(event: Event | None) -> str:
    match event:
        case Refused():
            return event.reason
        case Crashed():
            return event.error
        case Ended():
            return f"the engine process ended with {describe_exit(event.code)}"
    return f"no sign of life for {LOAD_SILENCE:.0f} s"
