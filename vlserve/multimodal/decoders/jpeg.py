"""Tells a JPEG that lacks only its end mark, as some cameras write them, from one cut short."""

import io

from PIL import Image

from vlserve.multimodal.jobs import BadMedia

_SCAN, _END = b"\xff\xda", b"\xff\xd9"
# Data to go on with, wherever a scan broke off: also after each of the eight restart marks.
_NOISE = bytes(range(0x25, 0xF0, 7))
_FILLER = _NOISE + b"".join(bytes([0xFF, 0xD0 + mark]) + _NOISE for mark in range(8))


def has_end_mark(data: bytes) -> bool:
    return data.rfind(_END) > data.rfind(_SCAN)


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


def _decoded(data: bytes, small: bool) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        if small:
            image.draft(None, (1, 1))
        return image.tobytes()
