"""An image, a document or a video, as a request names it."""

from typing import Literal

from msgspec import Struct

from vlserve.multimodal import limits
from vlserve.multimodal.jobs import EVERY_PAGE, Ranges
from vlserve.multimodal.options import Options

Kind = Literal["image", "video"]


class Attachment(Struct, frozen=True):
    param: str
    kind: Kind
    urls: tuple[str, ...]  # one file, or a video's frames
    listed: bool  # the URLs are frames
    options: Options
    document: bool = False  # a `file` part, which may be a PDF
    pages: Ranges = EVERY_PAGE
    dpi: float = limits.DPI
