"""Qwen3-VL: Qwen2-VL's tower with a learned position table, and DeepStack taps on the way."""

from vlserve.layers.weights import Weights
from vlserve.models.qwen2_vl.model import Qwen2Tower
from vlserve.models.tower import Encoding
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint


class Qwen3Tower(Qwen2Tower):
    patch_bias = True
    mlp_names = ("mlp.linear_fc1", "mlp.linear_fc2")
    merger_names = ("norm", "linear_fc1", "linear_fc2")
    table_name = "pos_embed"

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        spec = self.spec
        token_width = spec.hidden_size * spec.merge_size**2
        self.taps = {
            layer: self.load_merger(
                weights, f"{self.root}.deepstack_merger_list.{index}", token_width
            )
            for index, layer in enumerate(spec.deepstack_layers)
        }

    def advance(self, encoding: Encoding) -> None:
        merger = self.taps.get(encoding.stage)
        super().advance(encoding)
        if merger is not None:
            encoding.taps.append(self.run_merger(merger, encoding))


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    return Transformer(checkpoint.text, weights, Qwen3Tower(checkpoint, weights))
