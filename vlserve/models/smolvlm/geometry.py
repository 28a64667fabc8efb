"""SmolVLM2's video: a sentence about the clip, and then each frame as one tile after its time.

The frames and the words are those of transformers' processor, which the model was trained with.
"""

from datetime import timedelta
from pathlib import Path
from typing import Any

from msgspec import Struct

from vlserve.checkpoint.files import Config, Size, typed, video_processor
from vlserve.checkpoint.resizing import Bounds
from vlserve.models.idefics3.geometry import WHOLE_IMAGE, Idefics3Geometry, scaled
from vlserve.multimodal import limits
from vlserve.multimodal.attachment import Kind
from vlserve.multimodal.jobs import BadMedia, Header, Recipe
from vlserve.multimodal.layout import Budget, Layout
from vlserve.multimodal.options import Options, Rate
from vlserve.spec import Checkpoint

_INTRODUCTION = "You are provided the following series of {} frames from a {} [H:MM:SS] video.\n"
# The most tokens that the introduction takes, and the words and markers around one frame.
_INTRODUCTION_TOKENS, _FRAME_TOKENS = 40, 16
_SKIPPED_SECONDS = 1  # at each end of a long clip
_ONES = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


class _Sampling(Struct):
    fps: Rate = 1.0
    max_frames: Size = 64
    video_size: Bounds = Bounds()


class _Video(Struct):
    """Published folders have `video_sampling`, and transformers saves the other fields."""

    video_sampling: Config | None = None
    fps: Any = None
    num_frames: Any = None
    size: Bounds = Bounds()


class SmolVlmGeometry(Idefics3Geometry):
    # `<video>` is no token. A user cannot write it, because `<` begins tokens and so is escaped.
    placeholders: dict[Kind, str] = {"image": "<image>", "video": "<video>"}
    fillers: dict[Kind, str] = {"image": "<image>", "video": "<image>"}

    def __init__(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        super().__init__(checkpoint, config)
        where = "the video preprocessor's config"
        stated = typed(video_processor(Path(checkpoint.folder)), _Video, where)
        saved = {"fps": stated.fps, "max_frames": stated.num_frames}
        self._sampling = typed(stated.video_sampling or saved, _Sampling, where)
        edge = stated.size.longest_edge or self._sampling.video_size.longest_edge
        self._frame_edge = edge or self.tile

    def video(self, header: Header, options: Options, budget: Budget) -> Layout:
        room = (budget.video - _INTRODUCTION_TOKENS) // (self.grid.tokens + _FRAME_TOKENS)
        if header.fps:
            rate, frames = header.fps, self._sample(header, options, max(room, 1))
            seconds = header.frames / rate
        else:
            rate, frames = options.fps or self._sampling.fps, list(range(header.frames))
            seconds = frames[-1] / rate
        if len(frames) > max(room, 1):
            raise BadMedia(f"{len(frames)} frames cannot fit in {budget.video} tokens; send fewer")
        text = _INTRODUCTION.format(_in_words(len(frames)), timedelta(seconds=int(seconds)))
        for minute, second in (divmod(int(frame / rate), 60) for frame in frames):
            text += f"\nFrame from {minute:02}:{second:02}:{WHOLE_IMAGE}"
        edge = (options.size and options.size.longest_edge) or self._frame_edge
        sizes = scaled(header, edge), (self.tile, self.tile)
        return Layout(
            text=text + "\n\n",
            spans=len(frames),
            grid=self.grid,
            recipe=Recipe(sizes=sizes, resample=self.resample),
            frames=tuple(frames),
        )

    def _sample(self, header: Header, options: Options, room: int) -> list[int]:
        """Evenly spaced. A rate gives at most `room` frames."""
        rate, seconds = options.fps or self._sampling.fps, header.frames / header.fps
        sampled = options.do_sample_frames is not False
        most = self._sampling.max_frames if sampled else limits.SAMPLED_FRAMES
        most = options.nframes or options.max_frames or most
        by_rate = max(round(rate * seconds), options.min_frames or 1)
        count = options.nframes or min(by_rate, most, room, limits.SAMPLED_FRAMES)
        first, last = 0, header.frames - 1
        # The processor multiplies by the rate where a division would be expected.
        if seconds - 2 * _SKIPPED_SECONDS > most * rate:
            skipped = _SKIPPED_SECONDS * header.fps
            inner = int(skipped), min(int(header.frames - skipped), last)
            first, last = inner if inner[0] < inner[1] else (first, last)
        if count == 1:
            return [first]
        step = (last - first) / (count - 1)
        return sorted({int(index * step + first) for index in range(count - 1)} | {last})


def _in_words(number: int) -> str:
    """British English, below a thousand."""
    if number < 20:
        return _ONES[number]
    if number < 100:
        return _TENS[number // 10 - 2] + (f"-{_ONES[number % 10]}" if number % 10 else "")
    rest = f" and {_in_words(number % 100)}" if number % 100 else ""
    return f"{_ONES[number // 100]} hundred{rest}"
