"""Quantised weights on a GPU: how they are kept, and which product multiplies them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vlserve.kernels.gpu import codes
from vlserve.kernels.gpu.base import TORCH_FP8, TORCH_INT4
from vlserve.kernels.quantized import FP8, LEAST_GROUP, Quantized

DEPTH: int = codes.DEPTH.value
ROWS, COLUMNS = 32, 64  # of a tile of the result
MOST_SPLITS = 8
# torch's 4-bit product reads the whole weight for every 16 rows.
TORCH_INT4_ROWS = 16
TORCH_INT4_GROUPS = (32, 64, 128, 256)
# With more rows than this, arithmetic outweighs memory: cuBLAS gets a passing copy in floats.
FEW_ROWS = 128
ROUNDED_TILE = 2048


class Launcher(Protocol):
    dtype: torch.dtype
    deterministic: bool
    multiprocessors: int

    @property
    def launch(self) -> Callable[..., None]: ...

    def has_product(self, name: str) -> bool: ...


@dataclass(frozen=True)
class DeviceCodes:
    """A row is padded to whole tiles of DEPTH inputs.

    Bytes are [outputs, inputs]. Nibbles are in the order that torch's 4-bit product reads: words
    are [outputs / 8, tiles, 8 outputs * 4 a, 2 b], and nibble 4c + d of a word is the tile's input
    32b + 8d + 2a + c, plus 8.
    """

    codes: Tensor
    scales: Tensor  # [groups, outputs]
    zeros: Tensor | None  # the same; None for FP8
    group: int  # half of a tile, or whole tiles
    inputs: int
    affine: Tensor | None = None  # for torch's 4-bit product: [groups, outputs, scale and offset]

    @property
    def outputs(self) -> int:
        return self.scales.shape[1]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.codes, self.scales, self.zeros


def pack(kernels: Launcher, weight: Quantized, reads_fp8: bool) -> DeviceCodes:
    """`reads_fp8`: whether Triton has that type on this GPU."""
    if weight.group % LEAST_GROUP:
        weight = weight.as_bytes()
    outputs, inputs = weight.codes.shape
    by_row = weight.codes.dtype == FP8 and bool((weight.scales == weight.scales[:, :1]).all())
    if weight.group % DEPTH:
        weight = weight.regroup(LEAST_GROUP)
    weight = weight.pad(0, -inputs % DEPTH)
    scales, group = weight.scales.T.contiguous(), weight.group
    if weight.codes.dtype == FP8:
        kept = weight.codes.contiguous().view(FP8 if reads_fp8 else torch.uint8)
        if by_row:
            scales, group = weight.scales[:, 0].contiguous()[None], kept.shape[1]
        return DeviceCodes(kept, scales, None, group, inputs)
    zeros = weight.zeros.T.contiguous()
    if weight.bits == 8:
        return DeviceCodes(weight.codes.contiguous(), scales, zeros, group, inputs)
    fits = group in TORCH_INT4_GROUPS and not (outputs % 8 or inputs % math.lcm(group, 2 * DEPTH))
    affine = None
    if fits and kernels.has_product(TORCH_INT4):
        affine = torch.stack([scales, -scales * zeros], dim=2).to(kernels.dtype)
    words = _words(weight.pad(-outputs % 8, 0).codes)
    return DeviceCodes(words, scales, zeros, group, inputs, affine)


def product(kernels: Launcher, x: Tensor, weight: DeviceCodes, bias: Tensor | None) -> Tensor:
    """`x` is [tokens, inputs]."""
    by_row = weight.zeros is None and len(weight.scales) == 1
    if by_row and weight.outputs % 16 == 0 and kernels.has_product(TORCH_FP8):
        return _torch_fp8(kernels, x, weight, bias)
    if weight.affine is not None and len(x) <= TORCH_INT4_ROWS:
        y = torch._weight_int4pack_mm(x, weight.codes, weight.group, weight.affine)
        return y if bias is None else y.add_(bias)
    if len(x) <= FEW_ROWS or kernels.deterministic:
        return multiply(kernels, x, weight, bias)
    floats = x.new_empty(weight.outputs, weight.inputs)
    grid = (-(-weight.inputs // DEPTH), -(-weight.outputs // COLUMNS))
    kernels.launch(codes.expand, grid, *weight.tensors, floats, **_shape(weight))
    return torch.nn.functional.linear(x, floats, bias)


def multiply(kernels: Launcher, x: Tensor, weight: DeviceCodes, bias: Tensor | None) -> Tensor:
    """A weight with few outputs is split along its inputs, so that it occupies the whole GPU."""
    across, tiles = -(-weight.outputs // COLUMNS), -(-weight.inputs // DEPTH)
    wanted = 1 if kernels.deterministic else min(2 * kernels.multiprocessors // across, MOST_SPLITS)
    span = -(-tiles // max(wanted, 1))
    splits = -(-tiles // span)
    dtype = torch.float32 if splits > 1 else x.dtype
    out = x.new_empty(splits, len(x), weight.outputs, dtype=dtype)
    kernels.launch(
        codes.multiply, (-(-len(x) // ROWS), across, splits), x, *weight.tensors, bias, out, len(x),
        **_shape(weight), ROWS=ROWS, SPAN=span * DEPTH, num_stages=4,
    )  # fmt: skip
    return out.sum(0).to(x.dtype) if splits > 1 else out[0]


def _torch_fp8(kernels: Launcher, x: Tensor, weight: DeviceCodes, bias: Tensor | None) -> Tensor:
    """Each token's activations are rounded to FP8 too, as such checkpoints intend."""
    padded = weight.codes.shape[1]
    rounded = x.new_empty(len(x), padded, dtype=torch.uint8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    kernels.launch(
        codes.round_rows, (len(x),), x, rounded, scales,
        INPUTS=weight.inputs, PADDED=padded, TILE=ROUNDED_TILE,
    )  # fmt: skip
    columns = weight.codes.view(FP8).T
    return torch._scaled_mm(
        rounded.view(FP8), columns, scales, weight.scales, bias, out_dtype=x.dtype
    )


def _shape(weight: DeviceCodes) -> dict[str, Any]:
    sizes = {"INPUTS": weight.inputs, "OUTPUTS": weight.outputs}
    return sizes | {"GROUP": weight.group, "COLUMNS": COLUMNS}


def _words(signed: Tensor) -> Tensor:
    eights, tiles = len(signed) // 8, signed.shape[1] // DEPTH
    inputs = (signed + 8).view(torch.uint8).reshape(eights, 8, tiles, 2, 4, 4, 2)  # b, d, a, c
    nibbles = inputs.permute(0, 2, 1, 5, 3, 6, 4).reshape(eights, tiles, 32, 16)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)
