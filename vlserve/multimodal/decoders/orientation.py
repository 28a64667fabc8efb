"""The eight ways to store a picture, by their EXIF numbers."""

from PIL import Image

from vlserve.multimodal.jobs import Header

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def known(value: object) -> int:
    """Viewers ignore any other value."""
    return value if isinstance(value, int) and value in _UPRIGHT else 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def upright_header(width: int, height: int, orientation: int) -> Header:
    return Header(height, width) if orientation >= 5 else Header(width, height)
