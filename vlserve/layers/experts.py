"""A mixture of experts in place of an MLP, from any of the layouts that checkpoints have."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlserve.kernels.interface import Linear, Router
from vlserve.kernels.reference import Kernels
from vlserve.layers.layer import FeedForward
from vlserve.layers.linear import Matrix, alike
from vlserve.layers.mlp import Mlp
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


@dataclass(frozen=True)
class ExpertsAndShared:
    """A shared expert in another format than the routed ones cannot be packed among them."""

    routed: Experts
    shared: Mlp
    gate: Linear  # its one output's sigmoid scales the shared expert

    @property
    def parameters(self) -> int:
        return self.routed.parameters + self.shared.parameters + self.gate.parameters

    def __call__(self, x: Tensor) -> Tensor:
        return self.routed(x) + self.shared(x) * self.routed.kernels.linear(x, self.gate, "sigmoid")


class _Expert(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix

    def part(self, start: int, stop: int, size: int) -> "_Expert":
        """These of its inner units, and then zeros up to `size`."""
        units, zeros = slice(start, stop), size - (stop - start)
        gate, up = (x.select("outputs", units).pad("outputs", zeros) for x in self[:2])
        return _Expert(gate, up, self.down.select("inputs", units).pad("inputs", zeros))


def load_experts(weights: Weights, name: str, width: int, spec: ExpertSpec) -> FeedForward:
    """An MLP is a sum over its inner units, so a shared expert is cut into several of one size."""
    kernels, size = weights.kernels, spec.size + -spec.size % EXPERT_MULTIPLE
    experts = [x.part(0, spec.size, size) for x in _routed(weights, f"{name}.experts", width, spec)]
    logits = weights.floats(f"{name}.gate", spec.count, width)
    if not spec.shared_size:
        return _pack(kernels, experts, logits, spec)
    shared = _expert(weights, f"{name}.shared_expert", width, spec.shared_size)
    gate = weights.floats(f"{name}.shared_expert_gate", 1, width)
    if kernels.keeps_codes and not all(map(alike, shared, experts[0])):
        up = shared.gate.join([shared.up]).pack(kernels, gated=True)
        mlp = Mlp(kernels, up, "silu", shared.down.pack(kernels))
        routed = _pack(kernels, experts, logits, spec)
        return ExpertsAndShared(routed, mlp, kernels.pack(gate, exact=True))
    starts = range(0, spec.shared_size, size)
    experts += [shared.part(at, min(at + size, spec.shared_size), size) for at in starts]
    return _pack(kernels, experts, torch.cat([logits, *[gate] * len(starts)]), spec)


def _pack(kernels: Kernels, experts: list[_Expert], logits: Tensor, spec: ExpertSpec) -> Experts:
    gates, ups, downs = zip(*experts, strict=True)
    return Experts(
        kernels,
        Router(kernels.pack(logits, exact=True), spec.chosen, len(experts) - spec.count),
        gates[0].join(gates[1:] + ups).pack(kernels, gated=True),
        downs[0].join(downs[1:]).pack(kernels),
    )


def _routed(weights: Weights, name: str, width: int, spec: ExpertSpec) -> list[_Expert]:
    """One by one, or stacked; Qwen3-VL's stacks are published with their last axes swapped."""
    # One of the two may be square, but not both.
    up, down = weights.shape(f"{name}.gate_up_proj"), weights.shape(f"{name}.down_proj")
    weights.unstack(name, spec.count, swapped=up[1:2] == down[2:] == (width,))
    return [_expert(weights, f"{name}.{i}", width, spec.size) for i in range(spec.count)]


def _expert(weights: Weights, name: str, width: int, size: int) -> _Expert:
    if weights.has_matrix(f"{name}.gate_up_proj"):
        both = weights.matrix(f"{name}.gate_up_proj", 2 * size, width, bias=False)
        gate, up = (both.select("outputs", slice(at, at + size)) for at in (0, size))
    else:
        names = (f"{name}.gate_proj", f"{name}.up_proj")
        gate, up = (weights.matrix(each, size, width, bias=False) for each in names)
    return _Expert(gate, up, weights.matrix(f"{name}.down_proj", width, size, bias=False))
