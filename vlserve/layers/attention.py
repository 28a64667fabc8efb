"""Attention as a mixer: causal over a paged cache in a decoder, and within runs in a tower."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from vlserve.kernels.interface import Batch, Heads, LayerCache, Linear, Rotation
from vlserve.kernels.reference import Kernels
from vlserve.layers.layer import CacheSize, Footprint, Mixer, Where


class Runs(NamedTuple):
    """A tower's patches. Each sees those of its own run, [starts[i], starts[i + 1])."""

    starts: Sequence[int]
    rotation: Rotation | None


@dataclass
class _Projected(Mixer[Where]):
    kernels: Kernels
    qkv: Linear  # outputs are all query heads, then key heads, then value heads
    heads: Heads
    out: Linear

    def __post_init__(self) -> None:
        self.parameters = self.qkv.parameters + self.out.parameters


@dataclass
class Attention(_Projected[Batch]):
    cache: LayerCache = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        token_bytes = self.kernels.cache_bytes(self.heads.kv, self.heads.dim)
        self.footprint = Footprint(token_bytes=token_bytes)

    def allocate(self, size: CacheSize) -> None:
        shape = (size.blocks, size.block_size, self.heads.kv, self.heads.dim)
        self.cache = self.kernels.allocate_cache(*shape)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        """Before the output's projection: [tokens, heads * head size]."""
        kernels = self.kernels
        q = kernels.rotate_and_cache(kernels.linear(x, self.qkv), self.heads, self.cache, batch)
        return kernels.paged_attention(q, self.cache, batch)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.linear(self.attend(x, batch), self.out)


@dataclass
class GatedAttention(Attention):
    gate: Linear  # its sigmoid scales each element of the result

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parameters += self.gate.parameters

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        return super().attend(x, batch) * self.kernels.linear(x, self.gate, "sigmoid")


class VisionAttention(_Projected[Runs]):
    def __call__(self, x: Tensor, runs: Runs) -> Tensor:
        kernels = self.kernels
        x = kernels.linear(x, self.qkv)
        kernels.tick()
        return kernels.linear(kernels.vision_attention(x, self.heads, *runs), self.out)
