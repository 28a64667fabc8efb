import base64
import contextlib
import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.media import (
    BLUE,
    RED,
    ROOM,
    Host,
    building,
    case,
    data_url,
    encode,
    image_part,
    quarters,
    turn,
    video,
    video_part,
)
from vlserve.errors import ApiError
from vlserve.models.qwen2_vl.geometry import sample_frames
from vlserve.multimodal import limits
from vlserve.multimodal.decoders import video as decoder
from vlserve.multimodal.jobs import BadMedia, Header
from vlserve.multimodal.options import Options
from vlserve.types import Grid

# A frame's brightness tells its index.
FRAMES = [Image.new("RGB", (96, 64), (8 * index,) * 3) for index in range(30)]


def indices(frames):
    return [round(float(np.mean(frame)) / 8) for frame in frames]


def indices_in(prompt):
    pixels = [prompt.pixels[span.digest] for span in prompt.spans]
    return indices(f for p in pixels for f in np.frombuffer(p.data, np.uint8).reshape(p.frames, -1))


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "mpeg4"),
        ("webm", "libvpx"),
        ("matroska", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("mpegts", "libx264"),
        ("flv", "libx264"),
    ],
)
def test_the_frames_asked_for_are_the_frames_decoded(container, codec):
    data = video(FRAMES, 10, container, codec)
    assert decoder.probe(data) == Header(96, 64, 30, 10.0)
    assert indices(decoder.decode(data, [0, 7, 7, 29])) == [0, 7, 7, 29]


@pytest.mark.parametrize("container", ["avi", "matroska"])
def test_a_title_need_not_be_utf_8(container):
    data = video(FRAMES, 10, container, prepare=lambda stream: stream.metadata.update(title="cafX"))
    assert b"cafX" in data
    assert decoder.probe(data.replace(b"cafX", "café".encode("latin-1"))).frames == 30


def test_an_animated_gif_is_a_video():
    data = encode(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:], duration=100)
    assert decoder.probe(data) == Header(96, 64, 30, 10.0)
    assert indices(decoder.decode(data, [0, 29])) == [0, 29]


def test_a_phone_video_comes_out_upright():
    stored = [quarters().transpose(Image.Transpose.ROTATE_90)] * 2
    data = video(stored, prepare=lambda stream: stream.set_display_rotation(-90))
    assert decoder.probe(data) == Header(96, 64, 2, 10.0)
    [frame] = decoder.decode(data, [0])
    colours = [frame.getpixel((24, 16)), frame.getpixel((24, 48))]
    assert np.abs(np.subtract(colours, [RED, BLUE])).max() < 12


@pytest.mark.parametrize(
    ("frames", "fps", "options", "expected"),
    [
        (30, 10, {}, [0, 6, 12, 17, 23, 29]),
        (35, 10, {}, [0, 7, 14, 20, 27, 34]),
        (10, 30, {}, [0, 3, 6, 9]),
        (3, 30, {}, [0, 2]),
        (1, 30, {}, [0, 0]),
        (30, 10, {"nframes": 2}, [0, 29]),
        (30, 10, {"fps": 10, "max_frames": 5}, [0, 10, 19, 29]),
    ],
)
def test_frames_are_sampled_evenly_in_pairs(frames, fps, options, expected):
    assert sample_frames(Header(9, 9, frames, fps), Options(**options), 2, 1000) == expected


def test_a_long_video_is_sampled_within_the_frame_limit_and_the_context():
    hour = Header(9, 9, 108_000, 30)
    assert len(sample_frames(hour, Options(), 2, 1000)) == 768
    assert len(sample_frames(hour, Options(), 2, 28)) == 56


async def test_qwen2_5_makes_one_span_that_keeps_time():
    async with building("qwen2_5_vl") as builder:
        prompt = (await builder.chat([turn("user", video_part(video(FRAMES)))], **ROOM)).prompt
        [span] = prompt.spans
        assert (span.grid, span.time_step) == (Grid(3, 10, 14), 2.0)
        assert indices_in(prompt) == [0, 6, 12, 17, 23, 29]
        assert prompt.token_ids[span.offset] == builder.tokenizer.token_id("<|video_pad|>")

        tight = await builder.chat(
            [turn("user", video_part(video(FRAMES)))], max_tokens=4000, max_span_tokens=50
        )
        assert 30 < tight.prompt.spans[0].length <= 50


async def test_qwen3_makes_a_span_and_a_timestamp_for_each_pair_of_listed_frames():
    urls = [data_url(frame) for frame in FRAMES[:2]] + [data_url(FRAMES[9].resize((50, 50)))]
    joined = ",".join(base64.b64encode(encode(f)).decode() for f in (*FRAMES[:2], FRAMES[9]))
    forms = [
        video_part(urls),
        {"type": "video", "video": urls},
        video_part(f"data:video/jpeg;base64,{joined}"),
    ]
    async with building("qwen3_vl") as builder:
        first, *rest = [(await builder.chat([turn("user", f)], **ROOM)).prompt for f in forms]
        assert rest == [first, first]
        assert indices_in(first) == [0, 1, 9, 9]
        pair = "<|vision_start|>" + "<|video_pad|>" * first.spans[0].length + "<|vision_end|>"
        text = builder.tokenizer.decode(first.token_ids, False)
        assert f"user\n<0.2 seconds>{pair}<1.2 seconds>{pair}<|im_end|>" in text

        with pytest.raises(ApiError, match="limit of 768"):
            await builder.chat([turn("user", video_part(urls * 257))], **ROOM)
        with pytest.raises(ApiError, match="not a video") as caught:
            await builder.chat([turn("user", video_part(b"hello"))], **ROOM)
        assert (caught.value.status, caught.value.code) == (400, "invalid_video")


async def test_a_model_without_video_says_so():
    async with building("idefics3") as builder:
        with pytest.raises(ApiError, match="takes no videos") as caught:
            await builder.chat([turn("user", video_part(b""))], **ROOM)
    assert (caught.value.status, caught.value.param) == (400, "messages[0].content[0].video_url")


def test_a_playlist_cannot_make_the_decoder_open_a_file_or_a_url(tmp_path, monkeypatch):
    clip = video(FRAMES, 10, "mpegts", "libx264")
    (tmp_path / "clip.ts").write_bytes(clip)
    monkeypatch.chdir(tmp_path)
    with Host() as host:
        host.routes["/clip.ts"] = clip
        playlist = (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{host.url}/clip.ts\n#EXT-X-ENDLIST"
        )
        for text in ("ffconcat version 1.0\nfile clip.ts\n", playlist):
            with pytest.raises(BadMedia, match="not a video"):
                decoder.probe(text.encode())
        assert not host.seen


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_video_that_is_cut_short_is_refused(container):
    data = video(FRAMES * 3, 10, container)
    with pytest.raises(BadMedia, match="cut short"):
        decoder.probe(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("limit", "value"), [("VIDEO_FRAMES", 29), ("VIDEO_SECONDS", 2), ("VIDEO_FRAME_PIXELS", 999)]
)
def test_a_video_past_a_limit_is_refused_with_it(limit, value, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(BadMedia, match=f"limit of {value}"):
        decoder.probe(video(FRAMES))


@pytest.mark.parametrize(
    ("a", "b", "c", "d"),
    [(x, 0, 0, y) for x in (1, -1) for y in (1, -1)]
    + [(0, x, y, 0) for x in (1, -1) for y in (1, -1)],
)
def test_each_display_matrix_moves_a_point_where_the_standard_says(a, b, c, d):
    def matrix(*entries):
        return struct.pack(">2i4x2i12xi", *(entry << 16 for entry in entries), 1 << 30)

    head, _, tail = video([quarters()] * 2).rpartition(matrix(1, 0, 0, 1))  # the track's
    data = head + matrix(a, b, c, d) + tail
    [frame], header = decoder.decode(data, [0]), decoder.probe(data)
    assert frame.size == (header.width, header.height) == ((96, 64) if a else (64, 96))
    for (x, y), colour in (((-24, -16), RED), ((-24, 16), BLUE)):
        shown = frame.width // 2 + a * x + c * y, frame.height // 2 + b * x + d * y
        assert np.abs(np.subtract(frame.getpixel(shown), colour)).max() < 12


async def test_frames_at_an_uneven_rate_are_chosen_and_labelled_by_their_times():
    part = video_part(case("uneven-rate.mp4"), fps=0.5, max_pixels=64 * 64)
    async with building("qwen3_vl") as builder:
        prompt = (await builder.chat([turn("user", part)], **ROOM)).prompt
        text = builder.tokenizer.decode(prompt.token_ids)
    times = [float(piece.rpartition("<")[2]) for piece in text.split(" seconds>")[:-1]]
    assert times == pytest.approx([(2 * pair + 0.5) * 28 / 13 for pair in range(7)], abs=0.1)
    # The frame with a yellow corner is shown from 4 s to 24 s.
    yellow = [prompt.pixels[span.digest].data[2] < 100 for span in prompt.spans]
    assert yellow == [4 < time - 14 / 13 < 24 for time in times]


@pytest.mark.parametrize(("name", "count"), [("bad-frame.mp4", 150), ("late-keyframe.ts", 100)])
def test_a_frame_that_cannot_be_decoded_costs_no_other(name, count):
    data, good = case(name), {}
    with av.open(io.BytesIO(data)) as container:
        for packet in container.demux(video=0):
            with contextlib.suppress(av.FFmpegError):
                good |= {round(f.time * 25): f.to_ndarray(format="rgb24") for f in packet.decode()}
    assert decoder.probe(data) == Header(192, 128, count, 25.0)
    for index, frame in enumerate(decoder.decode(data, range(count))):
        shown = max(beat for beat in good if beat <= min(good) + index)
        assert np.array_equal(frame, good[shown])


async def test_options_take_the_forms_that_transformers_gives_them():
    clip, still = video_part(video(FRAMES)), image_part(FRAMES[0])
    async with building("qwen2_vl") as builder:

        async def grids(*parts, **given):
            built = await builder.chat([turn("user", *parts)], **ROOM, processor_kwargs=given)
            return [media.grid for media in built.media]

        small = {"size": {"longest_edge": 6 * 28 * 28}}
        assert await grids(clip, fps=[2.0], do_sample_frames=True) == [Grid(3, 10, 14)]
        assert await grids(clip, clip, fps=[2, 4], **small) == [Grid(3, 2, 3), Grid(6, 2, 3)]
        assert await grids(clip, do_sample_frames=False, **small) == [Grid(15, 2, 3)]
        larger = {"min_pixels": 24 * 28 * 28}
        assert await grids(still, clip, images_kwargs=larger, videos_kwargs=small) == [
            Grid(1, 4, 6),
            Grid(3, 2, 3),
        ]
        with pytest.raises(ApiError, match="fps lists 2 rates"):
            await grids(clip, clip, clip, fps=[2, 4])
    async with building("qwen3_vl") as builder:  # its `size` is for all six frames together
        assert await grids(clip, size={"longest_edge": 6 * 96 * 64}) == [Grid(1, 2, 3)]
