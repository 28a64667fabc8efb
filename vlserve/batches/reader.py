"""Reads a batch's input file, as people save it, one line at a time."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Raw, Struct

from vlserve.batches.records import Endpoint, Problem
from vlserve.config import Settings
from vlserve.serving.body import MAX_VALUES
from vlserve.text import as_text, damage

MAX_PROBLEMS = 100
ENDPOINTS: tuple[Endpoint, ...] = get_args(Endpoint)
# Files that were joined end to end have a byte-order mark at each seam. DOS ends one with Ctrl-Z.
PADDING = " \t\n\x0b\x0c\x00\x1a\ufeff"
ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd"}


class Line(Struct, frozen=True):
    number: int  # as an editor counts: from 1, blank lines included
    custom_id: str
    method: Any
    url: Any
    body: bytes  # UTF-8 JSON; empty when the line has none


class Unreadable(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


class Survey(Struct):
    endpoint: Endpoint
    total: int
    problems: list[Problem]


class _Outline(Struct):
    custom_id: str | None = None
    method: str | None = None
    url: str | None = None
    body: Raw = Raw()


# Python writes NaN and half surrogate pairs. Those spoil one request, not the file.
_decoder = json.JSONDecoder(strict=False)
_SEPARATOR = re.compile(r"\s*[{:,]\s*")


def line_limit(settings: Settings) -> int:
    """What may be read as one line. A body that is merely too large fails only its own line."""
    return max(settings.max_file_bytes, settings.max_request_bytes)


def read_lines(path: Path, max_line_bytes: int) -> Iterator[Line]:
    """The lines of a file that `survey` found nothing wrong with."""
    for number, text in _texts(path, max_line_bytes):
        yield _parse(number, text)


def survey(
    path: Path, max_line_bytes: int, endpoint: Endpoint | None = None, max_lines: int | None = None
) -> Survey:
    """Counts the requests and finds what keeps the file from being a batch.

    With no endpoint given, the first line names it.
    """
    total = 0
    problems: list[Problem] = []
    first_use: dict[bytes, int] = {}
    try:
        for number, text in _texts(path, max_line_bytes):
            total += 1
            if max_lines is not None and total > max_lines:
                message = f"A batch holds at most {max_lines:,} requests (--max-batch-lines)."
                raise Unreadable(Problem("too_many_requests", message, number))
            try:
                line = _parse(number, text)
                endpoint = _check_url(line, endpoint)
                _check_unique(line, first_use)
            except Unreadable as error:
                problems.append(error.problem)
                # In a file of another shape every later line would repeat the complaint.
                if error.problem.code == "not_json_lines" or len(problems) == MAX_PROBLEMS:
                    break
    except Unreadable as error:
        problems.append(error.problem)
    if not total and not problems:
        problems.append(Problem("empty_file", "The file holds no requests."))
    return Survey(endpoint or ENDPOINTS[0], total, problems)


def _texts(path: Path, max_line_bytes: int) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    with path.open("rb") as file, as_text(file) as lines:
        head = file.peek(4)[:4]
        for magic, kind in ARCHIVES.items():
            if head.startswith(magic):
                message = f"The file is a {kind} archive, not JSON Lines. Unpack it first."
                raise Unreadable(Problem("not_json_lines", message, 1))
        for number, text in enumerate(iter(lambda: lines.readline(max_line_bytes + 1), ""), 1):
            if len(text.encode(errors="replace")) > max_line_bytes:
                message = f"The line is longer than {max_line_bytes:,} bytes."
                raise Unreadable(Problem("line_too_long", message, number))
            if text := text.strip(PADDING):
                yield number, text


def _parse(number: int, text: str) -> Line:
    if text.startswith("["):
        message = "This is a JSON array, not JSON Lines. Write one request a line: jq -c '.[]'"
        raise Unreadable(Problem("not_json_lines", message, number))
    if cause := damage(text):
        raise Unreadable(Problem("invalid_encoding", f"The line's {cause}.", number))
    crowded = sum(map(text.count, ",[{")) > MAX_VALUES
    line = _skim(number, text) if crowded else _decode(number, text)
    custom_id = line.custom_id
    if custom_id is None or custom_id == "":
        message = "The line has no custom_id."
        raise Unreadable(Problem("missing_custom_id", message, number, "custom_id"))
    if not isinstance(custom_id, str) or damage(custom_id):
        message = f"custom_id must be a string of valid Unicode, not {_shown(custom_id)}."
        raise Unreadable(Problem("invalid_custom_id", message, number, "custom_id"))
    return line


def _decode(number: int, text: str) -> Line:
    get = _object(number, text).get
    custom_id: Any = get("custom_id")
    return Line(number, custom_id, get("method"), get("url"), _body_as_written(text).encode())


def _skim(number: int, text: str) -> Line:
    """Builds none of the body's values, which could take gigabytes. It is the stricter reading."""
    try:
        line = msgspec.json.decode(text, type=_Outline)
    except (ValueError, RecursionError) as error:
        message = f"The line is not a valid request: {error}."
        raise Unreadable(Problem("invalid_json_line", message, number)) from None
    return Line(number, line.custom_id or "", line.method, line.url, bytes(line.body))


def _object(number: int, text: str) -> dict[str, Any]:
    try:
        if isinstance(value := _decoder.decode(text), dict):
            return value
        message = "The line is not a JSON object."
    except json.JSONDecodeError as error:
        if error.pos == len(text) and text.endswith(("{", "[", ",")):
            message = (
                "The object does not end on its line: the file is pretty-printed or cut short. "
                "JSON Lines has one whole request a line: jq -c ."
            )
            raise Unreadable(Problem("not_json_lines", message, number)) from None
        place = f"column {error.colno}, {text[error.pos : error.pos + 20]!r}"
        message = f"The line is not valid JSON: {error.msg} ({place})."
    except (ValueError, RecursionError):
        message = "The line is nested too deeply, or holds too long a number."
    raise Unreadable(Problem("invalid_json_line", message, number))


def _body_as_written(line: str) -> str:
    """Of a valid line. Stored results are known by a digest of these characters."""
    body, end = "", 0
    while separator := _SEPARATOR.match(line, end):
        name, end = _decoder.raw_decode(line, separator.end())
        separator = _SEPARATOR.match(line, end)
        assert separator
        end = _decoder.raw_decode(line, separator.end())[1]
        if name == "body":
            body = line[separator.end() : end]
    return body


def _check_url(line: Line, endpoint: Endpoint | None) -> Endpoint | None:
    if line.url is None or line.url == endpoint:
        return endpoint
    if endpoint is not None:
        message = f"The url is {_shown(line.url)}, but the batch's endpoint is {endpoint}."
        raise Unreadable(Problem("mismatched_url", message, line.number, "url"))
    if line.url not in ENDPOINTS:
        message = f"The url is {_shown(line.url)}. Use one of {', '.join(ENDPOINTS)}."
        raise Unreadable(Problem("invalid_url", message, line.number, "url"))
    return ENDPOINTS[ENDPOINTS.index(line.url)]


def _check_unique(line: Line, first_use: dict[bytes, int]) -> None:
    # By digest, so that memory does not depend on how long the ids are.
    first = first_use.setdefault(hashlib.sha256(line.custom_id.encode()).digest(), line.number)
    if first != line.number:
        message = f"custom_id {_shown(line.custom_id)} is already used on line {first}."
        raise Unreadable(Problem("duplicate_custom_id", message, line.number, "custom_id"))


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
