"""How a process that holds a model tells its parent that it is alive, and why it ends."""

import contextlib
import os
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NoReturn, TypeVar

from vlserve.channel import Channel
from vlserve.engine.interface import RankFailed
from vlserve.errors import UsageError
from vlserve.messages import Crashed, Heartbeat, Refused

T = TypeVar("T")


class Reporter(ABC, Generic[T]):
    heartbeat_seconds = 0.1

    def __init__(self, channel: Channel[T]) -> None:
        self._channel = channel
        self._last_tick = time.monotonic()

    @abstractmethod
    def run(self) -> None:
        """The process's work, which only an exception ends."""

    def run_to_the_end(self) -> NoReturn:
        """An exception in any thread ends the process."""
        threading.excepthook = lambda hook: self._crash(hook.exc_value or hook.exc_type())
        try:
            self.run()
        except BaseException as error:
            self._crash(error)
        os._exit(0)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Around the load, where a `UsageError` is no fault."""
        try:
            yield
        except UsageError as error:
            self._channel.send(Refused(str(error)))
            os._exit(2)

    def _tick(self) -> None:
        if (now := time.monotonic()) - self._last_tick > self.heartbeat_seconds:
            self._last_tick = now
            self._channel.send(Heartbeat())

    def _crash(self, error: BaseException) -> NoReturn:
        """No clean-up: a spoilt device may hang in it, and nothing here is worth keeping."""
        report = error.report if isinstance(error, RankFailed) else crash_report(error)
        with contextlib.suppress(OSError):
            self._channel.send(report)
        os._exit(1)


def crash_report(error: BaseException) -> Crashed:
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    stack = "".join(traceback.format_exception(error))
    return Crashed(_encodable(summary), _encodable(stack))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
