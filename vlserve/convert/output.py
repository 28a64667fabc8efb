"""The output folder: a Markdown file for each document, and a log of its pages to resume from.

`.vlserve/NAME.jsonl` belongs to `NAME.md`. Its first line is a `Claim`, and the rest are `Page`s.
"""

import hashlib
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec import Struct

from vlserve.batches.disk import AppendFile
from vlserve.convert.sources import Input
from vlserve.errors import UsageError

VERSION = 1
STATE = ".vlserve"
_WHOLE, _INCOMPLETE = ".md", ".incomplete.md"
_LONGEST_STEM = 200  # bytes, so that any of the endings fits in a file's name


class Claim(Struct, frozen=True):
    """Which input owns an output's name, and how its pages were read."""

    version: int
    source: str  # a file URL
    content: str  # the file's SHA-256
    method: str  # a hash of the model and what it was asked

    def reads_as(self, other: "Claim") -> bool:
        return (self.content, self.method) == (other.content, other.method)


class Page(Struct, frozen=True):
    """A page that was read to its end. No other is logged."""

    page: int
    markdown: str


class Document:
    """Its pages' text stays on disk until the last is done."""

    def __init__(self, source: Path, out: Path, name: Path, pages: int, claim: Claim) -> None:
        self.source, self.pages = source, pages
        self.failures: dict[int, str] = {}  # by page, in this run
        self.waiting = set(range(1, pages + 1))
        self._whole = out / f"{name}{_WHOLE}"
        self._incomplete = out / f"{name}{_INCOMPLETE}"
        self._log, self._claim = _log_path(out, name), claim
        self._fragments: dict[int, str] = {}  # what was read of pages that failed
        before = _claim(self._log)
        self._begun = before is not None and before.reads_as(claim)
        if self._begun:
            kept = list(self._logged())
            self.waiting -= {page.page for page in kept}
            if before != claim:  # the file has moved
                _replace(self._log, _line(claim) + b"".join(map(_line, kept)))
            if not self.waiting and not self._whole.exists():
                self._write()

    @property
    def path(self) -> Path:
        return self._incomplete if self.failures else self._whole

    def add(self, page: int, markdown: str, failure: str | None) -> None:
        if not self._begun:  # only now, so that a run that cannot start costs no earlier result
            self._whole.unlink(missing_ok=True)
            _replace(self._log, _line(self._claim))
            self._begun = True
        if failure is None:
            with AppendFile(self._log) as log:
                log.append(b"\n" + _line(Page(page, markdown)))  # the line before may be torn
                log.sync()
        else:
            self.failures[page], self._fragments[page] = failure, markdown
        self.waiting.remove(page)
        if not self.waiting:
            self._write()

    def _logged(self) -> Iterator[Page]:
        with self._log.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield msgspec.json.decode(line, type=Page)

    def _write(self) -> None:
        texts = {page.page: page.markdown for page in self._logged()}
        for page, failure in self.failures.items():
            notice = f"> **Page {page} is incomplete:** {' '.join(failure.split())}"
            texts[page] = f"{notice}\n\n{self._fragments.pop(page)}".strip()
        ordered = (texts[page] for page in range(1, self.pages + 1))
        _replace(self.path, ("\n\n".join(filter(None, ordered)) + "\n").encode())
        (self._whole if self.failures else self._incomplete).unlink(missing_ok=True)


class Output:
    def __init__(self, path: Path, method: object) -> None:
        self._path = path
        self._method = hashlib.sha256(msgspec.json.encode(method)).hexdigest()
        self._taken: set[str] = set()
        (path / STATE).mkdir(parents=True, exist_ok=True)
        self._lock = AppendFile(path / STATE / "lock")
        if not self._lock.lock():
            self.close()
            raise UsageError(f"Another run is writing {path}.")

    def close(self) -> None:
        self._lock.close()

    def open(self, source: Input, content: str, pages: int) -> Document:
        """Under the name that it had in an earlier run, or else the first that is free."""
        claim = Claim(VERSION, source.path.resolve().as_uri(), content, self._method)
        name = next(name for name in _names(source.name) if self._is_free(name, claim))
        self._taken.add(_folded(name))
        return Document(source.path, self._path, name, pages, claim)

    def _is_free(self, name: Path, claim: Claim) -> bool:
        if _folded(name) in self._taken or name.suffix == Path(_INCOMPLETE).stem:
            return False
        if (before := _claim(_log_path(self._path, name))) is not None:
            return before.source == claim.source or before.content == claim.content
        return not any((self._path / f"{name}{end}").exists() for end in (_WHOLE, _INCOMPLETE))


def _names(relative: Path) -> Iterator[Path]:
    stem = relative.stem.encode(errors="replace")[:_LONGEST_STEM].decode(errors="ignore")
    yield relative.parent / stem
    yield relative.parent / (stem + relative.suffix[:10])
    yield from (relative.parent / f"{stem}-{number}" for number in count(2))


def _folded(name: Path) -> str:
    """Some file systems tell neither cases nor forms of an accent apart."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def _log_path(out: Path, name: Path) -> Path:
    return out / STATE / f"{name}.jsonl"


def _claim(log: Path) -> Claim | None:
    try:
        with log.open("rb") as file:
            first = msgspec.json.decode(file.readline(), type=dict)
        if first.get("version", 0) > VERSION:
            raise UsageError(f"{log} is from a newer vlserve. Upgrade, or name another --out.")
        return msgspec.convert(first, Claim)
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _line(record: Claim | Page) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def _replace(path: Path, data: bytes) -> None:
    """The file appears whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    with AppendFile(temporary, 0o666) as file:
        file.cut(0)
        file.append(data)
        file.sync()
    temporary.replace(path)
