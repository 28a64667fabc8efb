"""The size and orientation at the start of a JPEG XL codestream (ISO/IEC 18181-1)."""

import struct

from vlserve.multimodal.decoders.orientation import upright_header
from vlserve.multimodal.jobs import Header

_SIGNATURE = b"\xff\x0a"
_LONGEST = 12  # bytes, up to the orientation
_RATIOS = (None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def header(data: bytes) -> Header:
    bits = int.from_bytes(_start(data)[len(_SIGNATURE) : _LONGEST], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side(in_eights: int) -> int:
        return 8 * (take(5) + 1) if in_eights else take((9, 13, 18, 30)[take(2)]) + 1

    height = side(in_eights := take(1))
    ratio = _RATIOS[take(3)]
    width = height * ratio[0] // ratio[1] if ratio else side(in_eights)
    has_orientation = not take(1) and take(1)  # not all defaults, and there are extra fields
    return upright_header(width, height, take(3) + 1 if has_orientation else 1)


def _start(data: bytes) -> bytes:
    """The codestream is bare, in one box, or in numbered boxes."""
    if data.startswith(_SIGNATURE):
        return data
    found, at = b"", 0
    while len(found) < _LONGEST:
        length, kind = struct.unpack_from(">I4s", data, at)
        content = at + 8
        if length == 1:
            (length,) = struct.unpack_from(">Q", data, content)
            content += 8
        end = max(at + length, content) if length else len(data)
        if kind in (b"jxlc", b"jxlp"):
            content += 4 if kind == b"jxlp" else 0
            found += data[content : min(end, content + _LONGEST)]
        at = end
    return found
