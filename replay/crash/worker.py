"""The process that holds the model: `python -m replay.crash.worker SOCKET_FD STACKS_FD`.

On a CPU, each script runs in a fork of it, which may hang or die at no loss.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from msgspec import Struct, msgpack

from replay.crash.schedule import Playback, Schedule
from replay.crash.script import Launch, Script
from vlserve.children import follow_parent
from vlserve.engine.fork import prepare_to_fork
from vlserve.engine.interface import Runner, load_runner
from vlserve.engine.reporter import last_words
from vlserve.errors import UsageError
from vlserve.messages import Crashed, Fault, Heartbeat, Ready, Refused, Start

HEARTBEAT_SECONDS = 0.02


class Began(Struct, tag=True):
    pid: int


class Reached(Struct, tag=True):
    """This launch of a script, or this step of a schedule, is about to run."""

    position: int


class NonFinite(Struct, tag=True):
    position: int


class Stuck(Struct, tag=True):
    fault: Fault


class Ended(Struct, tag=True):
    code: int  # as in `Popen.returncode`


Event = Ready | Refused | Heartbeat | Crashed | Began | Reached | NonFinite | Stuck | Ended


def play(
    runner: Runner,
    script: Script,
    send: Callable[[Event], None],
    start: Callable[[Launch], None] | None = None,
) -> None:
    """Drive a runner as the engine's loop does. `start` stands in for `runner.launch`."""
    in_flight: deque[int] = deque()
    for position, launch in enumerate(script.launches):
        send(Reached(position))
        for submit in launch.add:
            runner.add(submit.seq, submit.prompt, submit.params, submit.output)
        if start is None:
            runner.launch(launch.step)
        else:
            start(launch)
        in_flight.append(position)
        ahead = any(
            following.overlaps for following in script.launches[position + 1 : position + 2]
        )
        while len(in_flight) > ahead:
            oldest = in_flight.popleft()
            if any(s.error == "non_finite" and s.seq in script.fatal for s in runner.collect()):
                send(NonFinite(oldest))
                return
            for seq in script.launches[oldest].remove:
                runner.remove(seq)


class _Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._last_sent = 0.0

    def serve(self) -> NoReturn:
        start = msgpack.decode(self._connection.recv_bytes(), type=Start)
        try:
            runner = load_runner(start.settings, start.checkpoint, self._tick)
        except UsageError as error:
            self.send(Refused(str(error)))
            os._exit(2)
        forks = prepare_to_fork(runner)
        self.send(Ready(runner.capacity, os.getpid()))
        while True:
            script = msgpack.decode(self._connection.recv_bytes(), type=Script | Schedule)
            if not forks:
                self._play(runner, script)
                self.send(Ended(0))
            elif pid := os.fork():
                self.send(Ended(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            else:
                follow_parent()
                self._play(runner, script)
                os._exit(0)

    def send(self, event: Event) -> None:
        with self._sending:
            self._last_sent = time.monotonic()
            self._connection.send_bytes(msgpack.encode(event))

    def crash(self, error: BaseException) -> NoReturn:
        try:
            self.send(last_words(error))
        finally:
            os._exit(1)

    def _play(self, runner: Runner, script: Script | Schedule) -> None:
        self.send(Began(os.getpid()))
        if isinstance(script, Script):
            play(runner, script, self.send)
        elif fault := Playback(runner, script, lambda step: self.send(Reached(step))).run():
            self.send(Stuck(fault))

    def _tick(self) -> None:
        if time.monotonic() - self._last_sent > HEARTBEAT_SECONDS:
            self.send(Heartbeat())


def main(socket_fd: int, stacks_fd: int) -> NoReturn:
    follow_parent()
    faulthandler.enable(stacks_fd)
    faulthandler.register(signal.SIGUSR1, stacks_fd)
    worker = _Worker(Connection(socket_fd))
    threading.excepthook = lambda hook: worker.crash(hook.exc_value or hook.exc_type())
    try:
        worker.serve()
    except BaseException as error:
        worker.crash(error)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
