"""Idefics3 and SmolVLM: SigLIP on one square tile, then a pixel shuffle and a projection."""

from torch import Tensor

from vlserve.kernels.interface import Heads
from vlserve.layers.attention import Runs, VisionAttention
from vlserve.layers.layer import Layer
from vlserve.layers.weights import Weights
from vlserve.models.tower import Encoding, Tower
from vlserve.spec import VisionSpec
from vlserve.types import Grid, Pixels

ROOT = "model.vision_model"


class Idefics3Tower(Tower):
    def __init__(self, spec: VisionSpec, outputs: int, weights: Weights) -> None:
        super().__init__(spec, weights.kernels)
        assert spec.tile_size is not None
        width, patch, side = spec.hidden_size, spec.patch_size, spec.tile_size // spec.patch_size
        self.patch_embedding = weights.linear(
            {f"{ROOT}.embeddings.patch_embedding": width}, 3, patch, patch, bias=True
        )
        table = weights.take(f"{ROOT}.embeddings.position_embedding.weight", side * side, width)
        self.positions = self.kernels.place(self.in_token_order(table.view(side, side, width)))
        layers = (f"{ROOT}.encoder.layers.{i}" for i in range(spec.layers))
        self.layers = [_layer(spec, weights, name) for name in layers]
        self.norm = weights.norm(f"{ROOT}.post_layernorm", width, spec.norm_eps, bias=True)
        self.projection = weights.linear(
            {"model.connector.modality_projection.proj": outputs},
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


def _layer(spec: VisionSpec, weights: Weights, name: str) -> Layer[Runs]:
    width = spec.hidden_size
    attention = VisionAttention(
        weights.kernels,
        weights.linear({f"{name}.self_attn.{x}_proj": width for x in "qkv"}, width, bias=True),
        Heads(spec.heads, spec.heads, width // spec.heads),
        weights.linear({f"{name}.self_attn.out_proj": width}, width, bias=True),
    )
    mlp = [f"{name}.mlp.fc1", f"{name}.mlp.fc2"]
    return Layer(
        weights.norm(f"{name}.layer_norm1", width, spec.norm_eps, bias=True),
        attention,
        weights.norm(f"{name}.layer_norm2", width, spec.norm_eps, bias=True),
        weights.mlp(mlp, (width, spec.intermediate_size, width), spec.activation, bias=True),
    )
