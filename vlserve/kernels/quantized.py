"""A quantised weight in one form, whatever its checkpoint's layout was."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vlserve.spec import Scheme

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = torch.finfo(FP8).max
# A scale for a whole row is repeated for groups of this many, so that rows can be cut and padded.
ROW_GROUP = 128
# The kernels multiply only by groups whose length is a multiple of this.
LEAST_GROUP = 32
# Weights that no kernel can multiply by are rounded to this, which adds a fifth of FP8's own error.
BYTES = Scheme(kind="int", bits=8, inputs=64)
FP8_BY_ROW = Scheme(kind="float", bits=8)  # what `--quantization fp8` makes
# What a weight of each `Scheme.format` takes where codes are kept, with its share of the scales.
CODE_BYTES = {"int4": 0.57, "int8": 1.07, "fp8": 1.07}
SLAB_WEIGHTS = 1 << 18


@dataclass(frozen=True)
class Quantized:
    """A weight is (code - zero) * scale. A row's last group may be short."""

    codes: Tensor  # [outputs, inputs]: FP8, or signed numbers of `bits` bits in int8
    scales: Tensor  # [outputs, groups], float32
    zeros: Tensor  # [outputs, groups], int8; 0 for FP8
    group: int  # inputs that share a scale
    bits: int

    @staticmethod
    def of(codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> "Quantized":
        """From scales and zeros that have one entry for each of the scheme's blocks."""
        outputs, inputs = codes.shape
        group = scheme.inputs if scales.shape[1] > 1 else ROW_GROUP

        def spread(blocks: Tensor) -> Tensor:
            rows = blocks.repeat_interleave(scheme.outputs or outputs, 0)[:outputs]
            return rows.expand(outputs, -(-inputs // group))

        zeros = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
        return Quantized(codes, spread(scales.float()), spread(zeros), group, scheme.bits)

    @staticmethod
    def join(parts: Sequence["Quantized"]) -> "Quantized":
        """Their rows, in order. All have one `kind`."""
        group = math.gcd(*(part.group for part in parts))
        tensors = ((p.codes, p.scales, p.zeros) for p in (part.regroup(group) for part in parts))
        codes, scales, zeros = map(torch.cat, zip(*tensors, strict=True))
        return Quantized(codes, scales, zeros, group, parts[0].bits)

    @property
    def kind(self) -> tuple[torch.dtype, int]:
        return self.codes.dtype, self.bits

    def dequantize(self) -> Tensor:
        """float32. This is what each format means, and every back end is tested against it."""
        groups = _grouped(self.codes.float(), self.group)
        groups.sub_(self.zeros[:, :, None].float()).mul_(self.scales[:, :, None])
        return groups.flatten(1)[:, : self.codes.shape[1]]

    def as_bytes(self) -> "Quantized":
        """8-bit integers. Only FP8 and short groups are rounded again."""
        if self.codes.dtype == torch.int8 and self.group % LEAST_GROUP == 0:
            return replace(self, bits=8)
        return Quantized.join([quantize(part.dequantize(), BYTES) for part in self.slabs()])

    def regroup(self, group: int) -> "Quantized":
        """The same weights, in groups of a size that divides the present one."""
        if group == self.group:
            return self
        count = -(-self.codes.shape[1] // group)
        scales, zeros = (
            x.repeat_interleave(self.group // group, 1)[:, :count]
            for x in (self.scales, self.zeros)
        )
        return Quantized(self.codes, scales, zeros, group, self.bits)

    def rows(self, index: slice | Tensor) -> "Quantized":
        codes = self.codes.view(torch.int8)[index].view(self.codes.dtype)
        return replace(self, codes=codes, scales=self.scales[index], zeros=self.zeros[index])

    def columns(self, start: int, stop: int) -> "Quantized":
        own = self.regroup(math.gcd(self.group, start))
        groups = slice(start // own.group, -(-stop // own.group))
        scales, zeros = own.scales[:, groups], own.zeros[:, groups]
        return replace(own, codes=own.codes[:, start:stop], scales=scales, zeros=zeros)

    def pad(self, outputs: int, inputs: int) -> "Quantized":
        """With this many rows and columns of zeros at the end."""
        width = self.codes.shape[1]
        groups = -(-(width + inputs) // self.group) - self.scales.shape[1]
        scales, zeros = (F.pad(x, (0, groups, 0, outputs)) for x in (self.scales, self.zeros))
        codes = F.pad(self.codes.view(torch.int8), (0, inputs, 0, outputs))
        codes[:, width : self.scales.shape[1] * self.group] = zeros[
            :, (width - 1) // self.group, None
        ]
        return replace(self, codes=codes.view(self.codes.dtype), scales=scales, zeros=zeros)

    def slabs(self) -> Iterator["Quantized"]:
        """A few rows at a time, so that work in floats stays small."""
        outputs, inputs = self.codes.shape
        rows = max(1, SLAB_WEIGHTS // inputs)
        return (self.rows(slice(row, row + rows)) for row in range(0, outputs, rows))


def quantize(weight: Tensor, scheme: Scheme) -> Quantized:
    """To the nearest code, with a symmetric scale for each group of each row."""
    inputs = weight.shape[1]
    peak = LARGEST_FP8 if scheme.kind == "float" else (1 << scheme.bits - 1) - 1
    by_row = Scheme(kind=scheme.kind, bits=scheme.bits, inputs=scheme.inputs)
    parts = []
    for slab in torch.split(weight, max(1, SLAB_WEIGHTS // inputs)):
        groups = _grouped(slab.float(), scheme.inputs or inputs)
        scales = groups.abs().amax(2) / peak
        scaled = (groups / scales.clamp(min=1e-30)[:, :, None]).flatten(1)[:, :inputs]
        codes = scaled.to(FP8) if scheme.kind == "float" else scaled.round_().to(torch.int8)
        parts.append(Quantized.of(codes, scales, None, by_row))
    return Quantized.join(parts)


def _grouped(floats: Tensor, group: int) -> Tensor:
    """[outputs, groups, group]. A short last group is filled with zeros."""
    missing = -floats.shape[1] % group
    return torch.unflatten(F.pad(floats, (0, missing)) if missing else floats, 1, (-1, group))
