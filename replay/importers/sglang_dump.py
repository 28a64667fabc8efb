"""The pickles of SGLang's --crash-dump-folder and --dump-requests-folder.

Each record is a request as the engine received it, its output, and its first and last times.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from replay.importers.found import Answer, Logged, as_dict
from replay.importers.lines import Line
from replay.importers.pickles import MAGIC, Pickle
from replay.importers.sglang import EVENTS, Sglang
from vlserve.errors import UsageError
from vlserve.journal.records import Incident

_REQUEST = (
    *("rid", "text", "input_ids", "input_embeds", "image_data", "video_data", "audio_data"),
    *("sampling_params", "stream"),
)
_OUTPUT = ("text", "output_ids")
_META = ("finish_reason", "completion_tokens")


def is_dump(path: Path) -> bool:
    try:
        if not path.is_file():
            return False  # a pipe can be read only once
        with path.open("rb") as file:
            return file.read(2) in MAGIC
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_dump(path: Path) -> Iterator[Logged | Answer | Incident]:
    """The requests that had not finished are the suspects."""
    try:
        yield from _read(path, Pickle(path.read_bytes()))
    except ValueError as error:
        raise UsageError(f"{path} is a pickle that is cut short or damaged: {error}") from None


def _read(path: Path, dump: Pickle) -> Iterator[Logged | Answer | Incident]:
    records = dump.value.get("requests") if isinstance(dump.value, dict) else dump.value
    if not isinstance(records, list) or not all(map(_is_record, records)):
        raise UsageError(f"{path} is a pickle, but no dump of SGLang's requests")

    def pick(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: dump.plain(holder[name]) for name in names if name in as_dict(holder)}

    reader, suspects, latest = Sglang(), [], None
    for number, (given, out, began, ended) in enumerate(records, 1):
        line = Line(path, number, path.stat().st_mtime, _time(began))
        obj, meta = pick(given, _REQUEST), pick(as_dict(out).get("meta_info"), _META)
        requests = reader.take(line, EVENTS["Receive"], {"obj": obj}, True) or []
        yield from requests
        if meta.get("finish_reason") and requests:
            entry = {"obj": obj, "out": pick(out, _OUTPUT) | {"meta_info": meta}}
            finished = reader.take(replace(line, time=_time(ended)), EVENTS["Finish"], entry, True)
            yield from (found for found in finished or () if isinstance(found, Answer))
        elif requests:
            suspects += [found.key for found in requests if isinstance(found, Logged)]
            latest = _time(ended) or latest
    if suspects:
        detail = "SGLang dumped its requests"
        yield Incident(kind="death", detail=detail, time=latest, suspects=tuple(suspects))


def _is_record(record: Any) -> bool:
    return isinstance(record, tuple | list) and len(record) == 4 and isinstance(record[0], dict)


def _time(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e11 else None
