"""The lines of output and error files. They are also the record of what has been answered."""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from vlserve.batches.reader import Line
from vlserve.batches.records import InputDetails, OutputDetails, Usage

# How every line written here begins.
START = b'{"id":"batch_req_'


class Result(Struct, frozen=True):
    text: bytes  # one line, with its newline
    failed: bool
    usage: Usage


class Entry(Struct, frozen=True):
    """A line that was found in a result file. Its id is empty if it is not a result."""

    id: str
    failed: bool
    offset: int
    length: int


class _Response(Struct):
    status_code: int


class _Stored(Struct):
    id: str
    response: _Response | None


_decode = msgspec.json.Decoder(_Stored).decode


def id_prefix(scope: str) -> str:
    return f"batch_req_{hashlib.sha256(scope.encode()).hexdigest()[:12]}"


def result_id(scope: str, line: Line) -> str:
    """The same on every run, which is how a resumed run knows the lines that are done."""
    digest = hashlib.sha256(ascii((line.custom_id, line.method, line.url)).encode())
    digest.update(line.body)
    return id_prefix(scope) + digest.hexdigest()[:24]


def answered(scope: str, line: Line, request_id: str, status: int, body: dict[str, Any]) -> Result:
    response = {"status_code": status, "request_id": request_id, "body": body}
    return Result(_text(scope, line, response, None), status != 200, _usage(body))


def expired(scope: str, line: Line) -> Result:
    error = {"code": "batch_expired", "message": "The batch expired before this request ran."}
    return Result(_text(scope, line, None, error), True, Usage())


def scan(path: Path) -> Iterator[Entry]:
    with path.open("rb") as file:
        offset = file.seek(len(BOM_UTF8) if file.peek().startswith(BOM_UTF8) else 0)
        for text in file:
            try:
                stored = _decode(text)
                failed = stored.response is None or stored.response.status_code != 200
                yield Entry(stored.id, failed, offset, len(text))
            except (ValueError, RecursionError):
                if text.strip():
                    yield Entry("", True, offset, len(text))
            offset += len(text)


def _text(scope: str, line: Line, response: object, error: object) -> bytes:
    record = {"id": result_id(scope, line), "custom_id": line.custom_id}
    text = msgspec.json.encode({**record, "response": response, "error": error})
    # Python's splitlines(), which clients use on these files, also breaks at these three.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return text + b"\n"


def _usage(body: dict[str, Any]) -> Usage:
    """Chat names the two sides one way, and Responses and Messages another."""
    usage = body.get("usage") or {}
    taken, given = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    apart = usage.get("cache_read_input_tokens", 0)  # Messages leaves them out of its input
    inputs, outputs = usage.get(f"{taken}_tokens", 0) + apart, usage.get(f"{given}_tokens", 0)
    return Usage(
        inputs,
        outputs,
        inputs + outputs,
        InputDetails((usage.get(f"{taken}_tokens_details") or {}).get("cached_tokens", apart)),
        OutputDetails((usage.get(f"{given}_tokens_details") or {}).get("reasoning_tokens", 0)),
    )
