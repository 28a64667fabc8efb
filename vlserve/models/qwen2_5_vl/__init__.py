"""Qwen2.5-VL: Qwen2-VL with attention in windows, and a video's positions in seconds."""

from pathlib import Path

from msgspec.structs import replace

from vlserve.checkpoint.files import Config
from vlserve.checkpoint.registry import Family
from vlserve.checkpoint.specs import require
from vlserve.models import qwen2_vl
from vlserve.models.qwen2_5_vl.geometry import Qwen25Geometry
from vlserve.spec import VisionSpec


def _vision(config: Config, folder: Path) -> VisionSpec:
    stated = config["vision_config"]
    spec = qwen2_vl.vision_spec(stated, folder)
    require(stated["window_size"] >= spec.patch_size * spec.merge_size, "window_size")
    require(stated["tokens_per_second"] > 0, "tokens_per_second")
    return replace(spec, full_attention_layers=tuple(stated["fullatt_block_indexes"]))


FAMILY = Family(
    text=qwen2_vl.FAMILY.text,
    vision=_vision,
    geometry=Qwen25Geometry,
    model="vlserve.models.qwen2_5_vl.model:build",
)
