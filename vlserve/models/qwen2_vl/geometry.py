"""The Qwen families: an image keeps its shape, in whole tokens, within a range of areas.

Images follow transformers. A video's frames and their size follow qwen-vl-utils.
"""

import math
from typing import Any

from vlserve.checkpoint.resizing import read_resizing
from vlserve.multimodal import limits
from vlserve.multimodal.attachment import Kind
from vlserve.multimodal.jobs import BadMedia, Header, Recipe, Shape
from vlserve.multimodal.layout import Budget, Layout
from vlserve.multimodal.options import Options, Size
from vlserve.prompt.tokenizer import SLOT
from vlserve.spec import Checkpoint
from vlserve.types import Grid

_WIDEST = 200  # the aspect ratio past which an image is padded
_LOW_DETAIL = 512 * 512
_BICUBIC = 3

_FPS = 2.0
_FEWEST_FRAMES = 4
_FRAME_TOKENS = (128, 768)


class QwenGeometry:
    fillers: dict[Kind, str] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    start, end = "<|vision_start|>", "<|vision_end|>"
    default_areas = 56 * 56, 28 * 28 * 1280  # of transformers' image processor

    def __init__(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        vision = checkpoint.vision
        assert vision is not None
        self.checkpoint = checkpoint
        self.placeholders = {kind: self.start + x + self.end for kind, x in self.fillers.items()}
        self.unit = vision.patch_size * vision.merge_size  # a token's side, in pixels
        self.group = vision.temporal_patch_size  # frames that share their tokens
        stated = read_resizing(config)
        self._resample = _BICUBIC if stated.resample is None else stated.resample
        least = stated.min_pixels or stated.size.min_pixels or stated.size.shortest_edge
        most = stated.max_pixels or stated.size.max_pixels or stated.size.longest_edge
        self._areas = least or self.default_areas[0], most or self.default_areas[1]

    def image(self, header: Header, options: Options, budget: Budget) -> Layout:
        size, sharing = options.size or Size(), self.frames_in_size(1)
        least = options.min_pixels or (size.shortest_edge or self._areas[0]) / sharing
        most = options.max_pixels or (size.longest_edge or 0) / sharing
        most = most or max(self._areas[1] / sharing, least)
        if options.detail == "low":
            most = min(most, _LOW_DETAIL)
        cap = budget.span
        if options.detail == "low":  # rounding may pass `most`, but not this
            cap = min(cap, _LOW_DETAIL // self.unit**2)
        shape = header.width, header.height
        target = _fit(self.enlarged(_padded(shape)), self.unit, min(least, most), most, cap)
        return Layout(
            text=self.start + SLOT + self.end,
            spans=1,
            grid=Grid(1, target[1] // self.unit, target[0] // self.unit),
            recipe=self._recipe(shape, target),
        )

    def video(self, header: Header, options: Options, budget: Budget) -> Layout:
        unit, group = self.unit, self.group
        room = self.video_tokens(budget)
        shape = header.width, header.height
        padded = _padded(shape)
        if header.fps:
            frames = sample_frames(header, options, group, room // _FRAME_TOKENS[0])
            times = [index / header.fps for index in frames]
            rate = len(frames) / header.frames * header.fps
        else:
            count = math.ceil(header.frames / group) * group
            frames = [min(index, header.frames - 1) for index in range(count)]
            rate = options.fps or _FPS
            times = [index / rate for index in range(count)]
            double = 2 * unit  # qwen-vl-utils sizes listed frames once before, in these steps
            padded = _fit(padded, double, 4 * double**2, 16384 * double**2, 16384, floor=True)

        groups = len(frames) // group
        if groups > room:
            raise BadMedia(f"{len(frames)} frames cannot fit in {room} tokens; send fewer")
        size, sharing = options.size or Size(), self.frames_in_size(len(frames))
        least = options.min_pixels or (size.shortest_edge or 0) / sharing
        least = least or _FRAME_TOKENS[0] * unit**2
        total = options.total_pixels or budget.video * unit**2
        most = max(min(_FRAME_TOKENS[1] * unit**2, total / groups), int(least * 1.05))
        most = min(most, options.max_pixels or (size.longest_edge or 0) / sharing or most)
        if options.detail == "low":
            most = min(most, _LOW_DETAIL)
        cap = min(budget.span, room // groups)
        target = _fit(padded, unit, min(least, most), most, cap, floor=True)

        layout = Layout(
            text=self.start + SLOT + self.end,
            spans=1,
            grid=Grid(groups, target[1] // unit, target[0] // unit),
            recipe=self._recipe(shape, target),
            frames=tuple(frames),
        )
        return self.timed(layout, times, rate)

    def enlarged(self, shape: Shape) -> Shape:
        """Some processors begin by scaling up an image that is thinner than a token."""
        return shape

    def video_tokens(self, budget: Budget) -> int:
        return min(budget.video, budget.span)

    def frames_in_size(self, frames: int) -> int:
        """How many of these frames share the areas that `size` gives."""
        return 1

    def timed(self, layout: Layout, times: list[float], rate: float) -> Layout:
        """How the model learns of the frames' times, in seconds, or of their rate."""
        return layout

    def _recipe(self, shape: Shape, target: Shape) -> Recipe:
        padded = _padded(shape)
        if padded == shape:
            return Recipe(sizes=(target,), resample=self._resample)
        # Padded after scaling, to the same effect: the padded original could be gigapixels.
        width, height = (max(1, round(target[i] * shape[i] / padded[i])) for i in (0, 1))
        return Recipe(sizes=((width, height),), resample=self._resample, canvas=target)


def sample_frames(header: Header, options: Options, group: int, groups: int) -> list[int]:
    """Evenly spaced from first to last, in whole groups. A rate gives at most `groups` of them."""
    total = header.frames
    if options.nframes:
        count: float = round(options.nframes / group) * group
    else:
        fewest = math.ceil((options.min_frames or _FEWEST_FRAMES) / group) * group
        most = min(options.max_frames or limits.SAMPLED_FRAMES, max(fewest, groups * group))
        count = min(max(total / header.fps * (options.fps or _FPS), fewest), most)
    count = max(group, int(min(count, total) // group) * group)
    return [round(i * (total - 1) / max(1, count - 1)) for i in range(count)]


def _padded(shape: Shape) -> Shape:
    least = math.ceil(max(shape) / _WIDEST)
    return max(shape[0], least), max(shape[1], least)


def _fit(
    shape: Shape, unit: int, least: float, most: float, cap: int, floor: bool = False
) -> Shape:
    """The size in whole units nearest to `shape` with an area in range, and at most `cap` units.

    `floor` is qwen-vl-utils' variant, in which no side rounds to nothing before the areas are
    compared. The floating-point steps are in the oracles' order: another rounds differently.
    """
    area = shape[0] * shape[1]

    def shrunk(limit: float) -> list[int]:
        return [max(1, math.floor(side / math.sqrt(area / limit) / unit)) for side in shape]

    units = [max(int(floor), round(side / unit)) for side in shape]
    if math.prod(units) * unit**2 > most:
        units = shrunk(most)
    elif math.prod(units) * unit**2 < least:
        units = [math.ceil(side * math.sqrt(least / area) / unit) for side in shape]
    if math.prod(units) > cap:
        units = [min(cap, side) for side in shrunk(cap * unit**2)]
    return units[0] * unit, units[1] * unit
