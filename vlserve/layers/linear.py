"""A linear layer's weight between the checkpoint and the kernels, in its storage format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vlserve.kernels.interface import Linear
from vlserve.kernels.reference import Kernels

Axis = Literal["outputs", "inputs"]


class Matrix(Protocol):
    """Models rearrange weights through these methods only, so they take any format."""

    def select(self, axis: Axis, index: slice | Tensor) -> Self:
        """Some outputs or inputs, in this order: a part of a joined layer, or a rank's shard."""

    def pad(self, axis: Axis, count: int) -> Self:
        """With this many zero outputs or inputs at the end."""

    def join(self, others: Sequence[Self]) -> Self:
        """One product for layers that share an input: these outputs, then the others'."""

    def pack(self, kernels: Kernels, *, gated: bool = False) -> Linear:
        """For `Kernels.linear`. A format that a back end lacks is dequantised here."""


@dataclass(frozen=True)
class Floats:
    """The format of checkpoints that are not quantised."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def select(self, axis: Axis, index: slice | Tensor) -> "Floats":
        if axis == "inputs":
            return Floats(self.weight[:, index], self.bias)
        return Floats(self.weight[index], None if self.bias is None else self.bias[index])

    def pad(self, axis: Axis, count: int) -> "Floats":
        if not count:
            return self
        if axis == "inputs":
            return Floats(F.pad(self.weight, (0, count)), self.bias)
        bias = None if self.bias is None else F.pad(self.bias, (0, count))
        return Floats(F.pad(self.weight, (0, 0, 0, count)), bias)

    def join(self, others: Sequence["Floats"]) -> "Floats":
        if not others:
            return self
        parts = (self, *others)
        biases = [part.bias for part in parts if part.bias is not None]
        weight = torch.cat([part.weight for part in parts])
        return Floats(weight, torch.cat(biases) if biases else None)

    def pack(self, kernels: Kernels, *, gated: bool = False) -> Linear:
        return kernels.pack(self.weight, self.bias, gated=gated)
