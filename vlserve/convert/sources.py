"""Finds the documents that a command line names."""

import mimetypes
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from vlserve.errors import UsageError
from vlserve.multimodal import formats


class Input(Struct, frozen=True):
    path: Path
    name: Path  # relative to the folder that it was found in


def find(inputs: Iterable[Path], out: Path) -> tuple[list[Input], int]:
    """Each document once, and how many other files the folders hold."""
    found: dict[Path, Input] = {}
    others = 0
    for given in inputs:
        if given.is_file():
            found.setdefault(given.resolve(), Input(given, Path(given.name)))
        elif given.is_dir():
            for path in _walk(given, out.resolve()):
                if _is_document(path):
                    found.setdefault(path.resolve(), Input(path, path.relative_to(given)))
                else:
                    others += 1
        else:
            reason = "is not a file or a folder" if given.exists() else "does not exist"
            raise UsageError(f"The input {given} {reason}.")
    if not found:
        raise UsageError("The inputs hold no PDF or image.")
    return list(found.values()), others


def _walk(top: Path, out: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"{error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(top, onerror=refuse):
        shown = (name for name in folders if not name.startswith("."))
        folders[:] = sorted(name for name in shown if Path(folder, name).resolve() != out)
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file())


def _is_document(path: Path) -> bool:
    """By its name too, so that a damaged one is reported and not passed over."""
    if formats.is_document(mimetypes.guess_type(f"_{path.suffix}")[0]):
        return True
    with suppress(OSError), path.open("rb") as file:
        return formats.is_document(formats.media_type(file.read(formats.SIGNATURE_BYTES)))
    return True
