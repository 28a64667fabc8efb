"""Leaves Pillow only those chunks of a PNG that bear on the picture."""

import struct
from collections.abc import Iterator

from vlserve.multimodal.jobs import BadMedia

_SIGNATURE = 8
_KEPT = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"gAMA", b"sRGB", b"iCCP", b"eXIf"}
_OLD_EXIF = b"Raw profile type exif\0"  # a text chunk's keyword, from before there was eXIf


def without_extras(data: bytes) -> bytes:
    """Pillow inflates all text, and refuses a file that has much of it."""
    kept: list[tuple[bytes, memoryview]] = []
    for kind, chunk in _chunks(data):
        if kind in _KEPT or chunk[8 : 8 + len(_OLD_EXIF)] == _OLD_EXIF:
            kept.append((kind, chunk))
    # An orientation may follow the pixels, and is needed before they are read.
    kept.sort(key=lambda item: item[0] in (b"IDAT", b"IEND"))
    return b"".join([data[:_SIGNATURE], *(chunk for _, chunk in kept)])


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's kind, and the whole of it."""
    start, kind = _SIGNATURE, b""
    while start + 8 <= len(data) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + length + 12
        if kind == b"IDAT" and end - 4 > len(data):
            raise BadMedia("the PNG file is cut short")  # without the memory of decoding it
        if not kind.isalpha() or (kind != b"IDAT" and end > len(data)):
            return
        yield kind, memoryview(data)[start:end]
        start = end
