"""The server's child processes. None of them outlives its parent.

`start_child` runs this module, which ties the new process to its parent before it imports any more.
"""

import contextlib
import ctypes
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def start_child(
    module: str,
    fds: Sequence[int],
    *arguments: int,
    env: Mapping[str, str] = os.environ,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """A new interpreter that runs the module's `main(*fds, *arguments)`. `options` are Popen's."""
    words = map(str, (os.getpid(), module, *fds, *arguments))
    with shielded():
        return subprocess.Popen(
            # -P: a `vlserve` folder in the working directory must not stand in for this package.
            [sys.executable, "-P", "-m", __name__, *words],
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            env={**env, "PYTHONPATH": import_path()},
            **options,
        )


def fork_child() -> int:
    """As `os.fork`."""
    parent = os.getpid()
    if not (pid := os.fork()):
        _follow(parent)
    return pid


def import_path() -> str:
    """A `PYTHONPATH` with which a child imports what this process imports, installed or not."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """A child started in here is deaf to SIGINT and SIGTERM from its first instruction."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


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


def _follow(parent: int) -> None:
    """Die with the parent, even when stuck, and never before it.

    Terminals and service managers signal the whole group, and the parent drains through its
    children.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    die_with_parent()
    if os.getppid() != parent:  # it has died already
        os._exit(0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


if __name__ == "__main__":
    _follow(int(sys.argv[1]))
    importlib.import_module(sys.argv[2]).main(*map(int, sys.argv[3:]))
