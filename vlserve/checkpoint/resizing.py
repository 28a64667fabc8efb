"""What a preprocessor's config says of an image's size, checked. People edit it by hand."""

from typing import Annotated

from msgspec import Meta, Struct

from vlserve.checkpoint.files import Config, typed

# Zero counts as not stated.
Edge = Annotated[int, Meta(ge=0)]
Area = Annotated[float, Meta(ge=0, le=1e30)]


class Bounds(Struct, frozen=True):
    """In the Qwen families, the edges are areas too."""

    shortest_edge: Edge | None = None
    longest_edge: Edge | None = None
    min_pixels: Area | None = None
    max_pixels: Area | None = None


class Resizing(Struct, frozen=True):
    size: Bounds = Bounds()
    min_pixels: Area | None = None
    max_pixels: Area | None = None
    resample: Annotated[int, Meta(ge=0, le=5)] | None = None  # Pillow's filters
    do_resize: bool = True
    do_image_splitting: bool = True


def read_resizing(config: Config) -> Resizing:
    return typed(config, Resizing, "the preprocessor's config")
