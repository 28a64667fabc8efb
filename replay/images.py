"""Images as files and as content parts, for the requests that these tools make up."""

import io
from typing import Any

from PIL import Image

from vlserve.multimodal import formats


def encode(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image: Image.Image, kind: str = "PNG", **options: Any) -> str:
    return formats.data_url(encode(image, kind, **options))


def image_part(url: str, detail: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
