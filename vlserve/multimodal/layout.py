"""What a model family makes of an image's or a video's size, before any pixel is decoded."""

from typing import Protocol

from msgspec import Struct

from vlserve.multimodal.attachment import Kind
from vlserve.multimodal.jobs import Header, Recipe
from vlserve.multimodal.options import Options
from vlserve.types import Grid


class Layout(Struct, frozen=True, kw_only=True):
    """The one source of an image's token count, its place in the prompt and its pixels' size."""

    text: str  # replaces the template's placeholder; holds one SLOT for each span
    spans: int
    grid: Grid  # of each span
    recipe: Recipe
    rows: int = 0  # of tiles
    cols: int = 0
    frames: tuple[int, ...] = ()  # a video's sampled frames, shared evenly among the spans
    time_step: float = 1.0

    @property
    def tokens(self) -> int:
        return self.spans * self.grid.tokens


class Budget(Struct, frozen=True):
    span: int  # the most tokens in one span
    video: int  # the most tokens for one video


class Geometry(Protocol):
    placeholders: dict[Kind, str]  # what the chat template writes, for each supported kind
    fillers: dict[Kind, str]  # the token that fills a span

    def image(self, header: Header, options: Options, budget: Budget) -> Layout: ...

    def video(self, header: Header, options: Options, budget: Budget) -> Layout:
        """`header.fps` is 0 for a list of frames."""
        ...
