"""Weights without files, for checks and benchmarks that need only a model's shapes."""

import math

import torch
from torch import Tensor

from vlserve.kernels.reference import Kernels
from vlserve.models.weights import Weights


class RandomWeights(Weights):
    """Whatever is asked for, drawn on the device and scaled so that activations stay near 1."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__({}, kernels)
        self._generator = torch.Generator("cuda" if kernels.device.type == "cuda" else "cpu")
        self._generator.manual_seed(0)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self.kernels.dtype, device=self.kernels.device)
        if len(shape) > 1:
            return tensor.normal_(0, math.prod(shape[1:]) ** -0.5, generator=self._generator)
        return tensor.normal_(float(name.endswith("weight")), 0.1, generator=self._generator)
