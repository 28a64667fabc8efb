"""One package for each family, and what they share. The front end imports these without torch."""

import pkgutil
from typing import TYPE_CHECKING

from vlserve.checkpoint.registry import family
from vlserve.spec import Checkpoint

if TYPE_CHECKING:
    from vlserve.layers.weights import Weights
    from vlserve.models.interface import Model


def build_model(checkpoint: Checkpoint, weights: "Weights") -> "Model":
    """Takes every tensor exactly once, or raises `UsageError` naming the one at fault."""
    model: Model = pkgutil.resolve_name(family(checkpoint.family).model)(checkpoint, weights)
    weights.finish()
    return model
