"""A layer is a mixer, which lets tokens see each other, and then an MLP."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from vlserve.kernels.interface import Norm
from vlserve.kernels.reference import Kernels
from vlserve.layers.ranks import SINGLE, Ranks

# Where the tokens sit: a `Batch` in a decoder, `Runs` in a tower.
Where = TypeVar("Where")


class Footprint(NamedTuple):
    """What is kept for a sequence between steps, in bytes."""

    token_bytes: int = 0  # paged: for each token
    state_bytes: int = 0  # of a fixed size: for the whole sequence


class CacheSize(NamedTuple):
    """How much to keep: blocks of tokens, and slots for one state each."""

    blocks: int
    block_size: int
    slots: int = 0


class Mixer(ABC, Generic[Where]):
    parameters: int  # those that one token is multiplied by
    footprint = Footprint()

    def allocate(self, size: CacheSize) -> None:
        """Replace the memory for what it keeps."""

    @abstractmethod
    def __call__(self, x: Tensor, where: Where, /) -> Tensor:
        """[tokens, hidden] to the same. It never waits for the device."""


class FeedForward(Protocol):
    """Works on each token alone, and so keeps nothing."""

    @property
    def parameters(self) -> int:
        """Those that one token is multiplied by."""

    def __call__(self, x: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Layer(Generic[Where]):
    mixer_norm: Norm
    mixer: Mixer[Where]
    mlp_norm: Norm
    mlp: FeedForward
    ranks: Ranks = SINGLE  # that share the mixer and the MLP, each for a partial result
    # Of the mixer's result and of the MLP's, before each is added to the residual stream.
    result_norms: tuple[Norm, Norm] | None = None

    @property
    def parameters(self) -> int:
        return self.mixer.parameters + self.mlp.parameters


def run_layers(
    kernels: Kernels, layers: Sequence[Layer[Where]], hidden: Tensor, where: Where
) -> Tensor:
    """The residual stream after these layers. Each sum is made together with the norm after it."""
    x = kernels.norm(hidden, layers[0].mixer_norm)
    for index, layer in enumerate(layers):
        if index:
            hidden, x = kernels.add_norm(hidden, x, layer.mixer_norm)
        x = layer.ranks.sum(layer.mixer(x, where))
        if layer.result_norms:
            x = kernels.norm(x, layer.result_norms[0])
        hidden, x = kernels.add_norm(hidden, x, layer.mlp_norm)
        x = layer.ranks.sum(layer.mlp(x))
        if layer.result_norms:
            x = kernels.norm(x, layer.result_norms[1])
        kernels.tick()
    return hidden + x
