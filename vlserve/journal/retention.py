"""Name crash bundles, and keep their number, size and age within bounds.

A bundle's name ends with its fault's kind and a hash of its signature. Bundles with the same ending
are duplicates. However many there are, they push out neither the only bundle of another fault nor a
fresh bundle, which is one that was written or named in an error recently.
"""

import asyncio
import contextlib
import hashlib
import logging
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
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
# A bundle is fresh for this long after it was written, or after an error last named it.
FRESH_SECONDS = 900.0
NAMED = ".named"  # a file in a bundle, touched when the bundle is given for a later fault

BUNDLE_NAME = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-([a-z_]+-[0-9a-f]{4})(\.partial)?")


@dataclass(frozen=True)
class _Kept:
    folder: Path
    fault: str
    size: int
    fresh: bool


class BundleStore:
    """The folder of bundles. Use it on the event loop; the disk is left to a thread."""

    def __init__(self, settings: Settings) -> None:
        self._folder, self._limit = settings.bundle_folder.absolute(), settings.max_crash_bundles
        self._disk = ThreadPoolExecutor(1, "bundles")

    async def write(
        self,
        kind: str,
        writer: Callable[[Path], None],
        signature: str = "",
        known: Path | None = None,
    ) -> Path | None:
        """A bundle of this fault, or None if bundles are off, or there is no room, or it failed.

        `writer` makes the folder that it is given. It is not called if the bundle `known` is still
        there, or if there is little room and the fault already has a fresh bundle.
        """
        fault = f"{kind}-{hashlib.sha256(signature.encode(errors='replace')).hexdigest()[:4]}"
        if not self._limit:
            return None
        try:
            written = asyncio.wrap_future(self._disk.submit(self._store, fault, writer, known))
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
            self._disk.submit(self._prune)
            asyncio.get_running_loop().call_later(PRUNE_SECONDS, self.prune_regularly)

    def _store(self, fault: str, writer: Callable[[Path], None], known: Path | None) -> Path | None:
        if known is not None and known.is_dir():
            return _named(known)
        fresh = [kept for kept in self._survey() if kept.fresh]
        # Half of the room stays for faults that have no fresh bundle yet.
        if not self._fits(fresh, share=0.5, more=1) and (duplicate := _latest(fresh, fault)):
            return _named(duplicate)
        files.make_folder(self._folder)
        writer(folder := self._folder / f"{files.stamp(time.time())}-{fault}")
        left = self._prune(new=folder)
        if folder.is_dir():
            return folder
        if duplicate := _latest(left, fault):
            return _named(duplicate)
        logger.warning("No crash bundle is kept: %s is full of fresh ones.", self._folder)
        return None

    def _prune(self, new: Path | None = None) -> list[_Kept]:
        """Old duplicates go first. A fault's only bundle gives way only to another fault's."""
        kept = self._survey()
        while len(kept) > 1 and not self._fits(kept):
            counts = Counter(bundle.fault for bundle in kept)
            # They are in order of age, and `min` takes the first of its equals.
            spare = [bundle for bundle in kept if not bundle.fresh or bundle.folder == new]
            if not spare:
                break
            kept.remove(victim := min(spare, key=lambda bundle: counts[bundle.fault] == 1))
            shutil.rmtree(victim.folder, ignore_errors=True)
        return kept

    def _fits(self, kept: list[_Kept], share: float = 1, more: int = 0) -> bool:
        size = sum(bundle.size for bundle in kept)
        return len(kept) + more <= share * self._limit and size <= share * MAX_TOTAL_BYTES

    def _survey(self) -> list[_Kept]:
        """Oldest first, with the expired ones deleted. A folder of any other name is not ours."""
        kept, now = [], time.time()
        for folder in sorted(self._folder.glob("*Z-*")):
            # Another replica may be deleting the same ones.
            with contextlib.suppress(OSError, ValueError):
                if (name := BUNDLE_NAME.fullmatch(folder.name)) is None:
                    continue
                stamp, fault, partial = name.groups()
                stats = {path: path.stat() for path in folder.rglob("*")}
                named = stats.get(folder / NAMED)
                age = now - files.unstamp(stamp)
                fresh = min(age, now - named.st_mtime if named else age) < FRESH_SECONDS
                if age > (MAX_PARTIAL_SECONDS if partial else MAX_AGE_SECONDS) and not fresh:
                    shutil.rmtree(folder)
                elif not partial:
                    kept.append(_Kept(folder, fault, sum(s.st_size for s in stats.values()), fresh))
        return kept


def _latest(kept: list[_Kept], fault: str) -> Path | None:
    return next((bundle.folder for bundle in reversed(kept) if bundle.fault == fault), None)


def _named(folder: Path) -> Path:
    with contextlib.suppress(OSError):  # On a full disk, the bundle is still there.
        (folder / NAMED).touch(0o600)
    return folder
