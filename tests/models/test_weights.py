import re

import numpy as np
import pytest
import torch

from tests.support.engines import Driver, edited, load, mixed_requests, tiny_checkpoint
from tests.support.published import PUBLISHED, published
from vlserve.checkpoint import describe
from vlserve.errors import UsageError
from vlserve.kernels.cpu.library import Format
from vlserve.kernels.reference import Kernels
from vlserve.layers.weights import Weights
from vlserve.models import build_model

NAME = "visual.blocks.1.attn.proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(NAME), f"lacks the tensor {NAME}"),
        (lambda t: t.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (
            lambda t: t.update({"visual.extra": t[NAME].copy()}),
            "no use for the tensor visual.extra",
        ),
        (lambda t: t.update({NAME: t[NAME][:5]}), f"{NAME} has shape [5, 32], but config.json"),
        (lambda t: t.update({NAME: t[NAME].astype(np.int8)}), f"{NAME} is torch.int8"),
    ],
)
def test_a_wrong_tensor_is_an_error_that_names_it(tmp_path, change, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(edited("qwen2_vl", tmp_path, weights=change))


@pytest.mark.parametrize("length", [0, 100, 100_000])
def test_a_file_that_is_cut_short_is_an_error_that_names_it(tmp_path, length):
    checkpoint, path = edited("llama", tmp_path), tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UsageError, match=r"model\.safetensors is damaged or cut short"):
        load(checkpoint)


def answers(runner):
    return Driver(runner).run(*mixed_requests("qwen2", max_tokens=3))


def test_a_stored_copy_of_a_tied_head_and_old_rotary_buffers_are_accepted(tmp_path):
    def weights(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)

    expected = answers(load(tiny_checkpoint("qwen2")))
    assert answers(load(edited("qwen2", tmp_path, weights=weights))) == expected


def test_a_tower_that_overflows_float16_in_its_last_layer_is_served(tmp_path):
    def weights(tensors):
        tensors["visual.blocks.2.mlp.down_proj.bias"][0] = 6e4
        tensors["visual.blocks.2.attn.proj.bias"][0] = 6e4

    checkpoint = edited("qwen2_5_vl", tmp_path, weights=weights)
    request = mixed_requests("qwen2_5_vl", max_tokens=1)[2]
    [[narrow]], [[wide]] = (
        Driver(load(checkpoint, dtype=dtype, attention_backend="torch")).run(request)
        for dtype in ("float16", "float32")
    )
    assert (narrow.error, narrow.token) == (None, wide.token)
    assert narrow.logprob == pytest.approx(wide.logprob, abs=0.05)


def test_a_loaded_model_does_not_depend_on_its_files(tmp_path):
    runner = load(edited("qwen2", tmp_path), attention_backend="torch")
    before = answers(runner)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert answers(runner) == before


def numbers_of(pattern, count, text):
    """A listing counts the layers that have a tensor. In a hybrid, the config says which."""
    if text.recurrent is None or not re.search("self_attn|linear_attn", pattern):
        return range(count)
    recurs = "linear_attn" in pattern
    numbers = [n for n in range(text.layers) if (n in text.recurrent.layers) == recurs]
    assert len(numbers) == count
    return numbers


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tensors_load_with_none_missing_or_left_over(name):
    folder, tensors = published(name), {}
    checkpoint = describe(name, folder)
    listing = (folder / "tensor_names.txt").read_text()
    for pattern, shape, count in re.findall(r"^(\S+) \[(.*)\] x(\d+)$", listing, re.MULTILINE):
        for index in numbers_of(pattern, int(count), checkpoint.text):
            sizes = [int(size) for size in shape.split(",")]
            tensors[pattern.replace(".N.", f".{index}.")] = torch.empty(sizes, device="meta")
    model = build_model(checkpoint, Weights(tensors, Kernels(torch.device("meta"), torch.bfloat16)))
    assert len(model.layers) == checkpoint.text.layers >= 24
    assert len(model.tower.layers) == checkpoint.vision.layers >= 12
    for layer in (model.layers[0], model.tower.layers[0]):
        linears = (layer.mixer.qkv, layer.mlp.up, layer.mlp.down)
        sizes = [size for x in linears for size in x.weight.shape]
        assert not any(size % 8 for size in sizes), "cuBLAS would use a slow kernel"


def test_int8_leaves_more_bits_to_a_towers_first_and_last_products():
    model = load(tiny_checkpoint("idefics3"), dtype="auto", quantization="int8").model
    tower = model.tower
    ends = (tower.patch_embedding, tower.projection)
    bulk = (tower.layers[0].mlp.up, model.layers[0].mixer.qkv, model.head)
    assert {linear.weight.native.format for linear in ends} == {Format.INT16}
    assert {linear.weight.native.format for linear in bulk} == {Format.INT8}
