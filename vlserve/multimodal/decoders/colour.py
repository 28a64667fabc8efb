"""Any of Pillow's modes, bit depths, profiles and kinds of transparency, to 8-bit sRGB on white."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageFile

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.ImageCms import ImageCmsProfile

_DEEP = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_GREY = ("1", "L", "LA", "La")
_SRGB_GAMMA = 1 / 2.2


def to_srgb(file: Image.Image) -> Image.Image:
    """Decodes `file`. A plain RGB image is returned untouched."""
    _scale_transparent_colour(file)
    file.load()
    image = _shallow(file) if file.mode in _DEEP else file
    alpha = None
    if image.has_transparency_data:
        base = "L" if image.mode in _GREY else "RGB"
        image = _in_mode(image, base + "A")
        alpha, image = image.getchannel("A"), image.convert(base)
        if file.format == "BMP" and alpha.getbbox() is None:
            alpha = None  # many programs leave a bitmap's fourth byte at zero
    return flattened(image, alpha, file.info)


def flattened(
    image: Image.Image, alpha: Image.Image | None, info: Mapping[Any, Any]
) -> Image.Image:
    """`info` may hold a profile or a gamma, by Pillow's names."""
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if image.mode in _GREY else "RGB")
    image = _in_mode(_colour_managed(image, info), "RGB")
    if alpha is not None:
        image.paste("white", mask=alpha.point(lambda value: 255 - value))
    return image


def to_8_bits(samples: "NDArray[Any]", bits: int) -> "NDArray[Any]":
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    import numpy as np

    if samples.dtype == np.uint8 and bits == 8:
        return samples
    if bits == 1:
        return samples.astype(np.uint8) * np.uint8(255)
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if samples.dtype.kind == "u" and bits <= 16:
        low, high = 0, 2**bits - 1
    elif low >= 0 and high <= 255:  # other types have no set range: try the two usual ones
        low, high = 0, 1 if samples.dtype.kind == "f" and high <= 1 else 255
    values -= low
    values *= 255 / ((high - low) or 1)
    return np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _scale_transparent_colour(file: Image.Image) -> None:
    """Pillow brings a PNG's samples to 8 bits, but leaves its transparent colour as stored."""
    colour = file.info.get("transparency")
    if not isinstance(file, ImageFile.ImageFile) or colour is None or not file.tile:
        return
    stored = file.tile[0].args
    if stored == "RGB;16B":
        file.info["transparency"] = tuple(sample >> 8 for sample in colour)
    elif stored in ("L;2", "L;4"):
        top = 3 if stored == "L;2" else 15
        file.info["transparency"] = (colour & top) * 255 // top


def _shallow(image: Image.Image) -> Image.Image:
    import numpy as np

    samples = np.asarray(image)
    grey = to_8_bits(samples, 8 * samples.itemsize)
    if (transparent := image.info.get("transparency")) is not None:
        grey[samples == transparent] = 255
    return Image.fromarray(grey)


def is_srgb(info: Mapping[Any, Any]) -> bool:
    """Whether a reader that ignores the profile and the gamma gets the right colours."""
    return _foreign_profile(info) is None and _foreign_gamma(info) is None


def _colour_managed(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """A profile that is damaged, or made for another mode, is ignored, as viewers do."""
    if source := _foreign_profile(info):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
            target = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    elif gamma := _foreign_gamma(info):
        curve = [round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)) for level in range(256)]
        return image.point(curve * len(image.getbands()))
    return image


def _foreign_profile(info: Mapping[Any, Any]) -> "ImageCmsProfile | None":
    if profile := info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            name = (source.profile.profile_description or "").lower()
            if "srgb" not in name or "linear" in name:
                return source
    return None


def _foreign_gamma(info: Mapping[Any, Any]) -> float | None:
    gamma = _SRGB_GAMMA if "srgb" in info or info.get("icc_profile") else info.get("gamma")
    return gamma if gamma and 0.1 < gamma < 10 and abs(gamma / _SRGB_GAMMA - 1) > 0.05 else None
