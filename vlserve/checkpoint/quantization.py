"""A config's `quantization_config`, or a refusal that names the variant.

Which modules were left out is not read from here. The lists name them as some past version of
transformers did, while each module's own tensors say it for certain.
"""

from typing import Any, NoReturn

from msgspec import Struct

from vlserve.checkpoint.files import Config, typed
from vlserve.errors import Unsupported, UsageError
from vlserve.spec import Quantization, Scheme

SUPPORTED = "FP8, compressed-tensors (FP8, W8A8, W4A16, W8A16), AWQ and GPTQ"
_WHERE = "config.json's quantization_config"
_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


class _Fp8(Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[int, int] | None = None


class _Grouped(Struct):
    """AWQ's and GPTQ's."""

    bits: int = 4
    group_size: int = 128
    desc_act: bool = False
    version: Any = "gemm"
    backend: Any = None
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str = "int32"
    is_marlin_format: bool = False
    dynamic: dict[str, Config] | None = None


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: Any = None


class _Group(Struct):
    targets: list[str] = []
    weights: _Weights | None = None
    format: str | None = None


class _Compressed(Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    sparsity_config: Config | None = None
    transform_config: Config | None = None


def read_quantization(config: Config) -> Quantization | None:
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    if not stated:
        return None
    method = stated.get("quant_method") if isinstance(stated, dict) else None
    match method:
        case "fp8":
            quantization = _fp8(typed(stated, _Fp8, _WHERE))
        case "awq":
            quantization = _awq(typed(stated, _Grouped, _WHERE))
        case "gptq":
            quantization = _gptq(typed(stated, _Grouped, _WHERE))
        case "compressed-tensors":
            quantization = _compressed(typed(stated, _Compressed, _WHERE))
        case _:
            _refuse(str(method or "an unknown method"))
    for scheme in quantization.schemes:
        bits = (4, 8) if scheme.kind == "int" else (8,)
        if scheme.bits not in bits:
            _refuse(f"{method} with {scheme.bits}-bit {scheme.kind}s")
        if min(scheme.outputs, scheme.inputs) < 0:
            _refuse(f"{method} in blocks of {scheme.outputs} by {scheme.inputs}")
    return quantization


def check_flag(asked: str | None, stated: Quantization | None) -> None:
    """`--quantization` converts ordinary weights, and otherwise must agree with the checkpoint."""
    if asked is None or (stated is None and asked in ("int8", "fp8")):
        return
    if stated is None:
        raise UsageError(
            f"--quantization {asked} needs a checkpoint in that format, and this one is not "
            "quantised. Leave it out, or use fp8 or int8 to quantise it as it loads"
        )
    names: set[str] = {stated.method}
    if any(scheme.kind == "float" for scheme in stated.schemes):
        names.add("fp8")
    if stated.method in ("awq", "gptq"):
        names.add("moe_wna16")  # vLLM's name for either, on a model with experts
    if asked not in names:
        raise UsageError(
            f"--quantization {asked} disagrees with the checkpoint, which is {stated.method}. "
            "Leave it out"
        )


def _fp8(stated: _Fp8) -> Quantization:
    if stated.fmt != "e4m3":
        _refuse(f"fp8 in {stated.fmt}")
    outputs, inputs = stated.weight_block_size or (0, 0)
    scheme = Scheme(kind="float", bits=8, outputs=outputs, inputs=inputs)
    return Quantization(method="fp8", schemes=(scheme,))


def _awq(stated: _Grouped) -> Quantization:
    layout = str(stated.format or stated.version).lower()
    if stated.backend == "llm-awq":
        _refuse("awq for llm-awq")
    if layout != "gemm" or stated.bits != 4:
        _refuse(f"awq in {stated.bits} bits, version {layout}")
    return Quantization(method="awq", schemes=(_integers(stated.bits, stated.group_size),))


def _gptq(stated: _Grouped) -> Quantization:
    layout = "marlin" if stated.is_marlin_format else stated.checkpoint_format or stated.format
    if layout not in (None, "gptq", "gptq_v2") or not stated.pack_dtype.endswith("int32"):
        _refuse(f"gptq in the {layout or 'gptq'} layout, packed in {stated.pack_dtype}")
    base = {"bits": stated.bits, "group_size": stated.group_size}
    others = [own for pattern, own in (stated.dynamic or {}).items() if pattern[:2] != "-:"]
    variants = [typed(base | own, _Grouped, _WHERE) for own in ({}, *others)]
    schemes = tuple(_integers(each.bits, each.group_size) for each in variants)
    return Quantization(
        method="gptq",
        schemes=schemes,
        zeros_less_one=layout != "gptq_v2",
        reordered=stated.desc_act and stated.group_size > 0,
    )


def _compressed(stated: _Compressed) -> Quantization:
    if stated.transform_config:
        _refuse("compressed-tensors with transforms")
    if (sparsity := (stated.sparsity_config or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors in {sparsity}")
    schemes, reordered = [], False
    for group in stated.config_groups.values():
        if (weights := group.weights) is None:
            continue
        if (layout := group.format or stated.format) not in _COMPRESSED_FORMATS:
            _refuse(f"compressed-tensors in {layout}")
        if "Embedding" in group.targets:
            _refuse("compressed-tensors with quantised embeddings")
        blocks = {
            "tensor": (0, 0),
            "channel": (1, 0),
            "group": (1, max(0, weights.group_size or 0)),
            "block": weights.block_structure,
        }
        block = blocks.get(weights.strategy or "")
        if block is None or weights.type not in ("int", "float"):
            _refuse(f"compressed-tensors with {weights.type}s scaled by {weights.strategy}")
        kind: Any = weights.type
        schemes.append(Scheme(kind=kind, bits=weights.num_bits, outputs=block[0], inputs=block[1]))
        reordered |= weights.actorder in (True, "group", "dynamic")
    return Quantization(method="compressed-tensors", schemes=tuple(schemes), reordered=reordered)


def _integers(bits: int, group_size: int) -> Scheme:
    return Scheme(kind="int", bits=bits, inputs=max(0, group_size))  # -1 is the whole row


def _refuse(variant: str) -> NoReturn:
    raise Unsupported(f"its weights are quantised as {variant}; supported: {SUPPORTED}")
