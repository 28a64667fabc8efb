"""Qwen2.5-VL: Qwen2-VL's tower with RMSNorm, a gated MLP, and most attention within windows."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vlserve.kernels.interface import Rotation
from vlserve.layers.weights import Weights
from vlserve.models.qwen2_vl.model import Qwen2Tower
from vlserve.models.tower import Encoding
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint
from vlserve.types import Grid, Pixels


class Qwen25Tower(Qwen2Tower):
    """Tokens are sorted by window on the way in, and put back on the way out."""

    layer_norm = False
    mlp_names = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        pixels: int = checkpoint.config["vision_config"]["window_size"]
        self._side = pixels // self.spec.merge_size // self.spec.patch_size  # a window's, in tokens

    def begin(self, pixels: Pixels, grid: Grid) -> Encoding:
        encoding = super().begin(pixels, grid)
        order = self.kernels.upload(np.argsort(self._windows(grid), kind="stable"))

        def by_window(patches: Tensor) -> Tensor:
            return patches.view(grid.tokens, -1).index_select(0, order).view(patches.shape)

        assert encoding.rotation is not None
        encoding.hidden = by_window(encoding.hidden)
        encoding.rotation = Rotation(
            by_window(encoding.rotation.cos), by_window(encoding.rotation.sin)
        )
        return encoding

    def runs(self, encoding: Encoding) -> list[int]:
        if encoding.stage in self.spec.full_attention_layers:
            return encoding.starts
        patches = np.bincount(self._windows(encoding.grid)) * self.spec.merge_size**2
        return [0, *patches.cumsum().tolist()]

    def merge(self, encoding: Encoding) -> Tensor:
        order = np.argsort(self._windows(encoding.grid), kind="stable")
        return super().merge(encoding).index_select(0, self.kernels.upload(np.argsort(order)))

    def _windows(self, grid: Grid) -> NDArray[np.int64]:
        """Each token's window. Those at the right and bottom edges may be smaller."""
        side = self._side
        time, row, column = np.indices((grid.t, grid.h, grid.w)).reshape(3, -1)
        rows, columns = -(-grid.h // side), -(-grid.w // side)
        windows: NDArray[np.int64] = (time * rows + row // side) * columns + column // side
        return windows


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    return Transformer(checkpoint.text, weights, Qwen25Tower(checkpoint, weights))
