"""Tells a file's format from its first bytes. A declared media type counts for nothing."""

import re

from vlserve.multimodal.jobs import BadMedia

_SIGNATURES = {  # by media type; the first that matches counts
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG",
    "image/webp": rb"RIFF....WEBP",
    "image/gif": rb"GIF8[79]a",
    "image/bmp": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "image/tiff": rb"II[*+]\0|MM\0[*+]",
    "image/avif": rb"....ftyp(avi[fs]|m[is]f1....(....){0,4}avi[fs])",
    "image/heic": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "image/jxl": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "image/jp2": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "application/pdf": rb"\s*%PDF",
    "video/mp4": rb"....ftyp",
    "video/webm": rb"\x1aE\xdf\xa3",
    "video/x-msvideo": rb"RIFF....AVI ",
    "image/svg+xml": rb"(\xef\xbb\xbf)?\s*(?=<)(?!.*<html).*<svg",
    "text/html": rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml))",
    "application/zip": rb"PK\x03\x04",
    "application/base64": rb"/9j/|iVBORw0K|UklGR|R0lGOD|data:",
}
_IMAGES = {  # Pillow's names
    "image/jpeg": "JPEG",
    "image/png": "PNG",
    "image/webp": "WEBP",
    "image/gif": "GIF",
    "image/bmp": "BMP",
    "image/tiff": "TIFF",
    "image/avif": "AVIF",
    "image/heic": "HEIF",
}
_MISTAKES = {
    "application/pdf": "a PDF; send each page as an image",
    "image/svg+xml": "an SVG drawing; send it as a PNG",
    "text/html": "a web page",
    "video": "a video; send it as a video_url part",
    "image/jxl": "JPEG XL, which is not supported",
    "image/jp2": "JPEG 2000, which is not supported",
    "application/zip": "a ZIP archive or an office document",
    "application/base64": "base64 text: it was encoded twice",
}


def media_type(data: bytes) -> str:
    start = data[:512]
    found = (name for name, pattern in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL))
    return next(found, "application/octet-stream")


def image_format(data: bytes) -> str:
    if not data:
        raise BadMedia("the image is empty")
    found = media_type(data)
    if found in _IMAGES:
        return _IMAGES[found]
    if mistake := _MISTAKES.get(found) or _MISTAKES.get(found.partition("/")[0]):
        raise BadMedia(f"the file is not a supported image but {mistake}")
    raise BadMedia("the file is not an image in JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC")
