"""Images as people send them."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import pillow_heif
from PIL import ExifTags, Image, ImageChops

from replay.images import encode, image_part
from replay.validate.likeness import control, look, require_alike
from replay.validate.pictures import (
    BLACK,
    GREY,
    WHITE,
    WIDE,
    bands,
    declaring,
    decode,
    disc,
    flag,
    other_flag,
    part,
)
from replay.validate.probe import Failed, Probe, Unanswered, user

# What is sent, and what a viewer shows for it.
Cases = Mapping[str, tuple[dict[str, Any], Image.Image]]


async def _require_shown(probe: Probe, cases: Cases, wrong: Image.Image, detail: str) -> None:
    """Tries every case, so that one run names all that fail."""
    failures = []
    for label, (content, shown) in cases.items():
        try:
            seen = await look(probe, content, label=label)
            require_alike(seen, await control(probe, shown), await control(probe, wrong), detail)
        except Unanswered:
            raise
        except Failed as failure:
            failures.append(failure)
    if failures:
        raise Failed("; ".join(map(str, failures)), failures[0].request)


def _lossy(image: Image.Image, kind: str) -> tuple[dict[str, Any], Image.Image]:
    data = encode(image, kind, quality=95)
    return part(data, kind), decode(data)


async def image_formats(probe: Probe) -> None:
    """JPEG, WebP, GIF, BMP, TIFF, AVIF and HEIC show what PNG does."""
    pillow_heif.register_heif_opener()
    cases = {
        kind: (part(encode(flag(), kind, lossless=True), kind), flag())
        for kind in ("WebP", "GIF", "BMP", "TIFF")
    }
    cases |= {kind: _lossy(flag(), kind) for kind in ("JPEG", "AVIF", "HEIF")}
    await _require_shown(probe, cases, other_flag(), "not the same picture")


async def image_media_type(probe: Probe) -> None:
    """The file's content decides its format, not the data URL's media type."""
    cases = {"a PNG called JPEG": (part(flag(), "jpeg"), flag())}
    await _require_shown(probe, cases, other_flag(), "not the same picture")


async def image_animation(probe: Probe) -> None:
    """An animation gives its first frame."""
    frames = {"save_all": True, "append_images": [other_flag()], "lossless": True}
    cases = {k: (part(encode(flag(), k, **frames), k), flag()) for k in ("GIF", "PNG", "WebP")}
    await _require_shown(probe, cases, other_flag(), "not its first frame")


async def image_rotation(probe: Probe) -> None:
    """A photo with an EXIF orientation is seen upright."""
    turns = {6: Image.Transpose.ROTATE_270, 3: Image.Transpose.ROTATE_180}
    for orientation, turn in turns.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = encode(flag(), "JPEG", quality=95, exif=exif)
        stored = decode(data)
        cases = {f"orientation {orientation}": (part(data, "jpeg"), stored.transpose(turn))}
        await _require_shown(probe, cases, stored, "not upright")


async def image_transparency(probe: Probe) -> None:
    """Transparency is laid on white, in each way that PNG, GIF and WebP store it."""
    hidden = disc(BLACK)
    rgba = hidden.copy()
    rgba.putalpha(hidden.convert("L").point(lambda level: 255 if level else 0))
    palette = hidden.convert("L").convert("P")
    files = {
        "PNG with alpha": encode(rgba),
        "grey PNG with alpha": encode(rgba.convert("LA")),
        "PNG with a clear palette entry": encode(palette, transparency=0),
        "PNG with a clear colour": encode(hidden, transparency=BLACK),
    }
    cases = {label: part(data) for label, data in files.items()}
    cases["GIF"] = part(encode(palette, "GIF", transparency=0, optimize=False), "gif")
    cases["WebP"] = part(encode(rgba, "WebP", lossless=True, exact=True), "webp")
    shown = {label: (content, disc(WHITE)) for label, content in cases.items()}
    await _require_shown(probe, shown, hidden, "not on white")


async def image_colour_modes(probe: Probe) -> None:
    """Grey, 16-bit, 1-bit, palette and CMYK images show what a viewer shows."""
    greys = bands(GREY, BLACK, (200, 200, 200))
    # Each byte twice over is the same level in 16 bits.
    doubled = bytes(level for level in greys.convert("L").tobytes() for _ in range(2))
    stark = bands(WHITE, BLACK, WHITE)
    cases = {
        "grey": (part(greys.convert("L")), greys),
        "16-bit grey": (part(Image.frombytes("I;16", greys.size, doubled)), greys),
        "1-bit": (part(stark.convert("1")), stark),
        "palette": (part(flag().quantize(4)), flag()),
        "CMYK JPEG": _lossy(flag().convert("CMYK"), "JPEG"),
    }
    await _require_shown(probe, cases, ImageChops.invert(flag()), "not what a viewer shows")


async def image_base64(probe: Probe) -> None:
    """Base64 may be bare, unpadded or wrapped in lines."""
    data = encode(flag())
    data += b"\0" * (len(data) % 3 == 0)  # so that there is padding to leave out
    text, prefix = base64.b64encode(data).decode(), "data:image/png;base64,"
    urls = {
        "bare": text,
        "unpadded": prefix + text.rstrip("="),
        "wrapped": prefix + base64.encodebytes(data).decode(),
    }
    cases = {label: (image_part(url, "low"), flag()) for label, url in urls.items()}
    await _require_shown(probe, cases, other_flag(), "not the same picture")


async def image_url_string(probe: Probe) -> None:
    """image_url may be a plain string."""
    content = part(flag().resize(WIDE), detail="auto")
    got = await look(probe, {"type": "image_url", "image_url": content["image_url"]["url"]})
    expected = (await look(probe, content)).prompt_tokens
    got.require(got.prompt_tokens == expected, f"{got.prompt_tokens} tokens, not {expected}")


async def image_extreme_shapes(probe: Probe) -> None:
    """One pixel, one row, a side shorter than a patch and a very long screenshot are served."""
    blind = await probe.chat(user("What is this?"), max_tokens=1)
    for size in ((1, 1), (900, 1), (9, 300), (400, 12000)):
        ask = user(part(flag().resize(size)), "What is this?")
        got = await probe.chat(ask, label="{}x{}".format(*size), max_tokens=1)
        got.require(got.prompt_tokens > blind.prompt_tokens, "the image added no tokens")


async def image_broken(probe: Probe) -> None:
    """A file that is cut short, empty, not an image or a PDF gets a 400 that names its part."""
    jpeg = encode(Image.effect_noise((256, 192), 64), "JPEG")
    files = {
        "empty": b"",
        "text": b"This is not an image.",
        "PDF": encode(flag(), "PDF"),
        "cut short": jpeg[: len(jpeg) // 2],
    }
    refusals = []
    for label, data in files.items():
        got = await probe.send(probe.body(user("What is this?", part(data, "jpeg"))), label=label)
        refusals.append((got, got.refused()))
    for got, text in refusals:
        named = re.search(r"content\W{1,2}1\b", f"{got.reply.error.get('param')} {text}")
        got.require(named, f"the error does not point at messages[0].content[1]: {text}")


async def image_declared_size(probe: Probe) -> None:
    """A small file that declares a huge size is refused for its size, with the limit."""
    got = await probe.send(probe.body(user(part(declaring(60000, 60000)), "What is this?")))
    text = got.refused()
    got.require(re.search(r"\d[\d,]{2}", text), f"the error gives no size or limit: {text}")


async def image_count(probe: Probe) -> str | None:
    """A thousand images in one request are refused with the limit, unless all of them fit."""
    images = [part(flag().resize((32, 32)))] * 1000
    got = await probe.send(probe.body(user(*images, "What are these?"), max_tokens=1))
    if got.reply.ok:
        got.require(got.prompt_tokens >= len(images), "some images were dropped without a word")
        return "all of them fit"
    text = got.refused()
    got.require(re.search(r"\d", text), f"the error gives no limit: {text}")
    return None
