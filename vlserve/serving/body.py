"""From a request's bytes to a typed value, at a bounded cost."""

import asyncio
import codecs
import io
import re
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from vlserve.config import Settings
from vlserve.errors import ApiError, invalid, queue_full

MAX_DEPTH = 64
MAX_VALUES = 500_000
MAX_ESCAPES = 8_000_000
# One emoji makes Python store four bytes for each character of its string. Images are ASCII.
MAX_TEXT_BYTES = 16 << 20

T = TypeVar("T")
Body = bytes | AsyncIterable[bytes]

_SLICE = 1 << 17
_LARGE = 1 << 20
_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(set(range(256)) - set(_STEP))
_WIDE_ESCAPE = re.compile(rb"\\u(?:[^0]|0[^0])")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_HALF_CHARACTER = re.compile(
    rb"\\u(?:d[89ab]\w\w(?!\\ud[c-f])|d[c-f](?<!\\ud[89ab]\w\w\\ud[c-f])\w\w)", re.IGNORECASE
)


def too_large(limit: int) -> ApiError:
    return ApiError(413, "request_too_large", f"The request body is over {limit} bytes, the limit.")


class BodyReader:
    """Counts bytes towards overload as they come, since a declared length may be a lie."""

    def __init__(self, settings: Settings, held: Callable[[], int]) -> None:
        """`held` gives the bytes of the requests that have been read and are still open."""
        self._settings = settings
        self._held = held
        self.reading = 0

    async def read(self, body: Body) -> bytes:
        limit = self._settings.max_request_bytes
        if isinstance(body, bytes):
            if len(body) > limit:
                raise too_large(limit)
            return body
        buffer = io.BytesIO()
        try:
            async for chunk in body:
                size = buffer.tell() + len(chunk)
                others = self._held() + self.reading - buffer.tell()
                if size > limit:
                    raise too_large(limit)
                if others and others + size > (most := self._settings.max_queued_bytes):
                    raise queue_full(f"{most} bytes (--max-queued-bytes)")
                self.reading += buffer.write(chunk)
            return buffer.getvalue()
        finally:
            self.reading -= buffer.tell()
            buffer.close()  # or an error's traceback would keep it


async def parse(data: bytes | bytearray) -> dict[str, Any]:
    """Decode a JSON object.

    Decoding holds the interpreter, and can take a hundred times the time and memory for one body
    that it takes for another of the same size. So a body is surveyed first, a slice at a time, with
    the event loop running in between.
    """
    survey = _Survey()
    for start in range(0, len(data), _SLICE):
        if start:
            await asyncio.sleep(0)
        survey.add(data[start : start + _SLICE])
    if len(data) <= _LARGE:
        return _decode(data)
    async with _turns.turn():
        return _decode(data)


class _Turns:
    """Keeps large decodes apart. Back to back, they would stop the loop for their sum."""

    GAP_SECONDS = 0.02

    def __init__(self) -> None:
        self._next = 0.0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """The block must not await."""
        while (wait := self._next - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        began = time.monotonic()
        try:
            yield
        finally:
            now = time.monotonic()
            self._next = now + min(now - began, self.GAP_SECONDS)


_turns = _Turns()


class _Survey:
    """Refuses a document as soon as it passes a limit. It need not be valid."""

    def __init__(self) -> None:
        self._depth = self._values = self._escapes = self._text = 0
        self._escape = b""  # a backslash that ended the last slice
        self._inside = 0  # 1 within a string
        self._length, self._wide = 0, False  # of that string, so far

    def add(self, piece: bytes | bytearray) -> None:
        piece = self._escape + piece
        if b"\\" in piece:
            self._escapes += piece.count(b"\\")
            _limit(self._escapes, MAX_ESCAPES, "backslashes")
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"') if b'"' in piece else [piece]
        self._add_structure(b'"'.join(parts[self._inside :: 2]))
        for number, string in enumerate(parts[1 - self._inside :: 2]):
            if number or not self._inside:
                self._text += self._length * self._wide
                self._length, self._wide = 0, False
            self._length += len(string)
            self._wide = self._wide or not string.isascii() or _has_wide_escape(string)
        _limit(self._text + self._length * self._wide, MAX_TEXT_BYTES, "bytes of non-ASCII text")
        self._inside = (self._inside + len(parts) - 1) % 2

    def _add_structure(self, skeleton: bytes) -> None:
        """In `skeleton`, each string is one quote."""
        brackets = skeleton.translate(None, _NOT_BRACKETS)
        # Commas alone would miss nested containers, and strings in what is not valid JSON.
        self._values += skeleton.count(b",") + len(brackets) // 2 + skeleton.count(b'"') // 4
        _limit(self._values, MAX_VALUES, "JSON values")
        depths = list(accumulate(map(_STEP.__getitem__, brackets), initial=self._depth))
        _limit(max(depths), MAX_DEPTH, "levels of nesting")
        self._depth = depths[-1]


def _has_wide_escape(string: bytes) -> bool:
    return b"\\" in string and _WIDE_ESCAPE.search(string) is not None


def _limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise invalid(f"The body has over {limit} {what}, the limit.")


def _decode(data: bytes | bytearray) -> dict[str, Any]:
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    try:
        body = msgspec.json.decode(memoryview(data)[start:])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if mended := _with_whole_characters(data):
            return _decode(mended)
        cause = str(error).removeprefix("JSON is malformed: ").partition(" - at ")[0]
        at = re.search(r"\(byte (\d+)\)", cause)
        if not data:
            cause = "it is empty"
        elif at and data.startswith((b"NaN", b"Infinity"), start + int(at[1])):
            cause = f"NaN and Infinity are not numbers in JSON {at[0]}"
        raise invalid(f"The body is not valid JSON: {cause}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise invalid("The body must be a JSON object.", code="invalid_json")
    return body


def _with_whole_characters(data: bytes | bytearray) -> bytes | None:
    """With U+FFFD for each half of a character, if there is one. Cut UTF-16 has them."""
    if not _SURROGATE.search(data):
        return None
    # After this, every backslash starts an escape.
    mended, count = _HALF_CHARACTER.subn(rb"\\ufffd", data.replace(b"\\\\", rb"\u005c"))
    return mended if count else None


def convert(body: dict[str, Any], kind: type[T], at: str = "") -> T:
    """Check a body, or its part `at`. Null means absent, and a number may come as a string."""
    try:
        present = {name: value for name, value in body.items() if value is not None}
        return msgspec.convert(present, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, where = str(error).partition(" - at ")
        path = (at + where.rpartition("`$")[2]).strip("`.").replace("[...]", "")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", cause):
            path = f"{path}.{missing[1]}".lstrip(".")
            raise invalid(f"{path} is required.", path, "missing_required_parameter") from None
        raise invalid(f"Invalid {path}: {cause[:200]}.", path or None) from None
