"""GLM-OCR's decoder and tower."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vlserve.kernels.interface import Batch, Heads
from vlserve.layers.layer import Layer
from vlserve.layers.mlp import Mlp
from vlserve.layers.weights import Weights
from vlserve.models.rotary_tower import RotaryTower
from vlserve.models.tower import Encoding
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint

MERGER_EPS = 1e-5  # the model's code fixes it


class Glm(Transformer):
    def load_layer(self, weights: Weights, name: str) -> Layer[Batch]:
        mixed, fed = (
            self.load_norm(weights, f"{name}.post_{part}_layernorm", self.spec.hidden_size)
            for part in ("self_attn", "mlp")
        )
        return replace(super().load_layer(weights, name), result_norms=(mixed, fed))

    def load_mlp(self, weights: Weights, layer: str) -> Mlp:
        kernels, width, inner = self.kernels, self.spec.hidden_size, self.spec.intermediate_size
        both = weights.matrix(f"{layer}.mlp.gate_up_proj", 2 * inner, width, bias=False)
        down = weights.linear({f"{layer}.mlp.down_proj": width}, inner, bias=False)
        return Mlp(kernels, both.pack(kernels, gated=True), "silu", down)


class GlmTower(RotaryTower):
    layer_norm = False
    mlp_names = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        spec, root, outputs = self.spec, self.root, self.outputs
        width, merge = spec.hidden_size, spec.merge_size
        self.norm = self.load_norm(weights, f"{root}.post_layernorm", width)
        # The convolution's inputs go feature by feature, and a token's go patch by patch.
        name = f"{root}.downsample"
        convolution = weights.matrix(name, outputs, width, merge, merge, bias=True)
        by_patch = torch.arange(width * merge**2).view(width, -1).T.flatten()
        self.downsample = convolution.select("inputs", by_patch).pack(weights.packer(name))
        name = f"{root}.merger"
        self.projection = weights.linear({f"{name}.proj": outputs}, outputs, bias=False)
        self.projection_norm = weights.norm(
            f"{name}.post_projection_norm", outputs, MERGER_EPS, bias=True
        )
        names = [f"{name}.{part}_proj" for part in ("gate", "up", "down")]
        self.mlp = weights.mlp(names, (outputs, 3 * outputs, outputs), spec.activation, bias=False)

    def load_heads(self, weights: Weights, layer: str) -> Heads:
        heads = super().load_heads(weights, layer)
        q, k = (self.load_norm(weights, f"{layer}.attn.{part}_norm", heads.dim) for part in "qk")
        return replace(heads, q_norm=q, k_norm=k)

    def merge(self, encoding: Encoding) -> Tensor:
        kernels = self.kernels
        x = kernels.norm(encoding.hidden, self.norm).view(encoding.grid.tokens, -1)
        x = kernels.linear(kernels.linear(x, self.downsample), self.projection)
        return self.mlp(F.gelu(kernels.norm(x, self.projection_norm)))


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    # One more layer follows the last. It drafts tokens.
    weights.skip(f"model.language_model.layers.{checkpoint.text.layers}.")
    return Glm(checkpoint.text, weights, GlmTower(checkpoint, weights))
