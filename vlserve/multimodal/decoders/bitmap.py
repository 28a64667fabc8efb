"""BMP files with bit fields. Pillow knows a few layouts of them, and this knows any."""

import struct

from PIL import Image

from vlserve.multimodal.decoders.colour import to_8_bits
from vlserve.multimodal.jobs import Header

_BIT_FIELDS, _ALPHA_BIT_FIELDS = 3, 6
_WITH_ALPHA_MASK = 56  # the shortest header that has one


def has_fields(data: bytes) -> bool:
    size, bits, compression = struct.unpack_from("<I10xHI", data, 14)
    return size >= 40 and bits in (16, 32) and compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS)


def header(data: bytes) -> Header:
    width, height = struct.unpack_from("<Ii", data, 18)
    return Header(width, abs(height))


def decode(data: bytes) -> Image.Image:
    import numpy as np

    start, size, width, height, bits, compression = struct.unpack_from("<IIIi2xHI", data, 10)
    masks = struct.unpack_from("<4I", data, 54)
    has_alpha = masks[3] and (size >= _WITH_ALPHA_MASK or compression == _ALPHA_BIT_FIELDS)
    stride = width + (width % 2 if bits == 16 else 0)  # a row is whole words
    pixels = np.frombuffer(data, f"<u{bits // 8}", stride * abs(height), start)
    pixels = pixels.reshape(-1, stride)[:: -1 if height > 0 else 1, :width]
    bands = []
    for mask in masks[: 4 if has_alpha else 3]:
        depth = min(mask.bit_count(), 16)
        bands.append(to_8_bits((pixels & mask) >> (mask.bit_length() - depth), depth or 1))
    image = Image.fromarray(np.stack(bands, -1))
    image.format = "BMP"
    return image
