"""Real weights in a quantised format: `python -m benchmarks.quantized_quality W4A16`.

The compressed-tensors package quantises a model's decoder and saves it. vlserve and transformers
then read those files, and are compared as in `benchmarks.quality`.
"""

import argparse
import asyncio
import shutil
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForImageTextToText, CompressedTensorsConfig

from benchmarks import quality
from vlserve.checkpoint import load_checkpoint

SKIPPED = ["lm_head", "re:.*vision_model.*", "re:.*connector.*"]
GROUP = 64  # SmolVLM's widths are not multiples of the usual 128


@torch.no_grad()
def quantize(source: str, preset: str, folder: Path) -> None:
    """To the nearest code, without calibration."""
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.bfloat16)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=SKIPPED)
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            layer.weight_scale.copy_(scales)
            layer.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    weights = shutil.ignore_patterns("*.safetensors*", "onnx")
    shutil.copytree(source, folder, ignore=weights, dirs_exist_ok=True)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def compare(source: str, folder: Path, tokens: int) -> None:
    checkpoint = load_checkpoint(str(folder))
    prompts = asyncio.run(quality.build_prompts(checkpoint, "low"))
    texts = quality.answered(checkpoint, prompts, tokens, dtype="auto")
    weights_only = CompressedTensorsConfig(dequantize=True)
    reference = quality.transformers_logits(
        checkpoint, texts, torch.float32, quantization_config=weights_only
    )
    print(f"{len(reference)} tokens of {len(texts)} answers, against transformers in float32")
    for name, own in (("these files", checkpoint), ("the original", load_checkpoint(source))):
        quality.report(name, quality.vlserve_logits(own, texts, {"dtype": "auto"}), reference)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=["FP8_DYNAMIC", "W8A8", "W4A16", "W4A16_ASYM"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--keep", type=Path, help="a folder for the quantised checkpoint")
    parser.add_argument("--tokens", type=int, default=64, help="the longest answer")
    options = parser.parse_args()
    source = load_checkpoint(options.model).folder
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if not (folder / "config.json").exists():
            quantize(source, options.preset, folder)
        compare(source, folder, options.tokens)


if __name__ == "__main__":
    main()
