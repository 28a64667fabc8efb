"""Files of one picture, through Pillow. An animation gives its first frame."""

import importlib
import io
import re
from contextlib import suppress

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from vlserve.multimodal import limits
from vlserve.multimodal.decoders import Document, bitmap, jpeg, jpeg_xl, png
from vlserve.multimodal.decoders.colour import is_srgb, to_srgb
from vlserve.multimodal.decoders.orientation import known, upright, upright_header
from vlserve.multimodal.jobs import BadMedia, Header

_PLUGINS = {  # Pillow's name for the format, and the module that registers it
    "image/jpeg": ("JPEG", "PIL.JpegImagePlugin"),
    "image/png": ("PNG", "PIL.PngImagePlugin"),
    "image/webp": ("WEBP", "PIL.WebPImagePlugin"),
    "image/gif": ("GIF", "PIL.GifImagePlugin"),
    "image/bmp": ("BMP", "PIL.BmpImagePlugin"),
    "image/avif": ("AVIF", "PIL.AvifImagePlugin"),
    "image/heic": ("HEIF", "pillow_heif.HeifImagePlugin"),
    "image/jp2": ("JPEG2000", "PIL.Jpeg2KImagePlugin"),
    "image/jxl": ("JXL", "pillow_jxl"),
}
_PLAIN_MODES = ("RGB", "RGBA", "L", "P")
_EXTRAS = 1 << 17  # bytes of metadata
_XMP_TURN = re.compile(rb"tiff:Orientation(=.|>)[2-8]")  # viewers ignore it, and Pillow does not


class Still(Document):
    paged = False

    def __init__(self, data: bytes, media_type: str) -> None:
        self.given: bytes = data
        self._data = png.without_extras(data) if media_type == "image/png" else data
        self._format, plugin = _PLUGINS[media_type]
        try:
            importlib.import_module(plugin)
        except ModuleNotFoundError:
            raise BadMedia("JPEG XL needs a decoder: pip install 'vlserve[jxl]'") from None

    def __len__(self) -> int:
        return 1

    def header(self, index: int) -> Header:
        with self._open(self._data) as file:
            return upright_header(*file.size, _orientation(file))

    def render(self, index: int) -> Image.Image:
        file = self._open(jpeg.with_end_mark(self._data) if self._format == "JPEG" else self._data)
        orientation = _orientation(file)
        return upright(to_srgb(file), orientation)

    def plain_file(self) -> bytes | None:
        if self._format not in ("JPEG", "PNG") or _XMP_TURN.search(self.given, 0, _EXTRAS):
            return None
        if self._format == "JPEG" and not jpeg.has_end_mark(self._data):
            return None
        brief = jpeg.without_scan_data(self._data) if self._format == "JPEG" else self._data
        with self._open(brief) as file:
            if file.mode not in _PLAIN_MODES or _orientation(file) != 1 or not is_srgb(file.info):
                return None
            file.draft("L", (1, 1))  # a JPEG's pixels are not needed
            file.load()
            if file.has_transparency_data and (file.mode != "RGBA" or not _opaque(file)):
                return None
        # Other readers refuse a PNG for much text, and may take any frame of an animation.
        modest = len(self.given) - len(self._data) < _EXTRAS
        return self.given if modest and b"acTL" not in self.given[:_EXTRAS] else self._data

    def _open(self, data: bytes) -> ImageFile.ImageFile:
        try:
            return Image.open(io.BytesIO(data), formats=[self._format])
        except Image.DecompressionBombError:
            raise BadMedia(limits.TOO_MANY_PIXELS) from None
        except UnidentifiedImageError:
            raise BadMedia(
                f"the {self._format} file is cut short, damaged or of an unsupported kind"
            ) from None


class _JpegXl(Still):
    """Its plugin decodes a file as it opens it."""

    def header(self, index: int) -> Header:
        return jpeg_xl.header(self._data)


class _Bitmap(Still):
    def __init__(self, data: bytes, media_type: str) -> None:
        super().__init__(data, media_type)
        self._beyond_pillow = False
        try:
            self._open(data)
        except OSError as error:
            if not bitmap.has_fields(data):
                raise BadMedia(
                    f"the BMP file is cut short or of an unsupported kind: {error}"
                ) from None
            self._beyond_pillow = True

    def header(self, index: int) -> Header:
        return bitmap.header(self._data) if self._beyond_pillow else super().header(index)

    def render(self, index: int) -> Image.Image:
        return to_srgb(bitmap.decode(self._data)) if self._beyond_pillow else super().render(index)


def open_image(data: bytes, media_type: str) -> Still:
    return {"image/jxl": _JpegXl, "image/bmp": _Bitmap}.get(media_type, Still)(data, media_type)


def _opaque(image: Image.Image) -> bool:
    return image.getchannel("A").getextrema() == (255, 255)


def _orientation(file: Image.Image) -> int:
    """The turn that is left to do. Viewers go by EXIF, and not by XMP's copy of it."""
    if file.format == "HEIF" or (file.format == "JXL" and not getattr(file, "jpeg", False)):
        return 1  # the decoder has done it
    file.info.pop("xmp", None)
    # Damaged metadata does not stop a viewer. `getexif` of a PNG would decode the pixels, and
    # that of a JPEG may already hold what XMP says.
    with suppress(Exception):
        metadata = Image.Image()
        metadata.info = file.info
        return known(metadata.getexif().get(ExifTags.Base.Orientation))
    return 1
