"""Open a SOURCE: a capture, a crash bundle, or anything that `replay import` reads."""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay import stored
from vlserve.errors import UsageError
from vlserve.journal import bodies, bundle
from vlserve.journal.files import MEDIA
from vlserve.journal.records import Incident, Manifest, Outcome, Request
from vlserve.text import as_text

_SEGMENT_START = re.compile(r'\s*\{\s*"type"\s*:\s*"manifest"')


@dataclass
class Source:
    name: str
    folder: Path
    manifests: list[Manifest] = field(default_factory=list)
    requests: dict[str, Request] = field(default_factory=dict)  # by key, in order of arrival
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    steps: tuple[bundle.Step, ...] = ()  # this and the next two: of a bundle
    stack: str = ""
    owners: dict[int, str] = field(default_factory=dict)  # each sequence's request, by key
    notes: list[str] = field(default_factory=list)

    @property
    def fault(self) -> bundle.Failure | None:
        return next((m.fault for m in self.manifests if isinstance(m, bundle.BundleManifest)), None)

    @property
    def suspects(self) -> set[str]:
        seqs = self.fault.seqs if self.fault else ()
        named = {key for incident in self.incidents for key in incident.suspects}
        return named | {self.owners[seq] for seq in seqs if seq in self.owners}

    def file(self, digest: str) -> bytes:
        return stored.read_media(self.folder, f"{MEDIA}/{digest}")

    def add(self, where: str, record: Request | Outcome | Incident) -> None:
        if isinstance(record, Incident):
            self.incidents.append(record)
            return
        if isinstance(record, Outcome):
            # Its request may have been in a segment that the cap has since deleted.
            self.outcomes[record.key] = record
            return
        if self.requests.setdefault(record.key, record) != record:
            raise UsageError(f"{where}: another request has the key {record.key!r}")
        if (record.body is None) == (record.raw is None):
            raise UsageError(f"{where}: a request has either `body` or `raw`")
        for media in record.media:
            if not _leads_to_text(record.body, media.at):
                raise UsageError(f"{where}: the body has no file at {list(media.at)}")
        for digest in digests(record):
            try:
                stored.inside(self.folder, f"{MEDIA}/{digest}")
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None


def digests(request: Request) -> list[str]:
    return [request.raw] if request.raw else [media.digest for media in request.media]


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    if path.name == bundle.MANIFEST and path.is_file():
        path = path.parent
    try:
        segments = _segments(path)
        is_bundle = any((path / name).exists() for name in (bundle.MANIFEST, bundle.STEPS))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if is_bundle:
        from replay.bundles import read_source

        yield read_source(path)
    elif segments:
        yield read_capture(str(path), segments)
    elif path.is_dir():
        raise UsageError(f"{path} is neither a capture nor a crash bundle{bundle_hint(path)}")
    else:
        from replay.importers.convert import convert

        with tempfile.TemporaryDirectory(prefix="vlserve-import-") as folder:
            convert([path], Path(folder))
            yield read_capture(str(path), _segments(Path(folder)))


def read_capture(name: str, segments: Iterable[Path]) -> Source:
    segments = list(segments)
    source = Source(name, segments[0].parent)

    def on_cut(where: str) -> None:
        source.notes.append(f"{where}: the last line is cut short, and is left out")

    for segment in segments:
        kinds = Manifest | Request | Outcome | Incident
        records = stored.lines(source.folder, segment.name, kinds, on_cut)
        for position, (where, record) in enumerate(records):
            if isinstance(record, Manifest):
                source.manifests.append(record)
            elif position == 0:
                raise UsageError(f"{where}: a segment starts with a manifest")
            else:
                source.add(where, record)
    if all(request.time is not None for request in source.requests.values()):
        source.requests = dict(sorted(source.requests.items(), key=lambda item: item[1].time or 0))
    return source


def bundle_hint(folder: Path) -> str:
    """For someone who named the folder that holds the bundles."""
    found = sorted(folder.glob(f"*/{bundle.MANIFEST}"))
    return f"; the latest bundle in it is {found[-1].parent}" if found else ""


def _segments(path: Path) -> list[Path]:
    if path.is_dir():
        # Hidden files are what archivers and editors leave behind.
        return sorted(p for p in path.iterdir() if p.suffix == ".jsonl" and p.name[0] != ".")
    if not path.is_file():
        return []  # A pipe can be read only once, and that is for the importer to do.
    with as_text(path.open("rb")) as file:
        return [path] if _SEGMENT_START.match(file.read(200)) else []


def _leads_to_text(body: Any, at: bodies.Place) -> bool:
    try:
        holder = bodies.holder(body, at)
        return isinstance(holder, dict | list) and isinstance(holder[at[-1]], str)  # type: ignore[index]
    except (LookupError, TypeError):
        return False
