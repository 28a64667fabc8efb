"""Open a SOURCE: a capture, a crash bundle, or anything that `replay import` reads."""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from replay import stored
from replay.bundles import bundle_hint, by_name, read_source
from replay.traffic import Source
from vlserve.errors import UsageError
from vlserve.journal import bundle
from vlserve.journal.records import Incident, Manifest, Outcome, Request
from vlserve.text import as_text

_SEGMENT_START = re.compile(r'\s*\{\s*"type"\s*:\s*"manifest"')


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    path = by_name(path)
    if path.name == bundle.MANIFEST and path.is_file():
        path = path.parent
    try:
        segments = _segments(path)
        is_bundle = any((path / name).exists() for name in (bundle.MANIFEST, bundle.STEPS))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if is_bundle:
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


def _segments(path: Path) -> list[Path]:
    if path.is_dir():
        # Hidden files are what archivers and editors leave behind.
        return sorted(p for p in path.iterdir() if p.suffix == ".jsonl" and p.name[0] != ".")
    if not path.is_file():
        return []  # A pipe can be read only once, and that is for the importer to do.
    with as_text(path.open("rb")) as file:
        return [path] if _SEGMENT_START.match(file.read(200)) else []
