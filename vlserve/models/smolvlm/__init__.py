"""SmolVLM2: Idefics3 under another name, which also takes video."""

import dataclasses

from vlserve.models import idefics3
from vlserve.models.smolvlm.geometry import SmolVlmGeometry

FAMILY = dataclasses.replace(idefics3.FAMILY, geometry=SmolVlmGeometry)
