"""qwen-vl-utils as the oracle for video, and as a client that resizes its images first."""

import functools
import importlib
import random
import sys
from unittest import mock

import pytest
import torch
from PIL import Image

from tests.support.checkpoints import tiny
from tests.support.media import ROOM, building, image_part, noise, turn
from vlserve.checkpoint import load_checkpoint, registry
from vlserve.multimodal.jobs import Header
from vlserve.multimodal.layout import Budget
from vlserve.multimodal.options import Options

BUDGET = Budget(10**6, 115_200)  # the package's default: nine tenths of 128,000 tokens


@pytest.fixture(scope="module")
def oracle():
    """It imports torchvision, which only has to report the size that it was asked for."""
    torchvision = mock.MagicMock()
    torchvision.transforms.functional.resize = lambda video, size, **_: torch.empty(
        len(video), 3, *size, device="meta"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchvision", torchvision)
        patch.setitem(sys.modules, "torchvision.transforms", torchvision.transforms)
        module = importlib.import_module("qwen_vl_utils.vision_process")
    module.torchvision.__version__ = "0.20.0"
    return module


def geometry(family):
    return registry.family(family).geometry(load_checkpoint(str(tiny(family))), {})


@pytest.mark.parametrize(("family", "patch"), [("qwen2_5_vl", 14), ("qwen3_vl", 16)])
def test_a_files_frames_and_their_size_are_the_same(oracle, family, patch, monkeypatch):
    # In float32, an index that is nearly halfway between two frames can round to the farther one.
    monkeypatch.setattr(torch, "linspace", functools.partial(torch.linspace, dtype=torch.float64))
    ours, rng = geometry(family), random.Random(0)
    for _ in range(200):
        width, height = rng.randrange(64, 4000), rng.randrange(64, 2200)
        frames, fps = rng.randrange(8, rng.choice((100, 20_000))), rng.choice((10, 24, 29.97, 60))
        options = rng.choice(
            [{}, {}, {"fps": 0.5}, {"nframes": 7}, {"max_frames": 9}, {"max_pixels": 360 * 420}]
        )
        clip = torch.empty(frames, 3, height, width, device="meta")
        oracle.io.read_video.return_value = clip, None, {"video_fps": fps}
        (video, about), rate = oracle.fetch_video({"video": "a", **options}, patch, True, True)

        layout = ours.video(Header(width, height, frames, fps), Options(**options), BUDGET)
        assert list(layout.frames) == about["frames_indices"].tolist()
        assert layout.recipe.sizes == ((video.shape[3], video.shape[2]),)
        assert layout.time_step == (pytest.approx(2 * 2 / rate) if patch == 14 else 1)


def test_listed_frames_get_the_same_size(oracle):
    ours, rng = geometry("qwen2_vl"), random.Random(0)
    for _ in range(20):
        size, count = (rng.randrange(20, 1100), rng.randrange(20, 800)), rng.randrange(1, 4)
        video = oracle.fetch_video({"video": [Image.new("RGB", size)] * count})
        layout = ours.video(Header(*size, count), Options(), BUDGET)
        assert (len(layout.frames), 3, *layout.recipe.sizes[0][::-1]) == video.shape


async def test_an_image_that_the_client_resized_is_not_resized_again(oracle):
    async with building("qwen2_vl") as builder:
        for size in [(10, 10), (70, 70), (333, 100), (30, 900)]:
            sent = oracle.fetch_image({"image": noise(*size)})
            built = await builder.chat([turn("user", image_part(sent))], **ROOM)
            assert [pixels.data for pixels in built.prompt.pixels.values()] == [sent.tobytes()]
