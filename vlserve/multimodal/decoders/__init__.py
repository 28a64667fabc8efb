"""Reads files as a viewer shows them. A server runs this code in its workers only."""

import io
import mmap
import warnings
from pathlib import Path
from typing import BinaryIO, Protocol, cast

from PIL import Image, PngImagePlugin

from vlserve.multimodal import formats, limits
from vlserve.multimodal.jobs import Header


class Document(Protocol):
    """A file of pages, counted from 0. Most images are a document of one page."""

    paged: bool  # a message about it should name the page
    given: bytes | None = None  # the file, where `plain_file` may return it

    def __len__(self) -> int: ...

    def header(self, index: int) -> Header:
        """Reads no pixels."""

    def render(self, index: int) -> Image.Image:
        """Upright, in 8-bit sRGB, laid on white. At its header's size, its pixels are square."""

    def text(self, index: int) -> str:
        """What the file says that the page reads, with white space folded."""
        return ""

    def plain_file(self) -> bytes | None:
        """The file, if it is a JPEG or a PNG that even a careless reader gets right.

        A damaged one raises, as in `render`.
        """
        return None


def configure() -> None:
    """Pillow's own check runs inside `open`, before a format allocates for the declared size."""
    Image.MAX_IMAGE_PIXELS = limits.IMAGE_PIXELS // 2  # it raises at twice this
    PngImagePlugin.MAX_TEXT_CHUNK = limits.PROFILE_BYTES
    warnings.simplefilter("ignore")
    Image.preinit()


def open_document(source: bytes | Path, dpi: float = limits.DPI) -> Document:
    """Only the decoder that the first bytes name is loaded and tried.

    Of a PDF or a TIFF on disk, only the parts that are needed are read.
    """
    file: BinaryIO = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
    media_type = formats.document_type(file.read(formats.SIGNATURE_BYTES))
    file.seek(0)
    if media_type not in (formats.PDF, formats.TIFF):
        from vlserve.multimodal.decoders.images import open_image

        with file:
            return open_image(file.read(), media_type)
    if isinstance(source, Path):
        source = cast(bytes, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if media_type == formats.PDF:
        from vlserve.multimodal.decoders.pdf import Pdf

        return Pdf(file, source, dpi)
    from vlserve.multimodal.decoders.tiff import Tiff

    return Tiff(file, source)
