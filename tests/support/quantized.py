"""The small checkpoints in each quantised format. compressed-tensors rounds and packs the codes."""

import json
import re
import shutil
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import tiny
from vlserve.checkpoint import load_checkpoint

# Those that Qwen leaves in floats, and one of each product that joins several layers.
SKIPPED = r".*(vis(ual|ion)|lm_head|connector|in_proj_[ab]|gate$|layers\.0\.self_attn\.k_proj)"


@dataclass
class Rounded:
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    values: torch.Tensor


@dataclass
class Format:
    """compressed-tensors' own layouts. Each subclass lays the same codes out in another way."""

    weights: dict
    layout: str = "pack-quantized"

    def round(self, weight):
        """A ragged last block is filled with zeros, and cut again."""
        args, (outputs, inputs) = QuantizationArgs(**self.weights), weight.shape
        block = args.block_structure or (1, args.group_size or inputs)
        height, width = weight.shape if args.strategy == "tensor" else block
        padded = F.pad(weight, (0, -inputs % width, 0, -outputs % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        codes = quantize(padded, scales, zeros, args, dtype=args.pytorch_dtype())
        values = dequantize(codes, scales, zeros, args)
        return Rounded(codes[:outputs, :inputs], scales, zeros, values[:outputs, :inputs])

    def config(self, skipped):
        group = {"targets": ["Linear"], "weights": self.weights}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self.layout,
            "config_groups": {"group_0": group},
            "ignore": skipped,
        }

    def tensors(self, layer):
        if self.layout != "pack-quantized":
            return {"weight": layer.codes, "weight_scale": layer.scales}
        bits = self.weights["num_bits"]
        tensors = {
            "weight_packed": pack_to_int32(layer.codes, bits),
            "weight_scale": layer.scales,
            "weight_shape": torch.tensor(layer.codes.shape),
        }
        if not self.weights["symmetric"]:
            tensors["weight_zero_point"] = pack_to_int32(layer.zeros, bits, packed_dim=0)
        return tensors


class Fp8(Format):
    def config(self, skipped):
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": self.weights.get("block_structure"),
            "modules_to_not_convert": skipped,
        }

    def tensors(self, layer):
        if "block_structure" in self.weights:
            return {"weight": layer.codes, "weight_scale_inv": layer.scales}
        scales = {"weight_scale": layer.scales.squeeze(), "input_scale": torch.tensor(0.1)}
        return {"weight": layer.codes} | scales


class Awq(Format):
    def config(self, skipped):
        sizes = {"bits": 4, "group_size": self.weights["group_size"], "zero_point": True}
        return {"quant_method": "awq", "version": "GEMM", "modules_to_not_convert": skipped} | sizes

    def tensors(self, layer):
        def pack(codes):
            eights = codes.T.unflatten(1, (-1, 8))
            return pack_to_int32(eights[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

        return {"qweight": pack(layer.codes), "qzeros": pack(layer.zeros), "scales": layer.scales.T}


@dataclass
class Gptq(Format):
    layout: str = "gptq"
    reordered: bool = False
    _order: torch.Tensor = field(init=False)

    def round(self, weight):
        inputs, seeded = weight.shape[1], torch.Generator().manual_seed(0)
        order = torch.randperm(inputs, generator=seeded) if self.reordered else torch.arange(inputs)
        layer, self._order = super().round(weight[:, order]), order.argsort()
        layer.codes, layer.values = layer.codes[:, self._order], layer.values[:, self._order]
        return layer

    def config(self, skipped):
        return {
            "quant_method": "gptq",
            "checkpoint_format": self.layout,
            "bits": self.weights["num_bits"],
            "group_size": self.weights["group_size"],
            "sym": self.weights["symmetric"],
            "desc_act": self.reordered,
            "dynamic": {f"-:{re.escape(name)}": {} for name in skipped},
        }

    def tensors(self, layer):
        bits, less = self.weights["num_bits"], int(self.layout == "gptq")
        return {
            "qweight": pack_to_int32(layer.codes, bits).T,
            "qzeros": pack_to_int32(layer.zeros.T - less, bits),
            "scales": layer.scales.T,
            "g_idx": self._order.int() // self.weights["group_size"],
            "bias": torch.zeros(len(layer.codes)),
        }


def _fp8(strategy, **more):
    return {"type": "float", "num_bits": 8, "strategy": strategy} | more


def _integers(bits, group=None, symmetric=True):
    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"type": "int", "num_bits": bits, "symmetric": symmetric} | grouping


FORMATS = {
    "fp8": Fp8(_fp8("block", block_structure=[32, 32])),
    "fp8_ragged": Fp8(_fp8("block", block_structure=[24, 48])),
    "fp8_tensor": Fp8(_fp8("tensor")),
    "fp8_channel": Format(_fp8("channel"), "float-quantized"),
    "fp8_block": Format(_fp8("block", block_structure=[48, 64]), "float-quantized"),
    "w8a8": Format(_integers(8), "int-quantized"),
    "w8a16": Format(_integers(8, 32)),
    "w4a16": Format(_integers(4, 32)),
    "w4a16_asymmetric": Format(_integers(4, 32, symmetric=False)),
    "awq": Awq(_integers(4, 32, symmetric=False)),
    "gptq": Gptq(_integers(4, 64, symmetric=False)),
    "gptq_8_v2": Gptq(_integers(8, 32, symmetric=False), "gptq_v2"),
    "gptq_reordered": Gptq(_integers(4, 32), reordered=True),
}


def write(family, folder, tensors, quantization=None):
    """A tiny checkpoint with other tensors."""
    shutil.copytree(tiny(family), folder, dirs_exist_ok=True)
    own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(own, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )
    return folder


def quantized(family, name, folder, skipped=SKIPPED, stacked=False):
    """The checkpoint, and the folder of an ordinary one that holds the values of its codes.

    Experts are stored one by one, unless `stacked`.
    """
    form, floats = FORMATS[name], load_file(tiny(family) / "model.safetensors")
    stored, left = {}, []
    for key, tensor in floats.items():
        module = key.removesuffix(".weight")
        if ".experts." in key:
            stored |= _experts(form, key, tensor, family == "qwen3_vl_moe", stacked)
        elif tensor.ndim != 2 or "embed" in key:
            stored[key] = tensor
        elif re.match(skipped, module):
            stored[key] = tensor
            left.append(module)
        else:
            stored |= _layer(form, module, tensor)
    stored |= {key: tensor for key, tensor in floats.items() if key.endswith(".bias")}
    write(family, folder / "quantized", stored, form.config(left))
    return load_checkpoint(str(folder / "quantized")), write(family, folder / "floats", floats)


def _layer(form, module, weight):
    """It also rounds `weight`, in place."""
    layer = form.round(weight)
    weight.copy_(layer.values)
    return {f"{module}.{part}": tensor for part, tensor in form.tensors(layer).items()}


def _experts(form, key, stack, swapped, stacked):
    root, _, layer = key.rpartition(".")
    experts, stored = stack.mT if swapped else stack, {}
    if not stacked:
        names = ("gate_proj", "up_proj") if layer == "gate_up_proj" else (layer,)
        for index, expert in enumerate(experts):
            for name, weight in zip(names, expert.chunk(len(names)), strict=True):
                stored |= _layer(form, f"{root}.{index}.{name}", weight)
        return stored
    layers = [_layer(form, key, expert) for expert in experts]
    stored = {name: torch.stack([each[name] for each in layers]) for name in layers[0]}
    if isinstance(form, Fp8):  # as Qwen and transformers name them
        return {k.replace(".weight", ""): x.mT if swapped else x for k, x in stored.items()}
    return stored
