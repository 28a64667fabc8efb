"""The engine process: `python -m vlserve.engine.process SOCKET_FD STACKS_FD`."""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from vlserve.channel import ReadAheadChannel
from vlserve.children import follow_parent
from vlserve.engine.core import Engine
from vlserve.engine.interface import load_runner
from vlserve.errors import UsageError
from vlserve.logs import setup_logging
from vlserve.messages import Crashed, Heartbeat, Ready, Refused, Start, ToEngine

HEARTBEAT_SECONDS = 0.1


def main(socket_fd: int, stacks_fd: int) -> NoReturn:
    follow_parent()
    # These handlers need no interpreter lock, so they also report from inside a stuck kernel.
    faulthandler.enable(stacks_fd)
    faulthandler.register(signal.SIGUSR1, stacks_fd)
    setup_logging()
    channel = ReadAheadChannel[ToEngine](socket.socket(fileno=socket_fd), ToEngine)
    threading.excepthook = lambda hook: _crash(channel, hook.exc_value or hook.exc_type())
    try:
        _serve(channel)
    except BaseException as error:
        _crash(channel, error)


def _serve(channel: ReadAheadChannel[ToEngine]) -> NoReturn:
    start = channel.receive()
    assert isinstance(start, Start)
    try:
        runner = load_runner(start.settings, start.checkpoint, _ticker(channel))
    except UsageError as error:
        channel.send(Refused(str(error)))
        os._exit(2)
    engine = Engine(runner, channel.send, start.settings.enable_prefix_caching)
    channel.send(Ready(runner.capacity))
    while True:
        if not engine.step():
            engine.handle(channel.receive())
        while channel.pending():
            engine.handle(channel.receive())


def _ticker(channel: ReadAheadChannel[ToEngine]) -> Callable[[], None]:
    last = time.monotonic()

    def tick() -> None:
        nonlocal last
        if (now := time.monotonic()) - last > HEARTBEAT_SECONDS:
            last = now
            channel.send(Heartbeat())

    return tick


def _crash(channel: ReadAheadChannel[ToEngine], error: BaseException) -> NoReturn:
    """No clean-up: a spoilt device may hang in it, and nothing here is worth keeping."""
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    stack = "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError):
        channel.send(Crashed(*(s.encode(errors="replace").decode() for s in (summary, stack))))
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
