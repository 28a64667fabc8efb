"""GLM-OCR: four norms in each layer, and a tower like Qwen2.5-VL without windows."""

from functools import partial
from pathlib import Path

from vlserve.checkpoint.files import Config
from vlserve.checkpoint.registry import Family
from vlserve.checkpoint.specs import text_spec
from vlserve.errors import Unsupported
from vlserve.models import qwen2_vl
from vlserve.models.glm_ocr.geometry import GlmGeometry
from vlserve.spec import VisionSpec


def _vision(config: Config, folder: Path) -> VisionSpec:
    if not config["vision_config"]["attention_bias"]:
        raise Unsupported("a vision tower without attention_bias is not supported")
    return qwen2_vl.vision_spec(config["vision_config"], folder)


FAMILY = Family(
    text=partial(
        text_spec,
        mrope=(8, 12, 12),
        partial_rotation=True,
        rotates_neighbours=True,
        qkv_bias=False,
        out_bias=False,
    ),
    vision=_vision,
    geometry=GlmGeometry,
    model="vlserve.models.glm_ocr.model:build",
)
