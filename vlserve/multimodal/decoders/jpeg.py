"""Tells a whole JPEG from one that is cut short. Some cameras leave out only the end mark."""

import io
import re

from PIL import Image

from vlserve.multimodal.jobs import BadMedia

_SCAN, _END = b"\xff\xda", b"\xff\xd9"
# Data to go on with, wherever a scan broke off: also after each of the eight restart marks.
_NOISE = bytes(range(0x25, 0xF0, 7))
_FILLER = _NOISE + b"".join(bytes([0xFF, 0xD0 + mark]) + _NOISE for mark in range(8))
_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7]")  # in a scan, those are data and restart marks


def has_end_mark(data: bytes) -> bool:
    end = data.rfind(_END)
    return end >= 0 and data.find(_SCAN, end) < 0


def with_end_mark(data: bytes) -> bytes:
    """libjpeg makes up whatever is missing, so a picture is whole if more data changes nothing."""
    if has_end_mark(data):
        return data
    data = data.rstrip(b"\xff")
    # At an eighth of the size, most broken uploads are found with little memory.
    for small in (True, False):
        if _decoded(data + _END, small) != _decoded(data + _FILLER + _END, small):
            raise BadMedia("the JPEG file is cut short")
    return data + _END


def without_scan_data(data: bytes) -> bytes:
    """A file that libjpeg refuses exactly if it refuses this one, at a fraction of the cost.

    It fails on tables and markers, and never on a scan's coded data. So where one scan runs to the
    end mark, the data is left out.
    """
    at, marker = 2, b""
    while marker != _SCAN:
        marker, length = data[at : at + 2], int.from_bytes(data[at + 2 : at + 4])
        if not b"\xff\xc0" <= marker <= b"\xff\xfe" or b"\xff\xd0" <= marker <= _END or length < 2:
            return data
        at += 2 + length
    following = _MARKER.search(data, at)
    return data[:at] + _END if following and following[0] == _END else data


def _decoded(data: bytes, small: bool) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        if small:
            image.draft(None, (1, 1))
        return image.tobytes()
