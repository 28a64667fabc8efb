"""What may be said about how an image or video is prepared."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from vlserve.errors import invalid
from vlserve.multimodal import limits

Amount = Annotated[int, Meta(ge=1, le=1 << 40)]
_FASTEST = 1000
Rate = Annotated[float, Meta(ge=0.001, le=_FASTEST)]
Frames = Annotated[int, Meta(ge=2, le=limits.SAMPLED_FRAMES)]


class Size(Struct, frozen=True, forbid_unknown_fields=True):
    """transformers' names. For Qwen both are areas."""

    shortest_edge: Amount | None = None
    longest_edge: Amount | None = None


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`None` leaves the choice to the level below: part, request, server, checkpoint."""

    detail: Literal["auto", "low", "high", "original"] | None = None  # `auto` is parsed as None
    min_pixels: Amount | None = None
    max_pixels: Amount | None = None
    size: Size | None = None
    do_image_splitting: bool | None = None
    do_sample_frames: bool | None = None
    fps: Rate | None = None
    nframes: Frames | None = None
    min_frames: Frames | None = None
    max_frames: Frames | None = None
    total_pixels: Amount | None = None

    def over(self, base: "Options") -> "Options":
        chosen = {name: value for name, value in structs.asdict(self).items() if value is not None}
        if self.fps is not None:
            chosen.setdefault("nframes", None)
        if self.size and self.size.shortest_edge:
            chosen.setdefault("min_pixels", None)
        if self.size and self.size.longest_edge:
            chosen.setdefault("max_pixels", None)
        return structs.replace(base, **chosen)


NAMES = Options.__struct_fields__
_KINDS = {"image": "images_kwargs", "video": "videos_kwargs"}
_ALIASES = {"num_frames": "nframes", "sample_fps": "fps"}
# qwen-vl-utils' other options. They would change the answer, so they are refused and not ignored.
_UNSUPPORTED = ("resized_height", "resized_width", "video_start", "video_end", "raw_fps")


def parse_options(values: Any, param: str) -> Options:
    if not isinstance(values, dict):
        raise invalid(f"{param} must be an object", param)
    given = {_ALIASES.get(name, name): value for name, value in values.items()}
    if unknown := next((name for name in given if name not in NAMES), None):
        raise invalid(f"{param}: {unknown[:40]!r} is not one of {', '.join(NAMES)}", param)
    try:
        options = msgspec.convert(given, Options, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise invalid(f"{param}: {str(error)[:200]}", param) from None
    if options.min_pixels and options.max_pixels and options.min_pixels > options.max_pixels:
        raise invalid(f"{param}: min_pixels is greater than max_pixels", param)
    return structs.replace(options, detail=None) if options.detail == "auto" else options


class Defaults:
    """A request's or the server's `mm_processor_kwargs`, in the forms that transformers takes."""

    def __init__(self, values: Any, param: str) -> None:
        if not isinstance(values, dict):
            raise invalid(f"{param} must be an object", param)
        common = {name: value for name, value in values.items() if name not in _KINDS.values()}
        self._param = param
        self._common = _for_each_video(common, param)
        self._by_kind = {
            kind: _for_each_video(values.get(name) or {}, param) for kind, name in _KINDS.items()
        }

    def of(self, kind: str, index: int) -> Options:
        """For the `index`th image or video of a request."""
        index = index if kind == "video" else 0
        return self._pick(self._by_kind[kind], index).over(self._pick(self._common, index))

    def _pick(self, each: list[Options], index: int) -> Options:
        if 1 < len(each) <= index:
            message = f"{self._param}: fps lists {len(each)} rates, and there are more videos"
            raise invalid(message, self._param)
        return each[index % len(each)]


def _for_each_video(values: Any, param: str) -> list[Options]:
    """qwen-vl-utils gives `fps` as a list. One entry serves all."""
    rates = values.get("fps") if isinstance(values, dict) else None
    if not isinstance(rates, list):
        return [parse_options(values, param)]
    if len(rates) > limits.SAMPLED_FRAMES:
        raise invalid(f"{param}: fps lists {len(rates):,} rates, not one for each video", param)
    return [parse_options(values | {"fps": rate}, param) for rate in rates or [None]]


def every_frame(options: Options) -> Options:
    """What `do_sample_frames: false` asks of a video file."""
    return structs.replace(options, fps=_FASTEST, nframes=None)


def pick_options(*holders: dict[str, Any], param: str) -> Options:
    """The options among the fields of a content part. Its other fields are ignored."""
    names = (*NAMES, *_ALIASES, *_UNSUPPORTED)
    found = {n: holder[n] for holder in holders for n in names if holder.get(n) is not None}
    return parse_options(found, param)
