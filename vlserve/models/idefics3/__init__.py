"""Idefics3, SmolVLM and granite-docling: Llama, and SigLIP on square tiles."""

from pathlib import Path

from msgspec import Struct

from vlserve.checkpoint.files import Config, Size, typed
from vlserve.checkpoint.registry import Family
from vlserve.checkpoint.specs import activation, normalisation, require, text_spec
from vlserve.errors import Unsupported
from vlserve.models.idefics3.geometry import Idefics3Geometry
from vlserve.spec import Positive, TextSpec, VisionSpec


class Siglip(Struct):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    image_size: Size
    patch_size: Size
    hidden_act: str
    layer_norm_eps: Positive


def _text(config: Config) -> TextSpec:
    if (kind := config["text_config"]["model_type"]) != "llama":
        raise Unsupported(f"its language model is {kind}; supported in Idefics3: llama")
    return text_spec(config)


def _vision(config: Config, folder: Path) -> VisionSpec:
    vision = typed(config["vision_config"], Siglip, "config.json's vision_config")
    merge = config["scale_factor"]
    require(merge > 0 and vision.image_size // vision.patch_size % merge == 0, "scale_factor")
    require(vision.hidden_size % vision.num_attention_heads == 0, "num_attention_heads")
    mean, std = normalisation(folder, (0.5,) * 3, (0.5,) * 3)
    return VisionSpec(
        hidden_size=vision.hidden_size,
        intermediate_size=vision.intermediate_size,
        layers=vision.num_hidden_layers,
        heads=vision.num_attention_heads,
        activation=activation(vision.hidden_act),
        norm_eps=vision.layer_norm_eps,
        patch_size=vision.patch_size,
        merge_size=merge,
        image_mean=mean,
        image_std=std,
        tile_size=vision.image_size,
    )


FAMILY = Family(
    text=_text,
    vision=_vision,
    geometry=Idefics3Geometry,
    model="vlserve.models.idefics3.model:build",
)
