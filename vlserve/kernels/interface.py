"""The data that passes between models and kernels.

The operations themselves are the methods of `reference.Kernels`. Every other back end subclasses
it, overrides what it does faster, and is tested against it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vlserve.spec import Activation, RecurrentSpec


@dataclass(frozen=True)
class Linear:
    """A weight, as `Kernels.pack` left it. Only the back end that made it reads `weight`."""

    weight: Any
    bias: Tensor | None
    inputs: int
    outputs: int  # of a gated weight: after gating
    gated: bool = False

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * (1 + self.gated)


@dataclass(frozen=True)
class Norm:
    """RMSNorm without a bias, whose weight may be float32 in any back end; LayerNorm with one."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int
    q_norm: Norm | None = None  # per head, before the rotation
    k_norm: Norm | None = None

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.kv) * self.dim


@dataclass(frozen=True)
class DeltaRule:
    """A Gated DeltaNet layer, between its projections. All but the norm is float32."""

    spec: RecurrentSpec
    taps: Tensor  # [taps, channels], the oldest input's first
    # [value heads]. A token keeps exp(-rates * softplus(its rate + rate_bias)) of the state.
    rates: Tensor
    rate_bias: Tensor
    norm: Norm  # of each head's result


@dataclass(frozen=True)
class Router:
    """Gives each expert a logit. Experts are SiLU-gated MLPs, laid end to end in two weights.

    A token takes its `chosen` best, weighted by their softmax, and all of the last `shared`, each
    weighted by its sigmoid.
    """

    linear: Linear
    chosen: int
    shared: int = 0


@dataclass(frozen=True)
class FusedLayer:
    """A mixer and an MLP, each after a norm, in the forms that a fused loop can run."""

    mixer_norm: Norm
    qkv: Linear
    heads: Heads | DeltaRule
    out: Linear
    mlp_norm: Norm
    up: Linear
    activation: Activation
    down: Linear
    gate: Linear | None = None  # its sigmoid scales attention's result
    router: Router | None = None  # with it, `up` and `down` hold experts
    result_norms: tuple[Norm, Norm] | None = None  # after `out`, and after a dense `down`


@dataclass(frozen=True)
class Rotation:
    """Rotary angles in float32, [tokens, head_dim / 2]. Element i pairs with i + head_dim / 2.

    M-RoPE's choice of axis for each frequency has already been made.
    """

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class LayerCache:
    """One layer's paged keys and values. The layout within a block is the back end's own.

    The first axis is the block. Slots past a sequence's length may hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor
    block_size: int


@dataclass(frozen=True)
class LayerState:
    """One recurrent layer's states. The first axis is the slot, and the rest the back end's own.

    A slot that has not been written may hold anything, NaN included.
    """

    windows: Tensor  # the convolution's last inputs
    matrices: Tensor  # float32


@dataclass(frozen=True)
class HostBatch:
    """Part of a `Batch` as it was before the upload: reading it back would wait for the device."""

    query_starts: NDArray[np.int32]
    lengths: NDArray[np.int32]
    block_tables: NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens sit. Tensors are int32 and contiguous, on the kernels' device."""

    query_starts: Tensor  # [seqs + 1], into the step's tokens
    lengths: Tensor  # [seqs]: each sequence's context, this step's tokens included
    block_tables: Tensor  # [seqs, most blocks], padded with 0
    slots: Tensor  # [tokens]: block * block_size + offset; a negative slot is not written
    rotation: Rotation
    max_query: int
    max_length: int
    host: HostBatch | None = None
    # [seqs, 2]: the state slot to read, and the one to write. A negative first is a state of
    # zeros. A negative second marks a graph's padding, which leaves no state.
    states: Tensor | None = None
    # Nothing is predicted from earlier tokens, so the last layer may leave their rows as they are.
    first_wanted: int = 0


class FusedDecoder(Protocol):
    def __call__(self, hidden: Tensor, batch: Batch, start: int, stop: int) -> Tensor:
        """Run layers [start, stop) on the residual stream [tokens, hidden], maybe in place.

        It calls the kernels' `tick` as it goes.
        """


# The same for one layer of a tower, given its runs' starts and their rotation.
FusedVision = Callable[[Tensor, Sequence[int], Rotation | None], Tensor]
