"""A mixture of experts in place of an MLP, from any of the layouts that checkpoints have."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlserve.kernels.interface import Linear, Router
from vlserve.kernels.reference import Kernels
from vlserve.layers.linear import Floats, Matrix
from vlserve.layers.weights import Weights
from vlserve.spec import EXPERT_MULTIPLE, ExpertSpec


@dataclass(frozen=True)
class Experts:
    kernels: Kernels
    router: Router
    up: Linear
    down: Linear

    @property
    def parameters(self) -> int:
        router = self.router
        each = (self.up.parameters + self.down.parameters) // router.linear.outputs
        return router.linear.parameters + each * (router.chosen + router.shared)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.experts(x, self.router, self.up, self.down)


class _Expert(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix

    def part(self, start: int, stop: int, size: int) -> "_Expert":
        """These of its inner units, and then zeros up to `size`."""
        units, zeros = slice(start, stop), size - (stop - start)
        gate, up = (x.select("outputs", units).pad("outputs", zeros) for x in self[:2])
        return _Expert(gate, up, self.down.select("inputs", units).pad("inputs", zeros))


def load_experts(weights: Weights, name: str, width: int, spec: ExpertSpec) -> Experts:
    """An MLP is a sum over its inner units, so a shared expert is cut into several of one size."""
    size = spec.size + -spec.size % EXPERT_MULTIPLE
    experts = [x.part(0, spec.size, size) for x in _routed(weights, f"{name}.experts", width, spec)]
    logits = [weights.take(f"{name}.gate.weight", spec.count, width)]
    if spec.shared_size:
        shared = _expert(weights, f"{name}.shared_expert", width, spec.shared_size)
        starts = range(0, spec.shared_size, size)
        experts += [shared.part(at, min(at + size, spec.shared_size), size) for at in starts]
        logits += [weights.take(f"{name}.shared_expert_gate.weight", 1, width)] * len(starts)
    kernels, (gates, ups, downs) = weights.kernels, zip(*experts, strict=True)
    return Experts(
        kernels,
        Router(kernels.pack(torch.cat(logits), exact=True), spec.chosen, len(logits) - 1),
        gates[0].join(gates[1:] + ups).pack(kernels, gated=True),
        downs[0].join(downs[1:]).pack(kernels),
    )


def _routed(weights: Weights, name: str, width: int, spec: ExpertSpec) -> list[_Expert]:
    """One by one, or stacked; Qwen3-VL's stacks are published with their last axes swapped."""
    if not weights.has(f"{name}.down_proj"):
        return [_expert(weights, f"{name}.{i}", width, spec.size) for i in range(spec.count)]
    shapes = {
        f"{name}.gate_up_proj": (2 * spec.size, width),
        f"{name}.down_proj": (width, spec.size),
    }
    # One of the two may be square, but not both.
    swapped = all(weights.shape(stack)[1:] == shape[::-1] for stack, shape in shapes.items())
    both, downs = (
        weights.take(stack, spec.count, *shape[::-1]).mT
        if swapped
        else weights.take(stack, spec.count, *shape)
        for stack, shape in shapes.items()
    )
    return [_Expert(*map(Floats, parts)) for parts in zip(*both.chunk(2, 1), downs, strict=True)]


def _expert(weights: Weights, name: str, width: int, size: int) -> _Expert:
    gate, up = (weights.matrix(f"{name}.{x}_proj", size, width, bias=False) for x in ("gate", "up"))
    return _Expert(gate, up, weights.matrix(f"{name}.down_proj", width, size, bias=False))
