"""SmolVLM2: Idefics3 under another name."""

from vlserve.models import idefics3

FAMILY = idefics3.FAMILY
