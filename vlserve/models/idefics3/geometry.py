"""SmolVLM and Idefics3: an image is rows of square tiles, then the whole of it as one more."""

import math
from typing import Any

from vlserve.checkpoint.resizing import read_resizing
from vlserve.multimodal.attachment import Kind
from vlserve.multimodal.jobs import BadMedia, Header, Recipe, Shape
from vlserve.multimodal.layout import Budget, Layout
from vlserve.multimodal.options import Options
from vlserve.prompt.tokenizer import SLOT
from vlserve.spec import Checkpoint
from vlserve.types import Grid

_LONGEST_SIDE = 4096  # transformers' own cap
_NAMED_TILES = 6  # the vocabulary names rows and columns up to this
_LANCZOS = 1
_FENCE = "<fake_token_around_image>"
WHOLE_IMAGE = f"{_FENCE}<global-img>{SLOT}{_FENCE}"


class Idefics3Geometry:
    placeholders: dict[Kind, str] = {"image": "<image>"}
    fillers: dict[Kind, str] = {"image": "<image>"}

    def __init__(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        vision = checkpoint.vision
        assert vision is not None and vision.tile_size is not None
        self.tile = vision.tile_size
        side = self.tile // vision.patch_size // vision.merge_size
        self.grid = Grid(1, side, side)
        stated = read_resizing(config)
        self._edge = stated.size.longest_edge or 4 * self.tile
        self._splits, self._resizes = stated.do_image_splitting, stated.do_resize
        self.resample = _LANCZOS if stated.resample is None else stated.resample

    def image(self, header: Header, options: Options, budget: Budget) -> Layout:
        tile = self.tile
        splits = self._splits if options.do_image_splitting is None else options.do_image_splitting
        first = scaled(header, self._longest_edge(header, options))
        size = _whole_tiles(first, tile) if splits and options.detail != "low" else (tile, tile)
        cols, rows = (size[0] // tile, size[1] // tile) if size != (tile, tile) else (0, 0)
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{col + 1}>{SLOT}" for col in range(cols)) + "\n"
            for row in range(rows)
        ]
        tiles = "".join(lines) + "\n" if lines else ""
        return Layout(
            text=tiles + WHOLE_IMAGE,
            spans=rows * cols + 1,
            grid=self.grid,
            recipe=Recipe(sizes=(first, size), resample=self.resample, tile=tile if rows else None),
            rows=rows,
            cols=cols,
        )

    def video(self, header: Header, options: Options, budget: Budget) -> Layout:
        raise BadMedia("this model does not take video")

    def _longest_edge(self, header: Header, options: Options) -> int:
        """Pixel limits move the edge a tile at a time, and bound the area of the tiles."""
        tile = self.tile

        def area(edge: int) -> int:
            return math.prod(_whole_tiles(scaled(header, edge), tile))

        edge = self._edge if self._resizes else max(header.width, header.height)
        edge = min((options.size and options.size.longest_edge) or edge, _LONGEST_SIDE * 4)
        while edge < _NAMED_TILES * tile and area(edge) < (options.min_pixels or 0):
            edge = (edge // tile + 1) * tile
        while options.max_pixels and edge > tile and area(edge) > options.max_pixels:
            edge = (edge - 1) // tile * tile
        return edge


# The floating-point steps below are in transformers' order: another order rounds differently.


def scaled(header: Header, edge: int) -> Shape:
    """The longer side becomes `edge`, up or down, and the shorter is made even."""
    width, height = _with_longer_side((header.width, header.height), edge)
    if header.width >= header.height:
        size = width, max(1, height + height % 2)
    else:
        size = max(1, width + width % 2), height
    if max(size) > _LONGEST_SIDE:
        size = _with_longer_side(size, _LONGEST_SIDE)
    return max(1, size[0]), max(1, size[1])


def _whole_tiles(size: Shape, tile: int) -> Shape:
    width, height = _with_longer_side(size, math.ceil(max(size) / tile) * tile)
    return max(1, math.ceil(width / tile)) * tile, max(1, math.ceil(height / tile)) * tile


def _with_longer_side(size: Shape, side: int) -> Shape:
    ratio = size[0] / size[1]
    return (side, int(side / ratio)) if size[0] >= size[1] else (int(side * ratio), side)
