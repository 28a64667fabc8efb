"""A request so plain that only a broken engine fails it."""

from vlserve.spec import VisionSpec
from vlserve.types import Grid, ImageSpan, Pixels, Prompt, SamplingParams

ENDPOINT = "canary"
PARAMS = SamplingParams(max_tokens=2)  # a prefill and a decode


def canary_prompt(vision: VisionSpec | None, max_model_len: int) -> Prompt:
    """With `vision`, it holds the smallest image that the tower takes, if the context does."""
    if vision is not None:
        unit = vision.patch_size * vision.merge_size
        side = vision.tile_size or unit
        grid = Grid(1, side // unit, side // unit)
        if grid.tokens + 2 < max_model_len:
            pixels = Pixels(1, side, side, b"\x80" * (side * side * 3))
            span = ImageSpan(1, grid.tokens, grid, pixels.digest(grid))
            return Prompt((1,) * (grid.tokens + 2), (span,), {span.digest: pixels})
    return Prompt((1, 2, 3)[: max_model_len - 1])
