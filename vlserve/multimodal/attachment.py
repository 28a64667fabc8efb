"""An image, a document or a video, as a request names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from vlserve.errors import invalid
from vlserve.multimodal import limits
from vlserve.multimodal.jobs import EVERY_PAGE, BadMedia, Ranges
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

    @contextmanager
    def named_in_errors(self, page: int | None = None) -> Iterator[None]:
        """Turns `BadMedia` into the 400 that names this part of the request."""
        try:
            yield
        except BadMedia as error:
            place = f"{self.param}: page {page}" if page else self.param
            code = "invalid_file" if self.document else f"invalid_{self.kind}"
            raise invalid(f"{place}: {error}", self.param, code) from None
