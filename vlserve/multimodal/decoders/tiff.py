"""The pages of a TIFF. tifffile reads its structure and plain samples, and libtiff the rest."""

import struct
import zlib
from contextlib import suppress
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from vlserve.multimodal import limits
from vlserve.multimodal.decoders import Document
from vlserve.multimodal.decoders.colour import flattened, to_8_bits, to_srgb
from vlserve.multimodal.decoders.orientation import known, upright, upright_header
from vlserve.multimodal.jobs import BadMedia, Header

_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.ICCLAB: "LAB",
}
# libtiff knows how old scanners and fax lines get these wrong.
_FOR_LIBTIFF = {
    COMPRESSION.CCITTRLE,
    COMPRESSION.CCITTFAX3,
    COMPRESSION.CCITTFAX4,
    COMPRESSION.OJPEG,
}


class Tiff(Document):
    def __init__(self, file: BinaryIO, data: bytes) -> None:
        """Both are the same file: each library takes one form."""
        self._data = data
        directories = _directories(tifffile.TiffFile(file), data)
        self._pages = [d for d in directories if not (d.is_reduced or d.is_mask)] or directories[:1]
        self.paged = len(self._pages) > 1

    def __len__(self) -> int:
        return len(self._pages)

    def header(self, index: int) -> Header:
        page = self._pages[index]
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        # Writers get the length of plain samples wrong, and readers work it out for themselves.
        if page.compression != COMPRESSION.NONE and max(ends, default=0) > len(self._data):
            raise BadMedia("the TIFF file is cut short")
        return upright_header(*_with_square_pixels(page), _orientation(page))

    def render(self, index: int) -> Image.Image:
        page = self._pages[index]
        if "PhotometricInterpretation" not in page.tags:  # libtiff's guess
            colour = page.samplesperpixel >= 3
            page.photometric = PHOTOMETRIC.RGB if colour else PHOTOMETRIC.MINISBLACK
        if mode := _mode(page):
            try:
                return upright(_from_samples(page, mode), _orientation(page))
            except imagecodecs.DeflateError:
                # Some writers overfill the last strip. libtiff takes that, but damage as well.
                for start, length in zip(page.dataoffsets, page.databytecounts, strict=True):
                    zlib.decompress(self._data[start : start + length])
        return upright(_from_libtiff(self._data, page), _orientation(page))


def _directories(file: tifffile.TiffFile, data: bytes) -> list[TiffPage]:
    """tifffile stops at a broken link without a word, which would lose the pages after it."""
    found: dict[int, TiffPage] = {}
    for page in file.pages:
        if page.offset in found:
            return list(found.values())
        found[page.offset] = page.aspage()
        if len(found) > limits.DOCUMENT_PAGES:
            raise BadMedia(limits.TOO_MANY_PAGES)
    link = file.pages.next_page_offset
    if (
        not found
        or link is None
        or any(data[link : link + struct.calcsize(file.tiff.offsetformat)])
    ):
        place = f" after page {len(found)}" if found else ""
        raise BadMedia(f"the TIFF file is cut short or damaged{place}")
    return list(found.values())


def _orientation(page: TiffPage) -> int:
    return known(page.tags.valueof("Orientation"))


def _with_square_pixels(page: TiffPage) -> tuple[int, int]:
    """A fax has about half as many lines to the inch as dots."""
    width, height = page.imagewidth, page.imagelength
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        (x, per_x), (y, per_y) = page.tags["XResolution"].value, page.tags["YResolution"].value
        ratio = (x / per_x) / (y / per_y)
        if 1.1 < ratio <= 4:
            return width, round(height * ratio)
        if 1.1 < 1 / ratio <= 4:
            return round(width / ratio), height
    return width, height


def _mode(page: TiffPage) -> str | None:
    """Pillow's name for the samples that tifffile gives. None if libtiff must read the page."""
    if page.compression in _FOR_LIBTIFF or page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return None
    if (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG):
        # The codec converts the colours only if one stream holds all three and nothing else.
        return "RGB" if page.shaped[-1] == 3 else "YCbCr"
    return _MODES.get(page.photometric)


def _from_libtiff(data: bytes, page: TiffPage) -> Image.Image:
    try:
        pixels = imagecodecs.tiff_decode(data, page.index, asrgb=True)
    except (imagecodecs.TiffError, ValueError):
        kinds = (getattr(value, "name", value) for value in (page.photometric, page.compression))
        raise BadMedia(
            "the TIFF file is damaged or of an unsupported kind "
            "(photometric {}, compression {})".format(*kinds)
        ) from None
    image = Image.frombuffer("RGBa", pixels.shape[1::-1], pixels, "raw", "RGBa", 0, 1)
    image = image.convert("RGBA" if page.extrasamples else "RGB")
    # libtiff does an orientation's flips and not its turn, so the flips are undone.
    image = upright(image, (_orientation(page) - 1) % 4 + 1)
    image.info["icc_profile"] = page.iccprofile
    return to_srgb(image)


def _from_samples(page: TiffPage, mode: str) -> Image.Image:
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    bands = Image.getmodebands(mode)
    if samples.shape[-1] < bands:
        raise BadMedia(f"the TIFF file has {samples.shape[-1]} samples a pixel, too few for {mode}")
    colour = _colour(page, samples[..., :bands])
    # Writers that leave the tag out mean a sample after RGB to be alpha.
    extra = page.extrasamples[0] if page.extrasamples else int(mode == "RGB") * 2
    alpha = None
    if samples.shape[-1] > bands and extra != EXTRASAMPLE.UNSPECIFIED:
        opacity = to_8_bits(samples[..., bands], _bits(page))
        alpha = Image.fromarray(opacity)
        if extra == EXTRASAMPLE.ASSOCALPHA:
            straight = colour.astype(np.uint16) * 255 // np.maximum(opacity, 1)[..., None]
            colour = straight.clip(0, 255).astype(np.uint8)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colour = 255 - colour
    image = Image.frombytes("RGB" if mode == "P" else mode, colour.shape[1::-1], colour.tobytes())
    return flattened(image, alpha, {"icc_profile": page.iccprofile})


def _bits(page: TiffPage) -> int:
    """tifffile widens samples of unequal sizes, as in RGB565, to bytes."""
    return page.bitspersample if isinstance(page.bitspersample, int) else 8


def _colour(page: TiffPage, samples: NDArray[Any]) -> NDArray[np.uint8]:
    """[height, width, bands], at 8 bits."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).reshape(3, -1).T
        palette = palette >> 8 if palette.max() > 255 else palette  # some writers store bytes
        return palette.astype(np.uint8).take(samples[..., 0], axis=0, mode="clip")
    # Viewers read signed bytes as unsigned, and Lab's a and b stay in two's complement.
    if samples.dtype.kind == "i" and (samples.itemsize == 1 or _mode(page) == "LAB"):
        samples = samples.view(f"u{samples.itemsize}")
    if samples.dtype == np.uint16 and samples.shape[-1] > 1 and _bits(page) == 16:
        colour: NDArray[np.uint8] = (samples >> 8).astype(np.uint8)  # as Pillow has it
    else:
        colour = to_8_bits(samples, _bits(page))
    if page.photometric == PHOTOMETRIC.ICCLAB:
        return colour ^ np.array([0, 128, 128], np.uint8)
    return colour
