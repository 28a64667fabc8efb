"""Qwen3-VL: Qwen3 with interleaved M-RoPE and DeepStack, and a video's times as text."""

import math
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from vlserve.checkpoint.files import Config
from vlserve.checkpoint.registry import Family
from vlserve.checkpoint.specs import require
from vlserve.models import qwen2_vl, qwen3
from vlserve.models.qwen3_vl.geometry import Qwen3Geometry
from vlserve.spec import VisionSpec


def _vision(config: Config, folder: Path) -> VisionSpec:
    stated = config["vision_config"]
    spec = qwen2_vl.vision_spec(stated, folder)
    count = stated["num_position_embeddings"]
    taps = tuple(stated.get("deepstack_visual_indexes", ()))
    require(count > 0 and math.isqrt(count) ** 2 == count, "num_position_embeddings")
    require(len(set(taps) & set(range(spec.layers))) == len(taps), "deepstack_visual_indexes")
    return replace(spec, deepstack_layers=taps)


FAMILY = Family(
    text=partial(qwen3.FAMILY.text, mrope=(24, 20, 20), mrope_interleaved=True),
    vision=_vision,
    geometry=Qwen3Geometry,
    model="vlserve.models.qwen3_vl.model:build",
)
