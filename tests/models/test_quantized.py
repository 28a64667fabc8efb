"""Quantised checkpoints give the log-probabilities that transformers gives for the same weights."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.entrypoints.convert import AutoAWQConverter, FP8BlockDequantizer
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import FAMILIES, TINY, tiny
from tests.support.engines import Driver, load, mixed_requests, tiny_checkpoint
from tests.support.fake_runner import load_tokenizer
from tests.support.planted import post
from tests.support.quantized import FORMATS, SKIPPED, quantized, write
from tests.support.recordings import question, replay
from tests.support.server import Server
from vlserve.checkpoint import load_checkpoint
from vlserve.engine.runner import loader
from vlserve.errors import UsageError
from vlserve.kernels.cpu.library import Format
from vlserve.kernels.reference import Kernels
from vlserve.layers.files import TensorFiles
from vlserve.layers.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
TOLERANCE = 1e-3
DOWN = "model.layers.1.mlp.down_proj"


def oracle(family, folder, **options):
    auto = "AutoModelForImageTextToText" if TINY[family].takes else "AutoModelForCausalLM"
    return getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32, **options)


def largest_error(family, runner, model):
    prompt, params = request = mixed_requests(family, max_tokens=3)[-1]
    [samples] = Driver(runner).run(request)
    tokens = [*prompt.token_ids, *(sample.token for sample in samples[:-1])]
    inputs = TINY[family].oracle_inputs(tiny(family), prompt, len(tokens)) if prompt.spans else {}
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([tokens]), **inputs).logits[0, -params.max_tokens :]
    rows = zip(logits.log_softmax(1).numpy(), samples, strict=True)
    return np.max([abs(row[token] - value) for row, sample in rows for token, value in sample.top])


def native_tolerance(family, name, model):
    """Codes that are rounded again, to bytes, must add less than half of the format's own error."""
    if "fp8" in name or "reordered" in name:
        return largest_error(family, load(tiny_checkpoint(family)), model) / 2
    return 0.1


def contents(checkpoint):
    tensors = load_file(Path(checkpoint.folder, "model.safetensors"))
    config = json.loads(Path(checkpoint.folder, "config.json").read_text())
    return tensors, config["quantization_config"]


def read_by_others(name, checkpoint, floats):
    """transformers on the same files. compressed-tensors converts those that it cannot read."""
    folder, (tensors, config) = Path(checkpoint.folder), contents(checkpoint)
    if name.startswith("gptq") or name == "fp8_tensor":  # neither reads these
        return oracle("qwen2", floats)
    if name == "fp8":
        option = transformers.FineGrainedFP8Config(dequantize=True)
        return oracle("qwen2", folder, quantization_config=option)
    if name == "fp8_ragged":
        converter = FP8BlockDequantizer.from_pretrained(folder, (), (24, 48), torch.float32)
        return oracle("qwen2", write("qwen2", folder / "converted", converter.process(tensors)))
    if name == "awq":
        converter = AutoAWQConverter.from_autoawq_config(config | {"version": "gemm"})
        config = converter.update_config(None).model_dump(mode="json")
        folder = write("qwen2", folder / "converted", converter.process(tensors), config)
    option = transformers.CompressedTensorsConfig(dequantize=True)
    return oracle("qwen2", folder, quantization_config=option)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_means_what_other_readers_take_it_to_mean(name, tmp_path):
    checkpoint, floats = quantized("qwen2", name, tmp_path)
    model = read_by_others(name, checkpoint, floats)
    for backend in ("torch", "cpu"):
        assert (
            largest_error("qwen2", load(checkpoint, attention_backend=backend), model) < TOLERANCE
        )
    native = largest_error("qwen2", load(checkpoint, dtype="auto"), model)
    assert native < native_tolerance("qwen2", name, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_may_be_quantised_throughout(family, tmp_path):
    """The tower, the head and the routers too, with groups that overhang many of their rows."""
    checkpoint, floats = quantized(family, "w4a16_asymmetric", tmp_path, skipped="none")
    assert largest_error(family, load(checkpoint), oracle(family, floats)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "name", "stacked", "skipped", "kept"),
    [
        ("qwen3_vl_moe", "fp8_ragged", True, SKIPPED, Format.CODES_8),
        ("qwen3_vl_moe", "awq", False, SKIPPED, Format.CODES_4),
        ("qwen3_5_moe", "fp8_ragged", False, SKIPPED, Format.CODES_8),
        ("qwen3_5_moe", "w4a16_asymmetric", True, SKIPPED, Format.CODES_4),
        ("qwen3_5_moe", "gptq", False, ".*", Format.CODES_4),  # all but the routed experts
    ],
)
def test_experts_stay_small_in_every_layout(family, name, stacked, skipped, kept, tmp_path):
    checkpoint, floats = quantized(family, name, tmp_path, skipped, stacked)
    model, native = oracle(family, floats), load(checkpoint, dtype="auto")
    assert largest_error(family, load(checkpoint), model) < TOLERANCE
    assert largest_error(family, native, model) < native_tolerance(family, name, model)
    mlp = native.model.layers[0].mlp
    experts = getattr(mlp, "routed", mlp)
    assert experts.up.weight.native.format == experts.down.weight.native.format == kept


def test_a_product_that_joins_codes_and_floats_is_kept_in_bytes(tmp_path):
    checkpoint, _ = quantized("qwen2", "awq", tmp_path)
    layers = load(checkpoint, dtype="auto").model.layers
    formats = [layer.mixer.qkv.weight.native.format for layer in layers]
    assert formats == [Format.CODES_8, Format.CODES_4]


@pytest.mark.parametrize("name", FORMATS)
def test_a_part_of_a_layer_is_read_alone(name, tmp_path):
    checkpoint, floats = quantized("qwen2", name, tmp_path)
    files, kernels = (
        TensorFiles(Path(checkpoint.folder)),
        Kernels(torch.device("cpu"), torch.float32),
    )
    weights = Weights(files, kernels, checkpoint.quantization)
    whole = load_file(floats / "model.safetensors")[f"{DOWN}.weight"]
    for cut in (slice(0, 32), slice(32, 64), slice(21, 59), slice(37, None)):
        for axis, expected in (("outputs", whole[cut]), ("inputs", whole[:, cut])):
            part = weights.matrix(DOWN, 64, 160, bias=False, part=(axis, cut))
            torch.testing.assert_close(part.floats().weight, expected)


def test_fp8_is_made_from_ordinary_weights_as_compressed_tensors_makes_it(tmp_path):
    """It leaves the tower, the head and the routers alone."""
    _, floats = quantized("qwen3_5_moe", "fp8_channel", tmp_path, r".*(visual|lm_head|gate$)")
    runner = load(tiny_checkpoint("qwen3_5_moe"), quantization="fp8")
    assert largest_error("qwen3_5_moe", runner, oracle("qwen3_5_moe", floats)) < TOLERANCE


def test_dummy_weights_have_the_format_of_the_config(tmp_path):
    checkpoint, _ = quantized("qwen2_vl", "awq", tmp_path)
    model = load(checkpoint, dtype="auto", load_format="dummy").model
    linears = (model.layers[0].mlp.up, model.tower.layers[0].mlp.up, model.head)
    formats = [linear.weight.native.format for linear in linears]
    assert formats == [Format.CODES_4, Format.INT16, Format.INT16]


def test_the_memory_that_is_asked_for_is_that_of_the_codes(tmp_path, monkeypatch):
    checkpoint, _ = quantized("qwen2", "w4a16", tmp_path)
    parameters = sum(map(torch.numel, load_file(tiny("qwen2") / "model.safetensors").values()))
    monkeypatch.setattr(loader, "available_memory", lambda: 1.1 * parameters)
    load(checkpoint, dtype="auto")
    for floats, dtype in ((tiny_checkpoint("qwen2"), "auto"), (checkpoint, "float32")):
        with pytest.raises(UsageError, match="not enough memory: the weights"):
            load(floats, dtype=dtype)


def changed(name, folder, change):
    checkpoint, _ = quantized("qwen2", name, folder)
    tensors, config = contents(checkpoint)
    change(tensors, config)
    return load_checkpoint(str(write("qwen2", folder / "changed", tensors, config)))


def test_scales_for_the_cache_and_activations_are_passed_over(tmp_path):
    parts = ("k_scale", "v_scale", "q_proj.input_scale", "k_proj.output_scale")
    scales = {f"model.layers.0.self_attn.{part}": torch.tensor(9.0) for part in parts}
    checkpoint = changed("fp8_channel", tmp_path, lambda tensors, _: tensors.update(scales))
    assert (
        largest_error("qwen2", load(checkpoint), oracle("qwen2", tmp_path / "floats")) < TOLERANCE
    )


def _replace(part, change):
    return lambda t, _: t.update({f"{DOWN}.{part}": change(t[f"{DOWN}.{part}"])})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp8", lambda t, _: t.pop(f"{DOWN}.weight_scale_inv"), f"{DOWN}.weight is torch.float8"),
        ("fp8", lambda _, c: c.update(weight_block_size=[128, 128]), "does not describe"),
        ("fp8", _replace("weight_scale_inv", lambda x: x.byte()), "torch.uint8 scales"),
        ("fp8", _replace("weight", lambda x: x.view(torch.int8)), "codes in torch.int8"),
        ("w8a16", lambda t, _: t.pop(f"{DOWN}.weight_scale"), f"lacks the tensor {DOWN}.weight_s"),
        ("w4a16", _replace("weight_packed", lambda x: x[:, 1:]), "weight_packed does not fit"),
        ("awq", lambda t, _: t.pop(f"{DOWN}.qzeros"), f"lacks the tensor {DOWN}.qzeros"),
        ("awq", lambda _, c: c.update(quant_method="gptq", version=None), "qweight does not fit"),
        ("gptq", lambda _, c: c.update(quant_method="awq"), "qweight does not fit"),
        ("gptq", _replace("g_idx", lambda x: x + 1), f"{DOWN}.g_idx does not fit"),
        ("gptq", _replace("bias", lambda x: x + 1), f"{DOWN}.bias is not zero"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_never_misread(name, change, message, tmp_path):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(changed(name, tmp_path, change))


def test_a_quantised_model_is_served_and_its_bundle_replays(tmp_path):
    checkpoint, _ = quantized("qwen2", "awq", tmp_path)
    (token,) = load_tokenizer(checkpoint).encode("~", add_special_tokens=False).ids
    weights = load_file(file := Path(checkpoint.folder, "model.safetensors"))
    weights["model.embed_tokens.weight"][token] = float("nan")
    # Untied, so that the bad row spoils only the requests that hold it.
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].nan_to_num()
    save_file(weights, file)
    flags = ("--quantization", "awq_marlin", "--dtype", "half", "--data-dir", tmp_path / "data")
    with Server(checkpoint.folder, *flags) as server:
        assert post(server, question("Hello", max_tokens=1, temperature=0), "ok").status_code == 200
        assert post(server, question("~", max_tokens=1), "tilde").status_code == 500
    [bundle] = (tmp_path / "data" / "crashes").iterdir()
    done = replay("crash", bundle, "--json", "--last", "1")
    assert (done.json["fault"], done.json["request_ids"]) == ("non_finite", ["tilde"])
