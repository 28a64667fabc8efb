"""Runs an engine's command, and sees to it that none of its processes is left behind.

The keeper is a process of its own because its owner may be killed outright. Its stdin is a pipe
from the owner, so it closes however the owner ends. On stdout it writes one line with the engine's
pid, or with why it cannot be run, and later one with its exit status. Stderr is the engine's.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

from vlserve.children import adopt_orphans, die_with_parent

# For `docker run` to pass the signal on, and for an engine to write its own crash dump.
GRACE_SECONDS = 2.0
POLL = 0.01


def main(command: list[str]) -> None:
    adopt_orphans()
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    try:
        engine = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=sys.stderr, preexec_fn=die_with_parent
        )
    except OSError as error:
        return _tell(error.strerror)
    _tell(engine.pid)

    def await_exit() -> None:
        _tell(engine.wait())
        over.set()

    def await_owner() -> None:
        os.read(0, 1)
        over.set()

    waiter = threading.Thread(target=await_exit, daemon=True)
    waiter.start()
    threading.Thread(target=await_owner, daemon=True).start()
    over.wait()
    _signal_all(signal.SIGTERM, signal.SIGCONT)
    waiter.join(GRACE_SECONDS)
    # A process may start another as it dies, and an orphan becomes our child.
    while _signal_all(signal.SIGKILL):
        time.sleep(POLL)
        with contextlib.suppress(ChildProcessError):
            while not waiter.is_alive() and os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _signal_all(*numbers: int) -> bool:
    """False once no process is left that we may signal."""
    found = False
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)
            found = True
    return found


def _tell(news: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"{news}\n".encode())
