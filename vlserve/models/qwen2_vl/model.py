"""Qwen2-VL's tower, which ends in a norm and an MLP over each token's patches."""

from dataclasses import dataclass

from torch import Tensor

from vlserve.kernels.interface import Norm
from vlserve.layers.mlp import Mlp
from vlserve.layers.weights import Weights
from vlserve.models.rotary_tower import RotaryTower
from vlserve.models.tower import Encoding
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint


@dataclass(frozen=True)
class Merger:
    """Turns one token's patches into its embedding. The norm is over a patch or a whole token."""

    norm: Norm
    mlp: Mlp


class Qwen2Tower(RotaryTower):
    """Later generations subclass this one, and first of all rename its parts."""

    patch_bias = False
    mlp_names: tuple[str, ...] = ("mlp.fc1", "mlp.fc2")
    merger_names = ("ln_q", "mlp.0", "mlp.2")

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        self.merger = self.load_merger(weights, f"{self.root}.merger", self.spec.hidden_size)

    def merge(self, encoding: Encoding) -> Tensor:
        return self.run_merger(self.merger, encoding)

    def run_merger(self, merger: Merger, encoding: Encoding) -> Tensor:
        x = self.kernels.norm(encoding.hidden.view(-1, len(merger.norm.weight)), merger.norm)
        return merger.mlp(x.view(encoding.grid.tokens, -1))

    def load_merger(self, weights: Weights, name: str, norm_size: int) -> Merger:
        norm, *mlp = (f"{name}.{part}" for part in self.merger_names)
        width = self.spec.hidden_size * self.spec.merge_size**2
        return Merger(
            self.load_norm(weights, norm, norm_size),
            weights.mlp(mlp, (width, width, self.outputs), "gelu", bias=True),
        )


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    return Transformer(checkpoint.text, weights, Qwen2Tower(checkpoint, weights))
