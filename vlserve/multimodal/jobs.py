"""What the front end asks of an image worker, and what comes back.

A new worker says `Done` once it is ready.
A job is one message followed by the file's bytes. Its answer is any number of `Piece` messages,
then one of the other replies.
"""

from msgspec import Struct

from vlserve.multimodal import limits
from vlserve.types import Grid, Pixels

Shape = tuple[int, int]  # width, height
Ranges = tuple[tuple[int, int | None], ...]  # first and last page, from 1; None is the file's last
EVERY_PAGE: Ranges = ((1, None),)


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


class Source(Struct, frozen=True):
    """How to open an image or a document.

    A worker keeps one that has a `name` open until its next job, so that the file is not sent and
    parsed again for each page.
    """

    dpi: float = limits.DPI
    name: bytes = b""  # a hash of the file, or its path if `on_disk`
    on_disk: bool = False  # no bytes are sent


class ProbeImage(Struct, frozen=True, tag=True):
    pages: Ranges = EVERY_PAGE
    source: Source = Source()
    check_plain: bool = False  # sets `Pages.plain`, which takes more than the header


class DecodeImage(Struct, frozen=True, tag=True):
    recipe: Recipe
    grid: Grid | None = None  # if each piece is a span of this grid, the worker hashes it
    page: int = 1
    source: Source = Source()


class ExportImage(Struct, frozen=True, tag=True):
    page: int = 1
    source: Source = Source()
    max_pixels: int = limits.IMAGE_PIXELS  # a larger page is scaled down
    echo: bool = True  # if not, a file that is plain already comes back empty


class ProbeVideo(Struct, frozen=True, tag=True):
    pass


class DecodeVideo(Struct, frozen=True, tag=True):
    recipe: Recipe
    indices: tuple[int, ...]  # of the frames wanted, in order; one may repeat


class Pages(Struct, frozen=True, tag=True):
    count: int  # in the whole file
    headers: dict[int, Header]  # of those asked for, by number
    plain: bool = False  # it was checked, and `ExportImage` would give the file itself


class Piece(Struct, frozen=True, tag=True):
    """One tile, image or frame."""

    pixels: Pixels
    digest: str = ""


class Picture(Struct, frozen=True, tag=True):
    """A page as a file that any program reads as a viewer shows it: a plain JPEG or PNG."""

    data: bytes
    text: str  # its text layer


class Done(Struct, frozen=True, tag=True):
    text: str = ""  # the decoded page's text layer


class Refused(Struct, frozen=True, tag=True):
    reason: str


ImageJob = ProbeImage | DecodeImage | ExportImage
Job = ImageJob | ProbeVideo | DecodeVideo
Final = Header | Pages | Picture | Done | Refused
Reply = Piece | Final


def kept_open(job: Job) -> Source | None:
    return job.source if isinstance(job, ImageJob) and job.source.name else None


class BadMedia(Exception):
    """A file cannot be had or used. The message is for the client, who also learns which part."""
