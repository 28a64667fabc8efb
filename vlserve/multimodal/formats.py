"""Tells a file's format from its first bytes. A declared media type counts for nothing."""

import re
from typing import Final

import pybase64

from vlserve.multimodal.jobs import BadMedia

JPEG: Final = "image/jpeg"
PDF: Final = "application/pdf"
TIFF: Final = "image/tiff"
SIGNATURE_BYTES = 1024

_DOCUMENTS = {  # signatures by media type; the first that matches counts
    JPEG: rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG",
    "image/webp": rb"RIFF....WEBP",
    "image/gif": rb"GIF8[79]a",
    "image/bmp": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    TIFF: rb"II[*+]\0|MM\0[*+]",
    "image/avif": rb"....ftyp(avi[fs]|m[is]f1....(....){0,4}avi[fs])",
    "image/heic": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "image/jxl": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "image/jp2": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    PDF: rb"\s*%PDF|(?!PK\x03\x04).*%PDF-\d",  # viewers allow other bytes before it
}
_VIDEO = "a video; send it as a video_url part"
_MISTAKES = {  # with what to tell a client who sends one for an image
    "video/mp4": (rb"....ftyp", _VIDEO),
    "video/webm": (rb"\x1aE\xdf\xa3", _VIDEO),
    "video/x-msvideo": (rb"RIFF....AVI ", _VIDEO),
    "image/svg+xml": (
        rb"(\xef\xbb\xbf)?\s*(?=<)(?!.*<html).*<svg",
        "an SVG drawing; send it as a PNG",
    ),
    "text/html": (rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml))", "a web page"),
    "application/zip": (rb"PK\x03\x04", "a ZIP archive or an office document"),
    "text/plain": (
        rb"/9j/|iVBORw0K|UklGR|R0lGOD|JVBERi0|data:",
        "base64 text: it was encoded twice",
    ),
}
_SIGNATURES = _DOCUMENTS | {name: signature for name, (signature, _) in _MISTAKES.items()}


def media_type(data: bytes) -> str:
    start = data[:SIGNATURE_BYTES]
    found = (name for name, pattern in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL))
    return next(found, "application/octet-stream")


def data_url(data: bytes) -> str:
    return f"data:{media_type(data)};base64,{pybase64.b64encode_as_string(data)}"


def is_data_url(url: str, data: bytes) -> bool:
    """Whether a URL that gave `data` equals `data_url(data)`, without encoding it all again.

    With the same start, end and length, only the alphabet can differ.
    """
    start = f"data:{media_type(data)};base64,"
    end = pybase64.b64encode_as_string(data[(len(data) - 1) // 3 * 3 :])
    return (
        len(url) == len(start) + (len(data) + 2) // 3 * 4
        and url.startswith(start)
        and url.endswith(end)
        and all(url.find(digit, len(start)) < 0 for digit in "-_")
    )


def is_document(media_type: str | None) -> bool:
    return media_type in _DOCUMENTS


def document_type(data: bytes) -> str:
    """The media type of an image or a PDF."""
    if not data:
        raise BadMedia("the file is empty")
    if (found := media_type(data)) in _DOCUMENTS:
        return found
    if found in _MISTAKES:
        raise BadMedia(f"the file is not a supported image but {_MISTAKES[found][1]}")
    raise BadMedia(
        "the file is not an image in JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, JPEG 2000 or "
        "JPEG XL, nor a PDF"
    )
