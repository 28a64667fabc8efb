"""PaddleOCR-VL's tower: SigLIP's layers with rotary positions, and a projector beside it."""

from torch import Tensor

from vlserve.layers.weights import Weights
from vlserve.models.idefics3.model import Idefics3Tower
from vlserve.models.rotary_tower import RotaryTower
from vlserve.models.tower import Encoding
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint

PROJECTOR_EPS = 1e-5  # the model's code fixes it


class PaddleTower(RotaryTower):
    roots = ("model.visual.vision_model", "visual.vision_model")
    patch_name = "embeddings.patch_embedding"
    layers_name = "encoder.layers"
    norm_names = ("layer_norm1", "layer_norm2")
    attention_names = Idefics3Tower.attention_names
    mlp_names = Idefics3Tower.mlp_names
    table_name = "embeddings.position_embedding"
    table_aligns_corners = False

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        # SigLIP's pooling head, and a second table of positions: published, but never used.
        weights.skip(f"{self.root}.head.")
        weights.skip(f"{self.root}.embeddings.packing_position_embedding.")
        name, width = weights.root("model.projector", "mlp_AR"), self.spec.hidden_size
        self.norms = (
            self.load_norm(weights, f"{self.root}.post_layernorm", width),
            weights.norm(f"{name}.pre_norm", width, PROJECTOR_EPS, bias=True),
        )
        token = width * self.spec.merge_size**2
        names = (f"{name}.linear_1", f"{name}.linear_2")
        self.projector = weights.mlp(names, (token, token, self.outputs), "gelu", bias=True)

    def patch_shape(self) -> tuple[int, ...]:
        return 3, self.spec.patch_size, self.spec.patch_size

    def merge(self, encoding: Encoding) -> Tensor:
        x = encoding.hidden
        for norm in self.norms:
            x = self.kernels.norm(x, norm)
        return self.projector(x.view(encoding.grid.tokens, -1))


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    return Transformer(checkpoint.text, weights, PaddleTower(checkpoint, weights))
