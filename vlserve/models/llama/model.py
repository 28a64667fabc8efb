from vlserve.layers.weights import Weights
from vlserve.models.transformer import Transformer
from vlserve.spec import Checkpoint


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    return Transformer(checkpoint.text, weights)
