"""Qwen2-VL: a whole image or video at its own size, with rotary positions in two dimensions."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vlserve.kernels.interface import Norm
from vlserve.layers.mlp import Mlp
from vlserve.layers.rotary import patch_rotary
from vlserve.layers.weights import Weights
from vlserve.models.tower import Encoding, Tower
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint
from vlserve.types import Grid, Pixels


@dataclass(frozen=True)
class Merger:
    """Turns one token's patches into its embedding. The norm is over a patch or a whole token."""

    norm: Norm
    mlp: Mlp


class Qwen2Tower(Tower):
    """Later generations subclass this one, and first of all rename its parts."""

    patch_bias = False
    norm_names = ("norm1", "norm2")
    attention_names = ("attn.qkv", "attn.proj")
    mlp_names: tuple[str, ...] = ("mlp.fc1", "mlp.fc2")
    merger_names = ("ln_q", "mlp.0", "mlp.2")

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        spec = self.spec
        self.root = root = weights.root("model.visual", "visual")
        width, patch = spec.hidden_size, spec.patch_size
        shape = (3, spec.temporal_patch_size, patch, patch)
        self.patch_embedding = weights.linear(
            {f"{root}.patch_embed.proj": width}, *shape, bias=self.patch_bias
        )
        self.layers = self.load_layers(weights, f"{root}.blocks")
        self.merger = self.load_merger(weights, f"{root}.merger", width)
        self.rotary = patch_rotary(spec.rope_theta, width // spec.heads, self.kernels.device)

    def begin(self, pixels: Pixels, grid: Grid) -> Encoding:
        encoding = super().begin(pixels, grid)
        merge = self.spec.merge_size
        _, row, column, down, across = np.indices((grid.t, grid.h, grid.w, merge, merge))
        places = np.stack([row * merge + down, column * merge + across]).reshape(2, -1)
        encoding.rotation = self.rotary(self.kernels.upload(places))
        return encoding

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
