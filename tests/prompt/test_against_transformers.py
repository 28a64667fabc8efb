"""Token ids, pixels, counts and positions beside transformers' Pillow back end."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.support import engines
from tests.support.checkpoints import TINY, VISION_FAMILIES, tiny
from tests.support.media import ROOM, building, image_part, make_builder, noise, turn, video_part
from tests.support.server import ROOT, SMOLLM, SMOLVLM
from vlserve.checkpoint import describe, load_checkpoint
from vlserve.config import Settings
from vlserve.models.qwen2_vl.geometry import QwenGeometry
from vlserve.multimodal.jobs import Header
from vlserve.multimodal.layout import Budget
from vlserve.multimodal.options import Options
from vlserve.multimodal.positions import positions
from vlserve.prompt.builder import PromptBuilder
from vlserve.prompt.template import find_templates
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.types import SamplingParams

PUBLISHED = sorted((ROOT.parent / "shared" / "checkpoints").glob("*/chat_template.*"))
SHAPES = [(1, 1), (700, 1), (1, 700), (13, 40), (70, 70), (64, 64), (60, 4000)]
PIECES = [*" \n\t.,<>[]|", "  ", "12", "the", "Hello", "é", "e\u0301", "猫", "🐈", "<b>", "'s"]


def any_size(rng, longest):
    return tuple(round(math.exp(rng.uniform(0, math.log(longest)))) for _ in range(2))


def any_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(12)))


def as_bytes(values, processor):
    """Undoes the normalisation. Channels are last."""
    return np.rint((values * processor.image_std + processor.image_mean) * 255).astype(np.uint8)


async def assert_same_tiles(builder, processor, image, low):
    part = image_part(image, detail="low" if low else "auto")
    prompt = (await builder.chat([turn("user", "See\n", part, "\nit 2")], **ROOM)).prompt
    messages = [turn("user", "See\n", {"type": "image"}, "\nit 2")]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(text=text, images=[image], do_image_splitting=not low)
    assert list(prompt.token_ids) == list(expected["input_ids"][0])
    tiles = np.asarray(expected["pixel_values"][0]).transpose(0, 2, 3, 1)
    for span, tile in zip(prompt.spans, tiles, strict=True):
        assert (
            prompt.pixels[span.digest].data == as_bytes(tile, processor.image_processor).tobytes()
        )


def idefics_processor(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    return processor


@pytest.mark.parametrize("model", [SMOLVLM, SMOLLM])
async def test_ordinary_text_has_the_ids_that_transformers_gives_it(model):
    checkpoint = load_checkpoint(model)
    builder, rng = PromptBuilder(Settings(), checkpoint), random.Random(0)
    oracle = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    for _ in range(100):
        roles = ["system", "user", "assistant", "user"][rng.randrange(2) :]
        messages = [{"role": role, "content": any_text(rng)} for role in roles]
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert list((await builder.chat(messages, **ROOM)).prompt.token_ids) == expected


async def test_smolvlm_gets_the_same_ids_and_pixels_with_and_without_tiles():
    checkpoint = load_checkpoint(SMOLVLM)
    builder = PromptBuilder(Settings(), checkpoint)
    processor = idefics_processor(checkpoint.folder)
    try:
        for low in (False, True):
            await assert_same_tiles(builder, processor, noise(640, 200), low)
    finally:
        await builder.close()


async def test_tiles_are_the_same_for_any_size():
    processor, rng = idefics_processor(tiny("idefics3")), random.Random(0)
    async with building("idefics3") as builder:
        for size in SHAPES + [any_size(rng, 600) for _ in range(40)]:
            await assert_same_tiles(builder, processor, noise(*size), rng.random() < 0.2)


def test_qwens_count_is_the_same_for_any_size_and_limits():
    geometry, rng = QwenGeometry(engines.tiny_checkpoint("qwen2_vl"), {}), random.Random(0)
    for _ in range(20_000):
        width, height = any_size(rng, 30_000)
        least, most = sorted(any_size(rng, 20_000_000))
        options, cap = Options(min_pixels=least, max_pixels=most), rng.choice([1, 300, 10**6])
        grid = geometry.image(Header(width, height), options, Budget(cap, 0)).grid
        assert 1 <= grid.tokens <= cap
        if max(width, height) <= 200 * min(width, height):
            expected = smart_resize(height, width, 28, least, most)
            assert (grid.h * 28, grid.w * 28) == expected or math.prod(expected) > cap * 28 * 28


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
async def test_qwen_gets_the_same_ids_pixels_and_positions(family):
    folder, rng = tiny(family), random.Random(family)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = find_templates(folder, None)["default"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).model
    patch = processor.patch_size
    async with building(family) as builder:
        for _ in range(15):
            image, before, after = noise(*any_size(rng, 200)), any_text(rng), any_text(rng)
            least, most = sorted(any_size(rng, 100_000))
            part = image_part(image, min_pixels=least, max_pixels=most)
            prompt = (await builder.chat([turn("user", before, part, after)], **ROOM)).prompt

            seen = processor(image, size={"shortest_edge": least, "longest_edge": most})
            _, rows, cols = grid = np.asarray(seen["image_grid_thw"])[0]
            patches = np.reshape(
                seen["pixel_values"], (rows // 2, cols // 2, 2, 2, 3, 2, patch, -1)
            )
            whole = patches[:, :, :, :, :, 0].transpose(0, 2, 5, 1, 3, 6, 4)
            assert (
                prompt.pixels[prompt.spans[0].digest].data == as_bytes(whole, processor).tobytes()
            )

            text = tokenizer.apply_chat_template(
                [turn("user", before, {"type": "image"}, after)],
                add_generation_prompt=True,
                tokenize=False,
            ).replace("<|image_pad|>", "<|image_pad|>" * (rows * cols // 4))
            ids = torch.tensor([tokenizer.encode(text)])
            assert list(prompt.token_ids) == ids[0].tolist()
            kinds = (ids == model.config.image_token_id).int()
            expected, _ = model.get_rope_index(ids, kinds, image_grid_thw=torch.tensor(grid)[None])
            assert positions(prompt).tolist() == expected[:, 0].tolist()


@pytest.mark.parametrize("family", VISION_FAMILIES)
async def test_a_spans_length_is_the_encoders_output_for_any_size_and_limits(family, monkeypatch):
    runner, rng, lengths = engines.load(engines.tiny_checkpoint(family)), random.Random(family), []
    tower = runner.model.tower
    merge = tower.merge
    monkeypatch.setattr(tower, "merge", lambda e: lengths.append(len(out := merge(e))) or out)
    driver = engines.Driver(runner)
    async with building(family) as builder:
        for seed, size in enumerate(SHAPES + [any_size(rng, 500) for _ in range(8)]):
            least, most = sorted(any_size(rng, 60_000))
            part = image_part(noise(*size, seed), min_pixels=least, max_pixels=most)
            if "video" in TINY[family].takes and seed % 4 == 3:
                part = video_part([part["image_url"]["url"]] * 3, max_pixels=most)
            prompt = (await builder.chat([turn("user", part)], **ROOM)).prompt
            lengths.clear()
            driver.run((prompt, SamplingParams(max_tokens=1)))
            assert set(lengths) == {span.length for span in prompt.spans}


@pytest.mark.skipif(not PUBLISHED, reason="the published templates are not beside the checkout")
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.parent.name)
async def test_published_templates_render_as_in_transformers(path):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny("qwen3_vl"))
    oracle.chat_template = find_templates(path.parent, None)["default"]
    function = {"name": "look", "arguments": {"at": "<a>"}}
    async with building("qwen3_vl", chat_template=str(path)) as builder:
        lists_tools = builder._renderers["default"].abilities.tools
        tools = [{"type": "function", "function": {"name": "look"}}] * lists_tools
        calls = {"tool_calls": [{"function": function}]} if tools else {}
        assert bool(tools) == path.parent.name.startswith("Qwen3")

        def conversation(image):
            asked = [{"role": "system", "content": "Be brief."}, turn("user", image, "What?")]
            return [*asked, {"role": "assistant", "content": "Hm", **calls}, turn("tool", image)]

        built = await builder.chat(conversation(image_part(noise(64, 64))), **ROOM, tools=tools)
        text = oracle.apply_chat_template(
            conversation({"type": "image"}), tools=tools, add_generation_prompt=True, tokenize=False
        )
        expected = oracle.encode(text.replace("<|image_pad|>", "<|image_pad|>" * 4))
        assert list(built.prompt.token_ids) == expected

        late = [turn("user", "Hi"), turn("system", "A rule"), turn("user", "Again")]
        assert "A rule" in oracle.decode(list((await builder.chat(late, **ROOM)).prompt.token_ids))
    if "3.5" not in path.parent.name:
        real = describe("published", path.parent)
        config = json.loads((path.parent / "preprocessor_config.json").read_text())
        layout = QwenGeometry(real, config).image(Header(8000, 6000), Options(), Budget(10**6, 0))
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(path.parent)
        assert 4 * layout.tokens == processor.get_number_of_image_patches(6000, 8000, {})


def test_a_checkpoint_with_only_a_vocabulary_and_merges_is_converted(tmp_path):
    folder = Path(shutil.copytree(tiny("qwen2"), tmp_path / "old"))
    stored = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    added = {token["content"]: token["id"] for token in stored["added_tokens"]}
    (folder / "vocab.json").write_text(json.dumps(stored["model"]["vocab"] | added))
    (folder / "merges.txt").write_text("\n".join(map(" ".join, stored["model"]["merges"])))
    tokenizer, text = Tokenizer(describe("old", folder)), "Describe the picture<|im_end|>"
    assert tokenizer.encode(text) == make_builder("qwen2").tokenizer.encode(text)
    assert tokenizer.path.is_file()
