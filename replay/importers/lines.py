"""A log file as lines: unpacked, decoded, without colours, and with split lines joined."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from replay.importers.times import find_clock, parse_time
from vlserve.errors import UsageError
from vlserve.text import as_text

MAX_LINE = 64 << 20  # characters
HEAD = 4096  # how much of a longer line is kept, and how far in its prefix may reach

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CONTAINERD = re.compile(r"(\d{4}-\S+) (stdout|stderr) ([PF]) ")
_OTHER_PACKING = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zX": "xz",
    b"BZh9": "bzip2",
}

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Line:
    """Where a line is, and when it was written."""

    path: Path
    number: int
    modified: float  # the file's time, which gives a year to stamps that lack one
    time: float | None = None
    ended: bool = True  # by a line break, so that nothing of it is missing
    unread_time: str = ""  # in a form that is not known

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"

    def stamped(self, prefix: str) -> "Line":
        """With the first time in `prefix`, unless it has one."""
        return self if self.time else self._at(prefix, find_clock)

    def timed(self, value: object) -> "Line":
        """The same, from a field that holds a time and nothing else."""
        if self.time or not isinstance(value, str | int | float):
            return self
        return self._at(str(value)[:80], str)

    def _at(self, text: str, quote: Callable[[str], str]) -> "Line":
        if time := parse_time(text, self.modified):
            return replace(self, time=time)
        return replace(self, unread_time=self.unread_time or quote(text))


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


class Pieces:
    """Joins a line that a container runtime logged in pieces, one line for each stream."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[Line, io.StringIO]] = {}

    def add(self, stream: str, line: Line, piece: str, last: bool) -> list[tuple[Line, str]]:
        first, text = self._open.setdefault(stream, (line, io.StringIO()))
        if text.tell() < MAX_LINE:
            text.write(piece)
        if not last:
            return []
        del self._open[stream]
        return [(replace(first, ended=line.ended and text.tell() < MAX_LINE), text.getvalue())]

    def rest(self) -> list[tuple[Line, str]]:
        rest, self._open = self._open.values(), {}
        return [(replace(first, ended=False), text.getvalue()) for first, text in rest]


def read_lines(path: Path, warn: Warn) -> Iterator[tuple[Line, str]]:
    pieces = Pieces()
    for line, text in _join_indented(_physical_lines(path, warn)):
        if match := _CONTAINERD.match(text):
            stamp, stream, flag = match.groups()
            yield from pieces.add(stream, line.stamped(stamp), text[match.end() :], flag == "F")
        else:
            yield line, text
    yield from pieces.rest()


def _join_indented(lines: Iterator[tuple[Line, str]]) -> Iterator[tuple[Line, str]]:
    """Pretty-printed JSON, from a lone opening bracket to the one that closes it, is one line."""
    pieces, inside = Pieces(), False
    for line, text in lines:
        if inside and (text[:1] in " \t" or text.rstrip() in ("}", "]")):
            inside = text[:1] in " \t"
            yield from pieces.add("", line, text, last=not inside)
            continue
        if inside:
            yield from pieces.rest()
        inside = len(text) < 8 and text.rstrip() in ("{", "[")
        yield from pieces.add("", line, text, last=False) if inside else [(line, text)]
    yield from pieces.rest()


def _physical_lines(path: Path, warn: Warn) -> Iterator[tuple[Line, str]]:
    number = 0
    try:
        with path.open("rb") as raw, _decoded(path, raw) as file:
            modified = path.stat().st_mtime
            while text := file.readline(MAX_LINE):
                number += 1
                ended = text[-1] == "\n"
                if not ended and len(text) == MAX_LINE:
                    warn(f"{path}:{number}: the line is over {MAX_LINE:,} characters long")
                    text = text[:HEAD]
                    while file.readline(1 << 20)[-1:] not in ("", "\n"):
                        pass
                # Files that were joined end to end have byte order marks in the middle.
                text = text.removesuffix("\n").lstrip("\ufeff")
                yield Line(path, number, modified, ended=ended), text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        warn(f"{path}:{number + 1}: the file is damaged, and is read no further: {error}")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _decoded(path: Path, raw: io.BufferedReader) -> TextIO:
    start = raw.peek(4)[:4]
    if packing := _OTHER_PACKING.get(start):
        raise UsageError(f"{path} is packed with {packing}: unpack it, or use gzip")
    file = gzip.GzipFile(fileobj=raw) if start.startswith(b"\x1f\x8b") else raw
    # A log that was truncated while its writer had it open begins with a hole.
    while hole := len(start := file.peek(1)) - len(start.lstrip(b"\0")):
        file.read(hole)
    return as_text(file)
