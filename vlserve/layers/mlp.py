"""The dense MLP, gated or plain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlserve.kernels.interface import Linear
from vlserve.kernels.reference import Kernels
from vlserve.spec import Activation


@dataclass(frozen=True)
class Mlp:
    kernels: Kernels
    up: Linear
    activation: Activation
    down: Linear

    @property
    def parameters(self) -> int:
        return self.up.parameters + self.down.parameters

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self.kernels
        slabs = [
            kernels.linear(kernels.linear(x[rows], self.up, self.activation), self.down)
            for rows in kernels.slabs(0, len(x))
        ]
        return slabs[0] if len(slabs) == 1 else torch.cat(slabs)
