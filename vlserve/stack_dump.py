"""How a process that crashes or hangs leaves its Python stack in a file that its parent holds.

The handlers need no interpreter lock, so they also report from inside a stuck kernel.
"""

import contextlib
import ctypes
import faulthandler
import operator
import os
import signal
import tempfile
from typing import IO

# For a process that cannot take a signal, as in a call to a driver that hangs.
WAIT_SECONDS = 5.0
MAX_BYTES = 1 << 20

_SIGNAL = signal.SIGUSR2
_END = bytes([_SIGNAL])  # no stack holds it: control characters are escaped


def new_file() -> IO[bytes]:
    """In memory if the system can, so that a full disk loses no stack."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("stacks"), "rb")
    return tempfile.TemporaryFile()


def enable(fd: int) -> None:
    """In the child. Its forks inherit this."""
    faulthandler.enable(fd)
    # Python's own handler comes after faulthandler's, and marks the end with the signal's number.
    os.set_blocking(fd, False)
    signal.set_wakeup_fd(fd)
    # From Python 3.12, asyncio's hook unsets that in a fork. This one runs after it.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(fd))
    signal.signal(_SIGNAL, operator.is_)  # does nothing, and has no frame to show in a later dump
    # Reading the stack of another thread while it runs can crash the process in mid-dump.
    faulthandler.register(_SIGNAL, fd, all_threads=False, chain=True)


def request(pid: int) -> None:
    """Asks for the main thread's stack, even of a frozen process. It goes on afterwards."""
    with contextlib.suppress(ProcessLookupError):
        if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
            tgkill(pid, pid, _SIGNAL)
        else:
            os.kill(pid, _SIGNAL)
        os.kill(pid, signal.SIGCONT)


def is_whole(fd: int) -> bool:
    """Whether the dump that was requested has ended. It takes many writes."""
    return _END in os.pread(fd, MAX_BYTES, 0)


def take(fd: int) -> str:
    """What has been written since the last call."""
    data = os.pread(fd, MAX_BYTES, 0)
    os.ftruncate(fd, 0)
    os.lseek(fd, 0, os.SEEK_SET)
    return data.replace(_END, b"").decode(errors="replace")
