"""Durable appends, locks that die with their owner, and the threads that wait for the disk."""

import asyncio
import errno
import fcntl
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar, TypeVarTuple

from vlserve.batches.quota import QuotaExceeded
from vlserve.errors import ApiError, unavailable

T = TypeVar("T")
Args = TypeVarTuple("Args")

DISK_ERRORS = (OSError, sqlite3.Error)

# Not the loop's default pool: a slow disk must not hold up the threads of live requests.
_threads = ThreadPoolExecutor(16, thread_name_prefix="batches")


async def off_loop(function: Callable[[*Args], T], *args: *Args) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *args)


def is_at(path: Path, opened: os.stat_result) -> bool:
    """Whether the name still leads to a file that was opened by it."""
    try:
        return os.path.samestat(path.stat(), opened)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # SQLite reports a quota, or no room for its shared memory, as an I/O error.
    return getattr(error, "sqlite_errorcode", None) in (
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR_WRITE,
        sqlite3.SQLITE_IOERR_SHMSIZE,
    )


def storage_error(error: BaseException) -> ApiError:
    reason = getattr(error, "strerror", None) or str(error)
    if isinstance(error, QuotaExceeded):
        message = f"The server has no room for more files ({reason}). Delete some."
        return ApiError(413, "storage_full", message)
    if is_full(error):
        message = f"The disk of the server's data folder is full ({reason})."
        return ApiError(507, "disk_full", f"{message} Delete files or free some space.")
    message = f"Files and batches cannot be kept in the server's data folder ({reason})."
    return unavailable(f"{message} Check --data-dir.")


def sync_folder(path: Path) -> None:
    """Makes the names in a folder durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class AppendFile:
    """A file that grows at its end only. Created if it is missing."""

    def __init__(self, path: Path, mode: int = 0o600) -> None:
        self.path = path
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, mode)
        self._file = os.fdopen(descriptor, "ab", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def lock(self) -> bool:
        """False if another holds it. Held until the file is closed or the process dies."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def check(self) -> None:
        """Writes to a removed file succeed, and are lost."""
        if not is_at(self.path, os.fstat(self._file.fileno())):
            raise FileNotFoundError(errno.ENOENT, "a file was removed", str(self.path))

    def cut(self, size: int) -> None:
        if self.size > size:
            self._file.truncate(size)
