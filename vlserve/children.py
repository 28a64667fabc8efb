"""What the server's child processes have in common."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def import_path() -> str:
    """A `PYTHONPATH` with which a child imports what this process imports, installed or not."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """A child started in here is deaf to SIGINT and SIGTERM even before it can `follow_parent`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def follow_parent() -> None:
    """Die with the parent, even when stuck, and never before it.

    Terminals and service managers signal the whole group, and the parent drains through its
    children. A parent that died before this call shows as the end of the child's channel.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    die_with_parent()


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes our child, so none can leave our tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def describe_exit(code: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit status {code}"


def has_exited(process: psutil.Process) -> bool:
    """For one that is not our child, and that nothing may ever reap."""
    with contextlib.suppress(psutil.Error):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def is_frozen(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)
