"""A file's bytes from a data URL, bare base64 or a `file:` URL."""

import asyncio
import binascii
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import pybase64

from vlserve.multimodal.allowance import TooLarge
from vlserve.multimodal.jobs import BadMedia

# Decoding holds the GIL, so in a thread it would delay each step of the event loop. It runs on the
# loop instead, a slice at a time.
_SLICE = 1 << 18
_AT_ONCE = 1 << 22  # characters of well-formed base64 that take no longer than such a slice
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DATA_PREFIX = re.compile(r"\s{0,64}data:([^,]{0,256}),", re.IGNORECASE)
_SCHEME = re.compile(r"\s{0,64}([a-z][a-z0-9+.-]{0,15}):", re.IGNORECASE)


def scheme(url: str) -> str:
    """Empty for bare base64."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


async def decode_inline(url: str) -> bytes:
    """Takes base64 that is unpadded, wrapped in lines, URL-safe or percent-encoded."""
    start, is_base64 = 0, True
    if prefix := _DATA_PREFIX.match(url):
        prefix = _DATA_PREFIX.match(url, prefix.end()) or prefix  # some clients add it twice
        start, is_base64 = prefix.end(), prefix[1].strip().lower().endswith("base64")
    elif scheme(url):
        raise BadMedia("a data URL has the form data:image/png;base64,DATA")
    if is_base64 and len(url) <= _AT_ONCE:
        with suppress(ValueError):
            return pybase64.b64decode(url[start:], validate=True)
    try:
        slices = _unquoted_slices(url, start)
        # Sized up front, because growing would copy it all in one step.
        output = io.BytesIO(bytes(len(url) * 3 // 4 if is_base64 else len(url)))
        for piece in _from_base64(slices) if is_base64 else slices:
            output.write(piece)
            await asyncio.sleep(0)
        output.truncate()
        return output.getvalue()
    except ValueError as error:
        if url.startswith(("b'", 'b"'), start):
            raise BadMedia("the base64 is a Python bytes literal: call .decode() on it") from None
        if start:
            raise BadMedia(f"the data URL is cut short or is not valid base64 ({error})") from None
        raise BadMedia(
            "the url is not a data, http, https or file URL, nor base64; "
            "send a file of your own as a data URL"
        ) from None


def _unquoted_slices(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + _SLICE
        if end < len(url) and (split_escape := url.find("%", end - 2, end)) >= 0:
            end = split_escape
        yield unquote_to_bytes(url[start:end].encode(errors="replace"))
        start = end


def _from_base64(slices: Iterator[bytes]) -> Iterator[bytes]:
    held = b""
    padded = False
    for piece in slices:
        piece = piece.translate(_URL_SAFE, b" \t\r\n")
        digits = piece.rstrip(b"=")
        if padded and digits:
            raise ValueError("data after the padding")
        padded = padded or len(digits) < len(piece)
        held += digits
        whole = len(held) - len(held) % 4
        yield binascii.a2b_base64(held[:whole], strict_mode=True)
        held = held[whole:]
    yield binascii.a2b_base64(held + b"=" * (-len(held) % 4), strict_mode=True)


def read_local(url: str, root: Path | None, limit: int) -> bytes:
    """`root` has its links resolved. The reply never tells whether a file outside it exists."""
    if root is None:
        raise BadMedia("file URLs need the server's --allowed-local-media-path")
    try:
        parts = urlsplit(url.strip())
        path = Path(os.path.realpath(unquote(parts.path, errors="surrogateescape")))
    except ValueError:
        raise BadMedia("the file URL is not valid") from None
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
        raise BadMedia("a file URL has the form file:///absolute/path")
    if not path.is_relative_to(root):
        raise BadMedia("the file is outside the server's --allowed-local-media-path")
    try:
        # Not blocking, because opening a named pipe would wait for its writer.
        with open(path, "rb", opener=_open_plainly) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise BadMedia("the file URL does not name a regular file")
            if status.st_size > limit:
                raise TooLarge
            return file.read(status.st_size)
    except OSError as error:
        raise BadMedia(f"the file cannot be read: {error.strerror}") from None


def _open_plainly(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
