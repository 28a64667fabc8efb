"""Name crash bundles, and keep their number, size and age within bounds."""

import asyncio
import contextlib
import logging
import re
import secrets
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vlserve.config import GIB, Settings
from vlserve.journal import files

logger = logging.getLogger(__name__)

PRUNE_SECONDS = 3600.0
# A recovery waits for its bundle, though not for a disk that hangs.
WRITE_SECONDS = 20.0
MAX_TOTAL_BYTES = 2 * GIB
MAX_AGE_SECONDS = 14 * 24 * 3600.0
# A bundle that is still being written after this long was left by a server that was killed.
MAX_PARTIAL_SECONDS = 3600.0

_NAME = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-[a-z_]+-[0-9a-f]{4}(\.partial)?")


class Shelf:
    """The folder of bundles. Use it on the event loop; the disk is left to a thread."""

    def __init__(self, settings: Settings) -> None:
        self._folder, self._limit = settings.bundle_folder, settings.max_crash_bundles
        self._disk = ThreadPoolExecutor(1, "bundles")

    async def write(self, kind: str, writer: Callable[[Path], None]) -> Path | None:
        """`writer` makes the folder that it is given. None if bundles are off, or that failed."""

        def work() -> Path:
            writer(folder := new_folder(self._folder, kind))
            prune(self._folder, self._limit, spare=folder)
            return folder

        if not self._limit:
            return None
        try:
            written = asyncio.wrap_future(self._disk.submit(work))
            return await asyncio.wait_for(written, WRITE_SECONDS)
        except Exception as error:
            logger.warning(
                "No crash bundle could be written in %s: %s",
                self._folder,
                str(error) or "the disk is too slow",
                exc_info=not isinstance(error, OSError),
            )
            return None

    def prune_regularly(self) -> None:
        if self._limit:
            self._disk.submit(prune, self._folder, self._limit)
            asyncio.get_running_loop().call_later(PRUNE_SECONDS, self.prune_regularly)


def new_folder(parent: Path, kind: str) -> Path:
    files.make_folder(parent)
    return parent.absolute() / f"{files.stamp(time.time())}-{kind}-{secrets.token_hex(2)}"


def prune(parent: Path, limit: int, spare: Path | None = None) -> None:
    """Delete the oldest bundles. A folder that has any other name is not ours, and stays."""
    count = size = 0
    for folder in sorted(parent.glob("*Z-*"), reverse=True):
        # Another replica may be deleting the same ones.
        with contextlib.suppress(OSError, ValueError):
            if (name := _NAME.fullmatch(folder.name)) is None:
                continue
            age = time.time() - files.unstamp(name[1])
            if name[2]:
                expired = age > MAX_PARTIAL_SECONDS
            else:
                count += 1
                size += sum(path.stat().st_size for path in folder.rglob("*"))
                expired = count > limit or size > MAX_TOTAL_BYTES or age > MAX_AGE_SECONDS
            if expired and folder.absolute() != spare:
                shutil.rmtree(folder)
