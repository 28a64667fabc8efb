"""Read the files of a capture or a bundle, which may be damaged, or come from a stranger."""

import hashlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from vlserve.errors import UsageError
from vlserve.journal.records import VERSION
from vlserve.text import as_text, damage


def inside(folder: Path, name: str) -> Path:
    """A plain file of this folder: not a device, nor a link to somewhere else."""
    path = folder / name
    try:
        if not path.exists():
            raise UsageError(f"{path} is missing")
        if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{path} is not a plain file inside {folder}")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return path


def read(folder: Path, name: str) -> bytes:
    with _open(folder, name) as file:
        return file.read()


def read_media(folder: Path, name: str) -> bytes:
    data = read(folder, name)
    if hashlib.sha256(data).hexdigest() != Path(name).name:
        raise UsageError(f"{folder / name} is damaged: its content does not match its name")
    return data


def document(folder: Path, name: str, kind: Any) -> Any:
    """A file that is one JSON object."""
    with as_text(_open(folder, name)) as file:
        text = file.read()
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        data, offset = text.encode(errors="replace"), str(error).rpartition("(byte ")[2][:-1]
        line = data.count(b"\n", 0, int(offset) if offset.isdigit() else len(data)) + 1
        raise UsageError(f"{folder / name}, line {line}: {damage(text) or error}") from None
    return _typed(value, kind, str(folder / name))


def lines(
    folder: Path, name: str, kind: Any, on_cut: Callable[[str], None] | None = None
) -> Iterator[tuple[str, Any]]:
    """Each record, after its file and line. With `on_cut`, the last line may be unfinished."""
    with as_text(_open(folder, name)) as file:
        for number, line in enumerate(file, 1):
            where = f"{folder / name}, line {number}"
            if not (text := line.lstrip("\ufeff").strip()):
                continue
            try:
                value = msgspec.json.decode(text)
            except (ValueError, RecursionError) as error:
                if on_cut is None or line.endswith("\n"):
                    raise UsageError(f"{where}: {damage(text) or error}") from None
                on_cut(where)
            else:
                yield where, _typed(value, kind, where)


def _open(folder: Path, name: str) -> io.BufferedReader:
    try:
        return inside(folder, name).open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {folder / name}: {error.strerror}") from None


def _typed(value: Any, kind: Any, where: str) -> Any:
    # The version comes first: a newer format may differ in any other way.
    version = value.get("version") if isinstance(value, dict) else None
    if isinstance(version, int) and not 1 <= version <= VERSION:
        advice = ": upgrade vlserve" if version > VERSION else ""
        raise UsageError(
            f"{where}: the format is version {version}, "
            f"and this vlserve reads up to {VERSION}{advice}"
        )
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where}: {error}") from None
