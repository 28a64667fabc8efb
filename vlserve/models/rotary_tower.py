"""A tower that takes an image at its own size, and so has rotary positions in two dimensions."""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vlserve.layers.rotary import patch_rotary
from vlserve.layers.weights import Weights
from vlserve.models.tower import Encoding, Tower
from vlserve.spec import Checkpoint
from vlserve.types import Grid, Pixels


class RotaryTower(Tower):
    """The names are Qwen2-VL's, which most later towers keep."""

    roots = ("model.visual", "visual")
    patch_name = "patch_embed.proj"
    layers_name = "blocks"
    norm_names = ("norm1", "norm2")
    attention_names: tuple[str, ...] = ("attn.qkv", "attn.proj")
    patch_bias = True
    # A learned square of positions, if there is one. It is stretched over each image.
    table_name: str | None = None
    table_aligns_corners = True

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        spec, width = self.spec, self.spec.hidden_size
        self.root = root = weights.root(*self.roots)
        self.patch_embedding = weights.linear(
            {f"{root}.{self.patch_name}": width}, *self.patch_shape(), bias=self.patch_bias
        )
        self.layers = self.load_layers(weights, f"{root}.{self.layers_name}")
        self.rotary = patch_rotary(spec.rope_theta, width // spec.heads, self.kernels.device)
        self._table: Tensor | None = None
        if self.table_name is not None:
            assert spec.position_embeddings is not None
            side = math.isqrt(spec.position_embeddings)
            table = weights.take(f"{root}.{self.table_name}.weight", side * side, width)
            self._table = table.float().view(1, side, side, width).permute(0, 3, 1, 2)

    def patch_shape(self) -> tuple[int, ...]:
        """The inputs of the convolution that embeds patches, as the checkpoint has them."""
        return 3, self.spec.temporal_patch_size, self.spec.patch_size, self.spec.patch_size

    def begin(self, pixels: Pixels, grid: Grid) -> Encoding:
        encoding = super().begin(pixels, grid)
        merge = self.spec.merge_size
        _, row, column, down, across = np.indices((grid.t, grid.h, grid.w, merge, merge))
        places = np.stack([row * merge + down, column * merge + across]).reshape(2, -1)
        encoding.rotation = self.rotary(self.kernels.upload(places))
        if self._table is not None:
            size, corners = (grid.h * merge, grid.w * merge), self.table_aligns_corners
            table = F.interpolate(self._table, size, mode="bilinear", align_corners=corners)
            table = self.in_token_order(table[0].permute(1, 2, 0)).to(encoding.hidden.dtype)
            encoding.hidden.view(grid.t, *table.shape).add_(table)
        return encoding
