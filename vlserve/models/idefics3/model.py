"""Idefics3 and SmolVLM: SigLIP on one square tile, then a pixel shuffle and a projection."""

from torch import Tensor

from vlserve.layers.weights import Weights
from vlserve.models.tower import Encoding, Tower
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint
from vlserve.types import Grid, Pixels

ROOT = "model.vision_model"


class Idefics3Tower(Tower):
    norm_names = ("layer_norm1", "layer_norm2")
    attention_names = tuple(f"self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
    mlp_names = ("mlp.fc1", "mlp.fc2")

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        spec = self.spec
        assert spec.tile_size is not None
        width, patch, side = spec.hidden_size, spec.patch_size, spec.tile_size // spec.patch_size
        self.patch_embedding = weights.linear(
            {f"{ROOT}.embeddings.patch_embedding": width}, 3, patch, patch, bias=True
        )
        table = weights.take(f"{ROOT}.embeddings.position_embedding.weight", side * side, width)
        self.positions = self.kernels.place(self.in_token_order(table.view(side, side, width)))
        self.layers = self.load_layers(weights, f"{ROOT}.encoder.layers")
        self.norm = self.load_norm(weights, f"{ROOT}.post_layernorm", width)
        self.projection = weights.linear(
            {"model.connector.modality_projection.proj": self.outputs},
            width * spec.merge_size**2,
            bias=False,
        )

    def begin(self, pixels: Pixels, grid: Grid) -> Encoding:
        encoding = super().begin(pixels, grid)
        encoding.hidden += self.positions
        return encoding

    def merge(self, encoding: Encoding) -> Tensor:
        normed = self.kernels.norm(encoding.hidden, self.norm)
        return self.kernels.linear(normed.view(encoding.grid.tokens, -1), self.projection)


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    return Transformer(checkpoint.text, weights, Idefics3Tower(checkpoint, weights))
