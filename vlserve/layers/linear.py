"""A linear layer's weight between the checkpoint and the kernels, in its storage format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from vlserve.kernels.interface import Linear
from vlserve.kernels.quantized import BYTES, Quantized, quantize
from vlserve.kernels.reference import Kernels

Axis = Literal["outputs", "inputs"]


class Matrix(Protocol):
    """Models rearrange weights through these methods only, so they take any format."""

    def select(self, axis: Axis, index: slice | Tensor) -> "Matrix":
        """Some outputs or inputs, in this order: a part of a joined layer, or a rank's shard."""

    def pad(self, axis: Axis, count: int) -> "Matrix":
        """With this many zero outputs or inputs at the end."""

    def join(self, others: Sequence["Matrix"]) -> "Matrix":
        """One product for layers that share an input: these outputs, then the others'."""

    def floats(self) -> "Floats": ...

    def pack(self, kernels: Kernels, *, gated: bool = False) -> Linear:
        """For `Kernels.linear`."""


@dataclass(frozen=True)
class Floats:
    """The format of checkpoints that are not quantised."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def select(self, axis: Axis, index: slice | Tensor) -> "Floats":
        if axis == "inputs":
            return Floats(self.weight[:, index], self.bias)
        return Floats(self.weight[index], _selected(self.bias, index))

    def pad(self, axis: Axis, count: int) -> "Floats":
        if not count:
            return self
        if axis == "inputs":
            return Floats(F.pad(self.weight, (0, count)), self.bias)
        return Floats(F.pad(self.weight, (0, 0, 0, count)), _padded(self.bias, count))

    def join(self, others: Sequence[Matrix]) -> Matrix:
        if not others:
            return self
        if not all(alike(self, other) for other in others):
            return Mixed((self, *others))
        parts = [part.floats() for part in (self, *others)]
        return Floats(torch.cat([part.weight for part in parts]), _joined_bias(parts))

    def floats(self) -> "Floats":
        return self

    def pack(self, kernels: Kernels, *, gated: bool = False) -> Linear:
        return kernels.pack(self.weight, self.bias, gated=gated)


@dataclass(frozen=True)
class Codes:
    """Any quantised format. Where a rearrangement would break up its groups, it turns to floats."""

    weight: Quantized
    bias: Tensor | None = None

    def select(self, axis: Axis, index: slice | Tensor) -> Matrix:
        if axis == "outputs":
            return Codes(self.weight.rows(index), _selected(self.bias, index))
        if isinstance(index, Tensor) or index.step not in (None, 1):
            return self.floats().select(axis, index)
        start, stop, _ = index.indices(self.weight.codes.shape[1])
        return Codes(self.weight.columns(start, stop), self.bias)

    def pad(self, axis: Axis, count: int) -> "Codes":
        if not count:
            return self
        if axis == "inputs":
            return Codes(self.weight.pad(0, count), self.bias)
        return Codes(self.weight.pad(count, 0), _padded(self.bias, count))

    def join(self, others: Sequence[Matrix]) -> Matrix:
        if not others:
            return self
        if not all(alike(self, other) for other in others):
            return Mixed((self, *others))
        parts = cast(list[Codes], [self, *others])
        return Codes(Quantized.join([part.weight for part in parts]), _joined_bias(parts))

    def floats(self) -> Floats:
        return Floats(self.weight.dequantize(), self.bias)

    def pack(self, kernels: Kernels, *, gated: bool = False) -> Linear:
        return kernels.pack_quantized(self.weight, self.bias, gated=gated)


@dataclass(frozen=True)
class Mixed:
    """Layers of different formats, joined. Where codes are kept, all become 8-bit integers."""

    parts: tuple[Matrix, ...]

    def select(self, axis: Axis, index: slice | Tensor) -> Matrix:
        return self.floats().select(axis, index)

    def pad(self, axis: Axis, count: int) -> "Mixed":
        first = self.parts[:-1]
        if axis == "inputs":
            first = tuple(part.pad(axis, count) for part in first)
        return Mixed((*first, self.parts[-1].pad(axis, count)))

    def join(self, others: Sequence[Matrix]) -> "Mixed":
        return Mixed((*self.parts, *others))

    def floats(self) -> Floats:
        first, *rest = (part.floats() for part in self.parts)
        return first.join(rest).floats()

    def pack(self, kernels: Kernels, *, gated: bool = False) -> Linear:
        if not kernels.keeps_codes:
            return self.floats().pack(kernels, gated=gated)
        first, *rest = map(_as_bytes, self.parts)
        return first.join(rest).pack(kernels, gated=gated)


def alike(first: Matrix, second: Matrix) -> bool:
    """Whether joining them keeps their format."""
    if isinstance(first, Codes) and isinstance(second, Codes):
        return first.weight.kind == second.weight.kind
    return isinstance(first, Floats) and isinstance(second, Floats)


def _as_bytes(matrix: Matrix) -> Codes:
    if isinstance(matrix, Codes):
        return Codes(matrix.weight.as_bytes(), matrix.bias)
    floats = matrix.floats()
    return Codes(quantize(floats.weight, BYTES), floats.bias)


def _selected(bias: Tensor | None, index: slice | Tensor) -> Tensor | None:
    return None if bias is None else bias[index]


def _padded(bias: Tensor | None, count: int) -> Tensor | None:
    return None if bias is None else F.pad(bias, (0, count))


def _joined_bias(parts: Sequence[Floats | Codes]) -> Tensor | None:
    biases = [part.bias for part in parts if part.bias is not None]
    return torch.cat(biases) if biases else None
