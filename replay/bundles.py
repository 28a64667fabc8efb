"""Read a crash bundle, and check that its parts fit together."""

import os
from dataclasses import replace
from pathlib import Path

import msgspec

from replay import stored
from replay.traffic import Source, digests
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.journal import bundle as layout
from vlserve.journal.bundle import Bundle, BundleManifest, Sequence, Step, TrafficManifest
from vlserve.journal.records import Outcome, Request
from vlserve.journal.retention import BUNDLE_NAME
from vlserve.types import Grid, Pixels

# A step may be planned before the token that it feeds to the model is drawn.
MAX_TOKENS_AHEAD = 4
_TOO_LARGE = "a number does not fit in 64 bits"


def read_bundle(folder: Path) -> Bundle:
    if (bundle := _read(by_name(folder))[0]) is None:
        raise UsageError(f"{folder} is another engine's: give --url and --launch")
    return bundle


def read_source(folder: Path) -> Source:
    bundle, source = _read(folder)
    if bundle is not None:
        source.steps = bundle.steps
        source.owners = {seq: s.request for seq, s in bundle.sequences.items() if s.request}
    return source


def by_name(path: Path) -> Path:
    """A client's error has only its bundle's name. That is looked for where a server puts it."""
    if os.path.exists(path) or not BUNDLE_NAME.fullmatch(str(path)):
        return path
    folder = Settings(
        data_dir=os.environ.get("VLSERVE_DATA_DIR"),
        crash_dump_folder=os.environ.get("VLSERVE_CRASH_DUMP_FOLDER"),
    ).bundle_folder
    if not os.path.exists(folder / path):
        raise UsageError(f"{path} is not in {folder}: give its path, which is in the server's log")
    return folder / path


def bundle_hint(folder: Path) -> str:
    """For someone who named the folder that holds the bundles."""
    found = sorted(folder.glob(f"*/{layout.MANIFEST}"))
    return f"; the latest bundle in it is {found[-1].parent}" if found else ""


def _read(folder: Path) -> tuple[Bundle | None, Source]:
    """A bundle that the gateway wrote is only a source of requests."""
    if folder.name == layout.MANIFEST:
        folder = folder.parent
    try:
        if not folder.is_dir():
            reason = "is not a folder" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {reason}: a crash bundle is a folder")
        if not (folder / layout.MANIFEST).exists():
            hint = bundle_hint(folder)
            raise UsageError(f"{folder} is not a crash bundle: it has no {layout.MANIFEST}{hint}")
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    manifest: BundleManifest | TrafficManifest
    manifest = stored.document(folder, layout.MANIFEST, BundleManifest | TrafficManifest)
    if not _fits_64_bits(manifest):
        raise UsageError(f"{folder / layout.MANIFEST}: {_TOO_LARGE}")
    source = Source(str(folder), folder, [manifest])
    for where, record in stored.lines(folder, layout.REQUESTS, Request | Outcome):
        source.add(where, record)
    stack = source.stack = stored.read(folder, layout.STACK).decode(errors="replace")
    if isinstance(manifest, TrafficManifest):
        return None, source
    media = {d: source.file(d) for request in source.requests.values() for d in digests(request)}
    parts = Bundle(manifest, stack, source.requests, source.outcomes, {}, (), media, {})
    for where, sequence in stored.lines(folder, layout.SEQUENCES, Sequence):
        try:
            _add_sequence(parts, sequence, folder)
        except (ValueError, UsageError) as error:
            raise UsageError(f"{where}: {error}") from None
    return replace(parts, steps=_read_steps(parts, folder)), source


def _add_sequence(bundle: Bundle, sequence: Sequence, folder: Path) -> None:
    if not _fits_64_bits(sequence):
        raise ValueError(_TOO_LARGE)
    if sequence.seq in bundle.sequences:
        raise ValueError(f"sequence {sequence.seq} appears twice")
    if sequence.request is not None and sequence.request not in bundle.requests:
        raise ValueError(f"{layout.REQUESTS} has no request with the key {sequence.request!r}")
    if sequence.cached % bundle.manifest.limits.block_size:
        raise ValueError("a cache hit is a whole number of blocks")
    for span in sequence.spans:
        if span.digest not in bundle.pixels:
            name = f"{layout.PIXELS}/{span.digest}"
            data = stored.read(folder, name)
            frames, height, width = span.shape
            whole = len(data) == frames * height * width * 3
            if not whole or Pixels(*span.shape, data).digest(Grid(*span.grid)) != span.digest:
                raise ValueError(f"{folder / name} does not match its digest and shape")
            bundle.pixels[span.digest] = data
    bundle.prompt(sequence)
    bundle.sequences[sequence.seq] = sequence


def _read_steps(bundle: Bundle, folder: Path) -> tuple[Step, ...]:
    steps: list[Step] = []
    for where, step in stored.lines(folder, layout.STEPS, Step):
        try:
            if steps and step.index <= steps[-1].index:
                raise ValueError("the steps are out of order")
            _check_step(bundle, step)
        except ValueError as error:
            raise UsageError(f"{where}: {error}") from None
        steps.append(step)
    if missing := set(bundle.manifest.fault.steps) - {step.index for step in steps}:
        raise UsageError(
            f"{folder / layout.STEPS}, line {len(steps) + 1}: "
            f"the failing step, {min(missing)}, is missing"
        )
    return tuple(steps)


def _check_step(bundle: Bundle, step: Step) -> None:
    limits = bundle.manifest.limits
    if not _fits_64_bits(step):
        raise ValueError(_TOO_LARGE)
    if unknown := step.seqs - bundle.sequences.keys():
        raise ValueError(f"{layout.SEQUENCES} has no sequence {min(unknown)}")
    for work in step.encodes:
        if all(span.digest != work.digest for span in bundle.sequences[work.seq].spans):
            raise ValueError(f"sequence {work.seq} has no image {work.digest}")
        if not work.start < work.stop <= limits.encoder_stages:
            raise ValueError(f"the vision tower has no stages {work.start} to {work.stop}")
    for chunk in step.chunks:
        sequence = bundle.sequences[chunk.seq]
        if chunk.end > len(sequence.token_ids) + len(sequence.output) + MAX_TOKENS_AHEAD:
            raise ValueError(f"a chunk runs past the end of sequence {chunk.seq}")
        if len(chunk.blocks) * limits.block_size < chunk.reach or chunk.cached > chunk.start:
            raise ValueError(f"a chunk of sequence {chunk.seq} does not fit its blocks")
        if chunk.draft and not (chunk.sample and chunk.end >= len(sequence.token_ids)):
            raise ValueError(f"a chunk of sequence {chunk.seq} has a draft and draws no token")


def _fits_64_bits(record: object) -> bool:
    """JSON has no limit, and the messages to a runner do."""
    try:
        msgspec.msgpack.encode(record)
    except OverflowError:
        return False
    return True
