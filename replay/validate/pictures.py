"""The images that checks send, drawn here so that what a viewer would show is known."""

import base64
import io
import random
import struct
import zlib
from typing import Any

from PIL import Image, ImageDraw

from replay.images import encode, image_part

Colour = tuple[int, int, int]
RED, GREEN, BLUE = (220, 20, 20), (20, 170, 40), (20, 40, 220)
YELLOW, PURPLE = (240, 220, 20), (130, 20, 160)
WHITE, GREY, BLACK = (255, 255, 255), (120, 120, 120), (0, 0, 0)
SIZE = (256, 192)
WIDE = (2048, 512)  # few tiles at full detail, yet more pixels than low detail keeps


def bands(*colours: Colour, size: tuple[int, int] = SIZE) -> Image.Image:
    """Stripes, from top to bottom."""
    column = Image.new("RGB", (1, len(colours)))
    column.putdata(colours)
    return column.resize(size, Image.Resampling.NEAREST)


def flag() -> Image.Image:
    return bands(RED, GREEN, BLUE)


def other_flag() -> Image.Image:
    return bands(YELLOW, BLACK, PURPLE)


def disc(background: Colour) -> Image.Image:
    image = Image.new("RGB", SIZE, background)
    ImageDraw.Draw(image).ellipse((88, 56, 168, 136), GREY)
    return image


def unseen(image: Image.Image) -> Image.Image:
    """The same to the eye and to a model, and new to every cache."""
    corner = image.crop((0, 0, 6, 6))
    nudged = bytes(value ^ random.getrandbits(2) for value in corner.tobytes())
    copy = image.copy()
    copy.paste(Image.frombytes("RGB", corner.size, nudged))
    return copy


def decode(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")


def part(image: Image.Image | bytes, kind: str = "png", detail: str = "low") -> dict[str, Any]:
    data = image if isinstance(image, bytes) else encode(image)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"
    return image_part(url, detail)


def declaring(width: int, height: int) -> bytes:
    """A PNG whose header claims this size. It holds one pixel, so decoding it fills no memory."""
    png = encode(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
