"""Qwen2-VL: Qwen2 with M-RoPE, and a tower that takes an image or a video at its own size."""

from functools import partial
from pathlib import Path

from msgspec import Struct

from vlserve.checkpoint.files import Config, Size, typed
from vlserve.checkpoint.registry import Family
from vlserve.checkpoint.specs import Rope, activation, normalisation, require
from vlserve.models.qwen2 import FAMILY as QWEN2
from vlserve.models.qwen2_vl.geometry import QwenGeometry
from vlserve.spec import Positive, VisionSpec


class _Vision(Struct):
    hidden_size: Size
    intermediate_size: Size
    depth: Size
    num_heads: Size
    patch_size: Size
    spatial_merge_size: Size
    temporal_patch_size: Size
    hidden_act: str
    rope_parameters: Rope
    rms_norm_eps: Positive = 1e-6  # Qwen's code fixes it
    num_position_embeddings: Size | None = None


def vision_spec(vision_config: Config, folder: Path) -> VisionSpec:
    """Of any tower that descends from this one."""
    vision = typed(vision_config, _Vision, "config.json's vision_config")
    require(vision.hidden_size % (4 * vision.num_heads) == 0, "num_heads")
    clip = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    mean, std = normalisation(folder, *clip)
    return VisionSpec(
        hidden_size=vision.hidden_size,
        intermediate_size=vision.intermediate_size,
        layers=vision.depth,
        heads=vision.num_heads,
        activation=activation(vision.hidden_act),
        norm_eps=vision.rms_norm_eps,
        patch_size=vision.patch_size,
        merge_size=vision.spatial_merge_size,
        image_mean=mean,
        image_std=std,
        temporal_patch_size=vision.temporal_patch_size,
        rope_theta=vision.rope_parameters.rope_theta,
        position_embeddings=vision.num_position_embeddings,
    )


def _vision(config: Config, folder: Path) -> VisionSpec:
    """In this generation alone, `hidden_size` is that of the tower's output."""
    stated = config["vision_config"]
    width = stated["embed_dim"]
    sizes = {"hidden_size": width, "intermediate_size": width * stated["mlp_ratio"]}
    return vision_spec(stated | sizes, folder)


FAMILY = Family(
    text=partial(QWEN2.text, mrope=(16, 24, 24)),
    vision=_vision,
    geometry=QwenGeometry,
    model="vlserve.models.qwen2_vl.model:build",
)
