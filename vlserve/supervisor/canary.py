"""A request so plain that only a broken engine, or a broken feature, fails it."""

from vlserve.spec import VisionSpec
from vlserve.supervisor.features import EXAMPLES, IMAGES, VIDEO, Features
from vlserve.types import Grid, ImageSpan, Pixels, Prompt, SamplingParams

ENDPOINT = "canary"


def canary_params(features: Features) -> SamplingParams:
    """A prefill and a decode. A feature may need an output to work on, and gets a longer one."""
    fields = {name: EXAMPLES[name] for name in features & EXAMPLES.keys()}
    return SamplingParams(max_tokens=4 if fields else 2, **fields)


def canary_prompt(features: Features, vision: VisionSpec | None, max_model_len: int) -> Prompt:
    """An image or a video is the smallest that the tower takes, if the context holds that."""
    spans: list[ImageSpan] = []
    pixels = {}
    end = 1
    for medium in sorted(features & {IMAGES, VIDEO}):
        assert vision is not None
        unit = vision.patch_size * vision.merge_size
        side = vision.tile_size or unit
        frames = vision.temporal_patch_size if medium == VIDEO else 1
        grid = Grid(1, side // unit, side // unit)
        if end + grid.tokens + 1 < max_model_len:
            grey = Pixels(frames, side, side, b"\x80" * (frames * side * side * 3))
            spans.append(ImageSpan(end, grid.tokens, grid, grey.digest(grid)))
            pixels[spans[-1].digest] = grey
            end = spans[-1].end + 1
    tokens = (1,) * end if spans else (1, 2, 3)[: max_model_len - 1]
    return Prompt(tokens, tuple(spans), pixels)
