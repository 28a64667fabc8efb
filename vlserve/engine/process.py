"""The engine's process.

It does its imports, and then waits on the control socket for the socket of an engine. Once it has
loaded the model, it stays as a zygote if it can: each engine is then a fork of it, whose exit code
goes back over the control socket. If it cannot, it is that one engine itself.
"""

import contextlib
import gc
import os
import socket
from pathlib import Path
from typing import NoReturn

from vlserve import stack_dump
from vlserve.channel import Channel, ReadAheadChannel
from vlserve.children import fork_child
from vlserve.engine.core import Engine
from vlserve.engine.fork import prepare_to_fork
from vlserve.engine.interface import Runner, import_loader, load_runner
from vlserve.engine.reporter import Reporter
from vlserve.logs import setup_logging
from vlserve.messages import Ready, Start, ToEngine

# The OOM killer must take the engine, not the zygote, which seems as large.
OOM_MARGIN = 50


class _Process(Reporter[ToEngine]):
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        super().__init__(Channel(self._next_socket(), ToEngine))

    def run(self) -> NoReturn:
        start = self._channel.receive()
        assert isinstance(start, Start)
        with self._refusing():
            runner = load_runner(start.settings, start.checkpoint, self._tick)
        if prepare_to_fork(runner):
            self._fork_engines()
        self._serve(runner, start.settings.enable_prefix_caching)

    def _fork_engines(self) -> None:
        """Returns in each engine, and in this process itself if the system refuses it a fork."""
        while True:
            try:
                if not (pid := fork_child()):
                    break
            except OSError:  # Strict overcommit counts the shared weights twice.
                return
            self._channel.socket.close()
            # It is reaped only when the next is asked for: until then its pid may be signalled.
            end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            assert end is not None
            code = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
            self._control.sendall(b"%d" % code)
            self._channel = Channel(self._next_socket(), ToEngine)
            os.waitpid(pid, 0)
        self._control.close()
        with contextlib.suppress(OSError):
            score = Path("/proc/self/oom_score_adj")
            score.write_text(str(min(1000, int(score.read_text()) + OOM_MARGIN)))

    def _serve(self, runner: Runner, prefix_caching: bool) -> NoReturn:
        self._channel = channel = ReadAheadChannel[ToEngine](self._channel.socket, ToEngine)
        gc.freeze()  # or a collection would walk all that was imported, in the middle of a step
        engine = Engine(runner, channel.send, prefix_caching)
        channel.send(Ready(runner.capacity, os.getpid()))
        while True:
            if not engine.step():
                engine.handle(channel.receive())
            while channel.pending():
                engine.handle(channel.receive())

    def _next_socket(self) -> socket.socket:
        fds = socket.recv_fds(self._control, 1, 1)[1]
        if not fds:
            os._exit(0)  # the front end is gone
        return socket.socket(fileno=fds[0])


def main(control_fd: int, stacks_fd: int) -> NoReturn:
    stack_dump.enable(stacks_fd)
    setup_logging()
    with contextlib.suppress(Exception):  # It fails again in `load_runner`, and is reported then.
        import_loader()
    _Process(socket.socket(fileno=control_fd)).run_to_the_end()
