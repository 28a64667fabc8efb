"""Options, limits and the cache, from messages to spans."""

import asyncio
import threading

import numpy as np
import pytest
from PIL import Image

from tests.support.media import (
    RED,
    ROOM,
    Host,
    building,
    data_url,
    encode,
    header_only,
    image_part,
    make_builder,
    noise,
    turn,
)
from vlserve.errors import ApiError, UsageError
from vlserve.multimodal import jobs, limits
from vlserve.types import Grid


def watched(builder, monkeypatch):
    """Lists the kinds of job that reach the workers."""
    kinds, run = [], builder.loader.pool.run
    monkeypatch.setattr(
        builder.loader.pool, "run", lambda job, *rest: kinds.append(type(job)) or run(job, *rest)
    )
    return kinds


async def only_media(builder, part, **options):
    [media] = (await builder.chat([turn("user", part)], **ROOM | options)).media
    return media


async def test_a_part_overrides_the_request_which_overrides_the_server():
    image, unit = encode(noise(560, 560)), 28 * 28
    async with building("qwen2_vl", mm_processor_kwargs={"max_pixels": 100 * unit}) as builder:

        async def side(part, **options):
            return (await only_media(builder, part, **options)).grid.h

        request = {"processor_kwargs": {"max_pixels": str(25 * unit)}}
        assert await side(image_part(image)) == 10
        assert await side(image_part(image), **request) == 5
        assert await side(image_part(image, max_pixels=16 * unit), **request) == 4
        assert await side(image_part(image) | {"max_pixels": 4 * unit}, **request) == 2
        assert await side(image_part(image, max_pixels=10**9, detail="low")) == 18
        assert await side(image_part(image), processor_kwargs={"size": {"longest_edge": unit}}) == 1
        assert await side(image_part(image), max_span_tokens=50) == 7
        with pytest.raises(ApiError, match="'do_normalize' is not one of"):
            await side(image_part(image), processor_kwargs={"do_normalize": False})


async def test_detail_and_pixel_limits_choose_the_tiles():
    async with building("idefics3") as builder:

        async def tiles(**fields):
            media = await only_media(builder, image_part(noise(), **fields))
            assert media.grid == Grid(1, 4, 4) and media.tokens == 16 * media.spans
            return media.rows, media.cols, media.spans

        assert await tiles() == await tiles(detail="high") == (2, 3, 7)
        assert await tiles(detail="low") == await tiles(max_pixels=1) == (0, 0, 1)
        assert await tiles(max_pixels=4 * 64 * 64) == (2, 2, 5)
        assert await tiles(min_pixels=12 * 64 * 64) == (3, 4, 13)


async def test_detail_auto_leaves_the_choice_to_the_server():
    async with building("idefics3", mm_processor_kwargs={"detail": "low"}) as builder:
        assert (await only_media(builder, image_part(noise(), detail="auto"))).spans == 1
        assert (await only_media(builder, image_part(noise(), detail="high"))).spans == 7


async def test_a_sliver_is_padded_with_white_and_not_stretched():
    async with building("qwen2_vl") as builder:
        built = await builder.chat(
            [turn("user", image_part(Image.new("RGB", (5600, 2), RED)))], **ROOM
        )
    [pixels] = built.prompt.pixels.values()
    column = np.frombuffer(pixels.data, np.uint8).reshape(28, 5600, 3)[:, 0].tolist()
    assert column == [[255] * 3] * 13 + [list(RED)] * 2 + [[255] * 3] * 13


async def test_what_cannot_be_served_is_refused_before_any_pixel_is_decoded(monkeypatch):
    async with building("qwen2_vl") as builder:
        kinds = watched(builder, monkeypatch)
        for parts, cause in [
            ([image_part(header_only(60_000, 60_000))], "limit of 120,000,000"),
            ([image_part(header_only(12_000, 10_001))], "limit of 120,000,000"),
            ([image_part(header_only(10_000, 10_000), max_pixels=1)] * 21, "is 2,000,000,000"),
            ([image_part(noise())] * 101, "limit of 100"),
            ([image_part(noise(600, 600))] * 10, "room for 4,000; images take 4,410"),
            ([image_part(noise(600, 600)), "x" * 3800], "room for 4,000; images take 441"),
        ]:
            with pytest.raises(ApiError, match=cause) as caught:
                await builder.chat([turn("user", *parts)], **ROOM)
            assert caught.value.status == 400
        assert set(kinds) == {jobs.ProbeImage}


async def test_a_completion_that_is_too_large_is_told_of_its_own_fields():
    options = {"add_special_tokens": False, "processor_kwargs": None, "background": False}
    async with building("qwen2_vl") as builder:
        for text, images, param in [
            ("", [noise(600, 600)] * 10, "prompt"),
            ("x" * 3800, [noise(600, 600)], "prompt"),
            ("", [header_only(10_000, 10_000)] * 21, "multi_modal_data"),
        ]:
            prompt = text + builder._placeholders["image"] * len(images)
            media = {"image": [data_url(images[0])] * len(images)}
            with pytest.raises(ApiError, match=r"images (take|have)") as caught:
                await builder.text_with_media(prompt, media, files={}, **options, **ROOM)
            assert caught.value.param == param


async def test_an_image_is_decoded_once_however_often_it_comes(monkeypatch):
    messages = [turn("user", image_part(noise()), image_part(noise()))]
    async with building("idefics3") as builder:
        kinds = watched(builder, monkeypatch)
        first, second = await asyncio.gather(*(builder.chat(messages, **ROOM) for _ in range(2)))
        assert kinds.count(jobs.DecodeImage) == 1
        kinds.clear()
        assert first == second == await builder.chat(messages, **ROOM)
        assert not kinds


async def test_background_work_does_not_push_out_a_live_image(monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 20_000)  # room for one
    async with building("qwen2_vl") as builder:
        await only_media(builder, image_part(noise()))
        kinds = watched(builder, monkeypatch)
        for seed in (1, 1, 0):
            await only_media(builder, image_part(noise(seed=seed)), background=True)
        await only_media(builder, image_part(noise()))
        assert kinds.count(jobs.DecodeImage) == 1


async def test_fetched_files_are_kept_for_a_request_that_is_refused_and_share_one_limit():
    settings = {"allowed_media_domains": ("127.0.0.1",), "max_request_bytes": 100}
    async with building("qwen2_vl", **settings) as builder:
        with Host() as host:
            host.routes |= {"/a": b"%PDF" + bytes(60), "/b": bytes(60)}
            parts, files = [image_part(f"{host.url}/{name}") for name in "ab"], {}
            with pytest.raises(ApiError, match="PDF"):
                await builder.chat([turn("user", parts[0])], **ROOM, files=files)
            assert files == {f"{host.url}/a": host.routes["/a"]}
            with pytest.raises(ApiError, match="limit of 100 bytes") as caught:
                await builder.chat([turn("user", *parts)], **ROOM)
            assert caught.value.status == 413


async def test_files_being_fetched_count_toward_overload_until_their_request_ends():
    settings = {"allowed_media_domains": ("127.0.0.1",), "max_queued_bytes": 1000}
    released = threading.Event()
    async with building("qwen2_vl", **settings) as builder:
        with Host() as host:
            host.routes |= {"/a": encode(noise()), "/held": lambda handler: released.wait(60)}
            parts, files = [image_part(f"{host.url}/{name}") for name in ("a", "held")], {}
            holder = asyncio.create_task(builder.chat([turn("user", *parts)], **ROOM, files=files))
            while not files:
                await asyncio.sleep(0.01)
            with pytest.raises(ApiError) as caught:
                await only_media(builder, parts[0])
            assert caught.value.status == 429
            released.set()
            await asyncio.gather(holder, return_exceptions=True)
            assert (await only_media(builder, parts[0])).width == 60


async def test_a_text_model_refuses_an_image_and_a_flag_can_too():
    for builder in (
        make_builder("llama"),
        make_builder("qwen2_vl", limit_mm_per_prompt={"image": 0}),
    ):
        with pytest.raises(ApiError) as caught:
            await only_media(builder, image_part(noise()))
        assert caught.value.param == "messages[0].content[0].image_url"


@pytest.mark.parametrize(
    "settings",
    [
        {"limit_mm_per_prompt": {"images": 2}},
        {"mm_processor_kwargs": {"max_pixel": 2}},
        {"mm_processor_kwargs": {"min_pixels": 3, "max_pixels": 2}},
        {"allowed_local_media_path": "/no/such/folder"},
    ],
)
def test_an_impossible_flag_is_refused_at_start_up(settings):
    with pytest.raises(UsageError, match=next(iter(settings)).replace("_", "-")):
        make_builder("qwen2_vl", **settings)
