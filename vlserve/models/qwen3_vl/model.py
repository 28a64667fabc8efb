"""Qwen3-VL: Qwen2-VL's tower with a learned position table, and DeepStack taps on the way."""

import math

import torch.nn.functional as F

from vlserve.layers.weights import Weights
from vlserve.models.qwen2_vl.model import Qwen2Tower
from vlserve.models.tower import Encoding
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint
from vlserve.types import Grid, Pixels


class Qwen3Tower(Qwen2Tower):
    patch_bias = True
    mlp_names = ("mlp.linear_fc1", "mlp.linear_fc2")
    merger_names = ("norm", "linear_fc1", "linear_fc2")

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        spec = self.spec
        assert spec.position_embeddings is not None
        width, side = spec.hidden_size, math.isqrt(spec.position_embeddings)
        table = weights.take(f"{self.root}.pos_embed.weight", side * side, width)
        self.positions = table.float().view(1, side, side, width).permute(0, 3, 1, 2)
        token_width = width * spec.merge_size**2
        self.taps = {
            layer: self.load_merger(
                weights, f"{self.root}.deepstack_merger_list.{index}", token_width
            )
            for index, layer in enumerate(spec.deepstack_layers)
        }

    def begin(self, pixels: Pixels, grid: Grid) -> Encoding:
        encoding = super().begin(pixels, grid)
        size = (grid.h * self.spec.merge_size, grid.w * self.spec.merge_size)
        table = F.interpolate(self.positions, size, mode="bilinear", align_corners=True)
        table = self.in_token_order(table[0].permute(1, 2, 0)).to(encoding.hidden.dtype)
        encoding.hidden.view(grid.t, *table.shape).add_(table)
        return encoding

    def advance(self, encoding: Encoding) -> None:
        merger = self.taps.get(encoding.stage)
        super().advance(encoding)
        if merger is not None:
            encoding.taps.append(self.run_merger(merger, encoding))


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    return Transformer(checkpoint.text, weights, Qwen3Tower(checkpoint, weights))
