"""Gated DeltaNet as a mixer: in place of keys and values, it keeps a state of a fixed size."""

from dataclasses import dataclass, field

from torch import Tensor

from vlserve.kernels.interface import Batch, DeltaRule, LayerState, Linear
from vlserve.kernels.reference import Kernels
from vlserve.layers.layer import Keeps, Mixer, Room


@dataclass
class GatedDeltaNet(Mixer[Batch]):
    kernels: Kernels
    qkv: Linear  # its outputs are `RecurrentSpec.projected`
    rule: DeltaRule
    out: Linear
    state: LayerState = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.parameters = self.qkv.parameters + self.out.parameters
        self.keeps = Keeps(state_bytes=self.kernels.state_bytes(self.rule.spec))

    def allocate(self, room: Room) -> None:
        self.state = self.kernels.allocate_state(room.slots, self.rule.spec)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self.kernels
        x = kernels.delta_rule(kernels.linear(x, self.qkv), self.rule, self.state, batch)
        return kernels.linear(x, self.out)
