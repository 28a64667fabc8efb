"""One decoder, and a vision tower for each family that has one."""

from collections.abc import Callable

from vlserve.layers.weights import Weights
from vlserve.models.idefics3 import Idefics3Tower
from vlserve.models.interface import Model
from vlserve.models.qwen2_5_vl import Qwen25Tower
from vlserve.models.qwen2_vl import Qwen2Tower
from vlserve.models.qwen3_vl import Qwen3Tower
from vlserve.models.tower import Tower
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint, Family, VisionSpec

TOWERS: dict[Family, Callable[[VisionSpec, int, Weights], Tower]] = {
    "idefics3": Idefics3Tower,
    "qwen2_vl": Qwen2Tower,
    "qwen2_5_vl": Qwen25Tower,
    "qwen3_vl": Qwen3Tower,
}


def build_model(checkpoint: Checkpoint, weights: Weights) -> Model:
    """Takes every tensor exactly once, or raises `UsageError` naming the one at fault."""
    text, vision = checkpoint.text, checkpoint.vision
    tower = TOWERS[checkpoint.family](vision, text.hidden_size, weights) if vision else None
    model = Transformer(text, weights, tower)
    weights.finish()
    return model
