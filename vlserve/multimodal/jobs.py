"""What the front end asks of an image worker, and what comes back.

A new worker says `Done` once it is ready.
A job is one message followed by the file's bytes. Its answer is any number of `Piece` messages,
then a `Header`, `Done` or `Refused`.
"""

from msgspec import Struct

from vlserve.types import Pixels

Shape = tuple[int, int]  # width, height


class Header(Struct, frozen=True, tag=True):
    """The size as a viewer shows it: upright, with square pixels."""

    width: int
    height: int
    frames: int = 1
    fps: float = 0.0


class Recipe(Struct, frozen=True, kw_only=True):
    """How a decoded picture becomes inputs of the vision tower."""

    sizes: tuple[Shape, ...]  # resized to each in turn
    resample: int  # Pillow's filter
    canvas: Shape | None = None  # then centred on white of this size
    tile: int | None = None  # then cut into squares, followed by the whole as one square


class ProbeImage(Struct, frozen=True, tag=True):
    pass


class ProbeVideo(Struct, frozen=True, tag=True):
    pass


class DecodeImage(Struct, frozen=True, tag=True):
    recipe: Recipe


class DecodeVideo(Struct, frozen=True, tag=True):
    recipe: Recipe
    indices: tuple[int, ...]  # of the frames wanted, in order; one may repeat


class Piece(Struct, frozen=True, tag=True):
    """One tile, image or frame."""

    pixels: Pixels


class Done(Struct, frozen=True, tag=True):
    pass


class Refused(Struct, frozen=True, tag=True):
    reason: str


Job = ProbeImage | ProbeVideo | DecodeImage | DecodeVideo
Reply = Piece | Header | Done | Refused


class BadMedia(Exception):
    """A file cannot be had or used. The message is for the client, who also learns which part."""
