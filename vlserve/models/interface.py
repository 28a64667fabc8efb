"""All that the runner knows of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from vlserve.kernels.interface import Batch, LayerCache, LayerState
from vlserve.kernels.reference import Kernels
from vlserve.layers.layer import CacheSize, Footprint
from vlserve.layers.ranks import Ranks
from vlserve.layers.rotary import Rotary
from vlserve.models.tower import Tower
from vlserve.spec import TextSpec


class ImageRows(NamedTuple):
    """Embeddings for a run of a step's tokens: [1 + DeepStack levels, tokens, hidden]."""

    rows: slice
    features: Tensor


class Output(NamedTuple):
    logits: Tensor  # [sampled rows, vocabulary], float32
    sums: Tensor  # [tokens], float32: finite when the token's last hidden state is
    # [tokens, hidden]: those states, from `Batch.first_wanted` on. A graph's replay keeps none.
    hidden: Tensor | None = None


class Model(Protocol):
    """Takes device tensors only, and never waits for the device: a step can be captured."""

    spec: TextSpec  # of this rank's shard
    kernels: Kernels
    ranks: Ranks
    tower: Tower | None
    rotary: Rotary  # gives a batch its `rotation`
    parameters: int  # those of the decoder's layers that one token is multiplied by
    footprint: Footprint  # of all layers together
    caches: list[LayerCache]  # of the layers that keep pages
    states: list[LayerState]  # of the recurrent ones

    def allocate(self, size: CacheSize) -> None:
        """Replace the memory for all that the layers keep."""

    def prepare(self, batch: Batch) -> None:
        """A step's work on the host. `forward` does it, and a graph's replay must."""

    def forward(
        self,
        token_ids: Tensor,
        batch: Batch,
        sampled: Tensor | None = None,
        images: Sequence[ImageRows] = (),
    ) -> Output:
        """`sampled` holds the rows that need logits; None is all of them."""

    def logits(self, hidden: Tensor) -> Tensor:
        """From rows of `Output.hidden`: [rows, vocabulary], float32."""
