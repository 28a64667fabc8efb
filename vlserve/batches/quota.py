"""The bound on the disk space that uploads and batches' results take together."""

import contextlib
import errno
import math
import os
import shutil
import threading
import time
from pathlib import Path

# With no limit given, files take this share of the space that they could have: what they hold and
# what is free. The rest stays for crash bundles, the store's records and other programs.
DISK_SHARE = 0.9
# New work may fill this share of the limit. The rest is for the results of accepted batches.
NEW_WORK_SHARE = 0.9
FILE_OVERHEAD = 16 << 10  # a record, and the space for which a file system has one inode
RECOUNT_SECONDS = 1.0  # at least, between the counts that refusals bring about


class QuotaExceeded(OSError):
    """Like a full disk, but clients can make room by deleting their files."""


class Quota:
    """Safe to call from any thread. What other servers write is seen when it counts again."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder = folder
        self._limit = limit
        self._lock = threading.Lock()
        self._used = 0
        self._counted_at = -math.inf

    def take(self, nbytes: int, *, new_work: bool) -> None:
        """Call it before writing. Raises `OSError` if there is no room."""
        share = NEW_WORK_SHARE if new_work else 1
        with self._lock:
            due = time.monotonic() - self._counted_at > RECOUNT_SECONDS
            if self._counted_at == -math.inf or (due and not self._fits(nbytes, share)):
                self._used, self._counted_at = self._count(), time.monotonic()
            if not self._fits(nbytes, share):
                raise self._refusal(nbytes)
            self._used += nbytes

    def release(self, nbytes: int) -> None:
        """A file of this size has been removed."""
        with self._lock:
            self._used = max(0, self._used - nbytes - FILE_OVERHEAD)

    def forget(self) -> None:
        """The next `take` counts again."""
        with self._lock:
            self._counted_at = -math.inf

    def _fits(self, nbytes: int, share: float) -> bool:
        return self._used + nbytes <= share * self._most()

    def _most(self) -> int:
        return self._limit or int(DISK_SHARE * (self._used + shutil.disk_usage(self._folder).free))

    def _refusal(self, nbytes: int) -> OSError:
        if shutil.disk_usage(self._folder).free < nbytes:
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        source = "set by" if self._limit else "for lack of disk space; see"
        reason = f"the limit is {self._most():,} bytes, {source} --max-stored-file-bytes"
        return QuotaExceeded(errno.EDQUOT, reason)

    def _count(self) -> int:
        used = 0
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    used += entry.stat().st_size + FILE_OVERHEAD
        return used
