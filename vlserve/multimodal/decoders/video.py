"""Reads a video file with PyAV.

To its callers every video has a constant rate: frame `i` is whatever a player shows at `i / fps`.
"""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import av
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from vlserve.multimodal import limits
from vlserve.multimodal.decoders.orientation import upright, upright_header
from vlserve.multimodal.jobs import BadMedia, Header

# Playlists and scripts (HLS, DASH, concat) are videos to FFmpeg, and name other files to open.
# Only self-contained formats are let in, and no protocol at all: the bytes come from memory.
_OPEN = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,gif",
    "protocol_whitelist": "none",
}
_DECODE = {"max_pixels": str(limits.VIDEO_FRAME_PIXELS)}
# PyAV 19 accepts tags that are not UTF-8. Python 3.11 gets an earlier one, which must be told to.
_PYAV = int(av.__version__.partition(".")[0])
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if _PYAV < 19 else {}
_MISSING_FRAMES = 16  # at the end, beyond which the file is damaged
_FINEST_RATE = limits.VIDEO_FRAMES / limits.VIDEO_SECONDS
_SLACK = 0.05  # seconds that a frame may be off its beat: a model is told times in tenths
_JUMP = 10.0  # seconds between frames that, in a broadcast stream, mean a new clock


@dataclass
class _Timeline:
    header: Header
    ranks: dict[int | None, int]  # each stored frame's place in the order of showing, by timestamp
    times: list[float] | None  # when each appears, if not at a constant rate

    def rank_at(self, index: int) -> int:
        if self.times is None:
            return index
        return bisect_right(self.times, index / self.header.fps + 1e-6) - 1


def probe(data: bytes) -> Header:
    """Counts frames from the packets. Only the first is decoded, for its size and orientation."""
    return _timeline(data).header


def decode(data: bytes, indices: Sequence[int]) -> Iterator[Image.Image]:
    """The frames at `indices`, upright. Where one cannot be decoded, the last stays in view."""
    timeline = _timeline(data)
    wanted = [timeline.rank_at(index) for index in reversed(indices)]
    rank, shown = -1, None
    with _open(data) as container:
        for frame in _frames(container):
            rank = max(rank + 1, timeline.ranks.get(frame.pts, 0))
            while wanted and wanted[-1] <= rank:
                yield _picture(frame if wanted.pop() == rank or shown is None else shown)
            if not wanted:
                return
            shown = frame
        if shown is None or wanted[0] - rank > _MISSING_FRAMES:
            raise BadMedia(f"the video is damaged: only {rank + 1} frames can be decoded")
        yield from [_picture(shown)] * len(wanted)


def _open(data: bytes) -> InputContainer:
    if not data:
        raise BadMedia("the video is empty")
    try:
        file = av.open(io.BytesIO(data), "r", options=_DECODE, container_options=_OPEN, **_ANY_TAGS)
        return cast(InputContainer, file)
    except (av.FFmpegError, OSError, ValueError):
        raise BadMedia(
            "the file is cut short, or is not a video in MP4, MOV, WebM, MKV, AVI, MPEG, FLV, Ogg, "
            "WMV or GIF"
        ) from None


def _stream(container: InputContainer) -> VideoStream:
    cover = av.stream.Disposition.attached_pic
    stream = next((s for s in container.streams.video if not s.disposition & cover), None)
    if stream is None or stream.codec_context is None:
        raise BadMedia("the file has no video stream in a supported codec")
    codec = stream.codec_context
    if codec.width * codec.height > limits.VIDEO_FRAME_PIXELS:
        raise BadMedia(f"a frame has more pixels than the limit of {limits.VIDEO_FRAME_PIXELS:,}")
    codec.options, codec.thread_type, codec.thread_count = dict(_DECODE), "AUTO", 2
    return stream


def _frames(container: InputContainer) -> Iterator[av.VideoFrame]:
    """Like a player, it goes on after a packet that cannot be decoded."""
    for packet in container.demux(_stream(container)):
        with suppress(av.FFmpegError):
            yield from packet.decode()


def _timeline(data: bytes) -> _Timeline:
    """It starts at the first frame that decodes: a recording may begin between key frames."""
    with _open(data) as container:
        stream = _stream(container)
        stored = _packets(container, stream)
        tick, stretch = float(stream.time_base or 0), float(stream.sample_aspect_ratio or 1)
        stated = float(stream.average_rate or stream.guessed_rate or 25)
        reorders = stream.codec_context.has_b_frames
        broadcast = container.format.flags & av.format.Flags.ts_discont.value  # type: ignore[operator]
    with _open(data) as container:
        first = next(_frames(container), None)
    if first is None:
        raise BadMedia("the video has no frame that can be decoded")

    # Only some containers say when each frame is shown. In the others, frames are counted.
    stamps = sorted({pts for pts, _ in stored if pts is not None})
    ranks: dict[int | None, int] = {}
    jumps = broadcast and any((b - a) * tick > _JUMP for a, b in pairwise(stamps))
    if len(stamps) < len(stored) or jumps or first.pts not in stamps:
        frames, fps, times = len(stored), stated, None
    else:
        # AVI stamps frames in the order of decoding: the times are right, but not whose they are.
        misplaced = reorders and stamps == [pts for pts, _ in stored]
        stamps = stamps if misplaced else stamps[stamps.index(first.pts) :]
        times = [(stamp - stamps[0]) * tick for stamp in stamps]
        frames, fps, times = _rate(times, dict(stored)[stamps[-1]] * tick, stated)
        ranks = {} if misplaced else {stamp: rank for rank, stamp in enumerate(stamps)}
    if frames / fps > limits.VIDEO_SECONDS:
        raise BadMedia(f"the video is longer than the limit of {limits.VIDEO_SECONDS:,} s")
    width = max(1, round(first.width * stretch)) if 0.2 < stretch < 5 else first.width
    size = upright_header(width, first.height, _orientation(first))
    return _Timeline(Header(size.width, size.height, frames, fps), ranks, times)


def _packets(container: InputContainer, stream: VideoStream) -> list[tuple[int | None, int]]:
    """Each frame's timestamp and duration. Browsers' recordings declare neither count nor rate."""
    stored, end = [], 0.0
    for packet in container.demux():
        if not packet.size:
            continue
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index and not packet.is_discard:
            stored.append((packet.pts, packet.duration or 0))
            if len(stored) > limits.VIDEO_FRAMES:
                raise BadMedia(
                    f"the video has more frames than the limit of {limits.VIDEO_FRAMES:,}"
                )
    declared = (container.duration or 0) / av.time_base
    if not stored or end < 0.9 * declared - 0.5:
        raise BadMedia("the video is cut short")
    return stored


def _rate(times: list[float], held: float, stated: float) -> tuple[int, float, list[float] | None]:
    """Frames and frames a second, and `times` if they are uneven. The last frame is `held`."""
    count = len(times)
    for fps in (stated, (count - 1) / times[-1] if count > 1 else 1 / (held or 1)):
        slack = max(_SLACK, 0.5 / fps)
        on_beat = all(abs(time - index / fps) <= slack for index, time in enumerate(times))
        if on_beat and held <= 1 / fps + 2 * slack:
            return count, fps, None
    fps = min(round(1 / min(b - a for a, b in pairwise(times)), 6), _FINEST_RATE)
    return round(times[-1] * fps) + max(1, round(held * fps)), fps, times


def _orientation(frame: av.VideoFrame) -> int:
    """The display matrix, as the nearest of EXIF's eight."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))  # x' = ax + cy, y' = bx + dy
    if abs(a) >= abs(b):
        return ((1, 4), (2, 3))[a < 0][d < 0]
    return ((5, 8), (6, 7))[c < 0][b < 0]


def _picture(frame: av.VideoFrame) -> Image.Image:
    if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        layer = Image.fromarray(frame.to_ndarray(format="rgba"))
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    else:
        image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    return upright(image, _orientation(frame))
