"""Where the replay commands write: always to a new place, so that nothing is mixed or lost."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from vlserve.errors import UsageError
from vlserve.journal.manifest import tool_manifest
from vlserve.journal.segments import SegmentWriter

Progress = Callable[[str], None]  # shows one line


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def require_unused(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} already exists: give --out a new or empty folder")
        _try_writing(next(path for path in (folder, *folder.parents) if path.exists()))


def require_writable(file: Path | None) -> None:
    """Said before a long run, and not after it."""
    if file is not None:
        with writing(file):
            if not file.exists():
                _try_writing(file.parent)


def _try_writing(folder: Path) -> None:
    tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def new_capture(folder: Path, source: str, model: str | None = None) -> Iterator[SegmentWriter]:
    """A capture with no cap on its size. Nothing is created before its first record."""
    require_unused(folder)
    segments = SegmentWriter(folder, tool_manifest(source, model))
    with writing(folder), contextlib.closing(segments):
        yield segments
