"""Gated DeltaNet as a mixer: in place of keys and values, it keeps a state of a fixed size."""

from dataclasses import dataclass, field

from torch import Tensor

from vlserve.kernels.interface import Batch, DeltaRule, LayerState, Linear
from vlserve.kernels.reference import Kernels
from vlserve.layers.layer import CacheSize, Footprint, Mixer


@dataclass
class GatedDeltaNet(Mixer[Batch]):
    kernels: Kernels
    qkv: Linear  # its outputs are `RecurrentSpec.projected`
    rule: DeltaRule
    out: Linear
    state: LayerState = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.parameters = self.qkv.parameters + self.out.parameters
        self.footprint = Footprint(state_bytes=self.kernels.state_bytes(self.rule.spec))

    def allocate(self, size: CacheSize) -> None:
        self.state = self.kernels.allocate_state(size.slots, self.rule.spec)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self.kernels
        x = kernels.delta_rule(kernels.linear(x, self.qkv), self.rule, self.state, batch)
        return kernels.linear(x, self.out)
