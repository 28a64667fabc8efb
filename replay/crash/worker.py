"""The process that holds the model.

On a CPU, each script runs in a fork of it, which may hang or die at no loss.
"""

import os
import socket
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from msgspec import Struct

from replay.crash.schedule import Playback, Schedule
from replay.crash.script import Launch, Script
from vlserve import stack_dump
from vlserve.channel import Channel
from vlserve.children import fork_child
from vlserve.engine.fork import prepare_to_fork
from vlserve.engine.interface import Runner, load_runner
from vlserve.engine.reporter import Reporter
from vlserve.messages import Crashed, Fault, Heartbeat, Ready, Refused, Start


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
        ahead = position + 1 < len(script.launches) and script.launches[position + 1].overlaps
        while len(in_flight) > ahead:
            oldest = in_flight.popleft()
            if any(s.error == "non_finite" and s.seq in script.fatal for s in runner.collect()):
                send(NonFinite(oldest))
                return
            for seq in script.launches[oldest].remove:
                runner.remove(seq)


class _Worker(Reporter[Start | Script | Schedule]):
    heartbeat_seconds = 0.02  # well within the pause that a hasty search takes for a hang

    def run(self) -> None:
        start = self._channel.receive()
        assert isinstance(start, Start)
        with self._refusing():
            runner = load_runner(start.settings, start.checkpoint, self._tick)
        send, forks = self._channel.send, prepare_to_fork(runner)
        send(Ready(runner.capacity, os.getpid()))
        while True:
            script = self._channel.receive()
            assert not isinstance(script, Start)
            if not forks:
                self._play(runner, script)
                send(Ended(0))
            elif pid := fork_child():
                send(Ended(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            else:
                self._play(runner, script)
                os._exit(0)

    def _play(self, runner: Runner, script: Script | Schedule) -> None:
        send = self._channel.send
        send(Began(os.getpid()))
        if isinstance(script, Script):
            play(runner, script, send)
        elif fault := Playback(runner, script, lambda step: send(Reached(step))).run():
            send(Stuck(fault))


def main(socket_fd: int, stacks_fd: int) -> NoReturn:
    stack_dump.enable(stacks_fd)
    _Worker(Channel(socket.socket(fileno=socket_fd), Start | Script | Schedule)).run_to_the_end()
