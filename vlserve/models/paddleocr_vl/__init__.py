"""PaddleOCR-VL: Llama with Qwen2-VL's M-RoPE, and a SigLIP that takes an image at its own size."""

from pathlib import Path

from vlserve.checkpoint.files import Config
from vlserve.checkpoint.registry import Family
from vlserve.checkpoint.specs import require, text_spec
from vlserve.models import qwen2_vl
from vlserve.models.paddleocr_vl.geometry import PaddleGeometry
from vlserve.spec import TextSpec, VisionSpec


def _text(config: Config) -> TextSpec:
    bias = bool(config["text_config"]["use_bias"])
    return text_spec(config, mrope=(16, 24, 24), qkv_bias=bias, out_bias=bias, mlp_bias=bias)


def _vision(config: Config, folder: Path) -> VisionSpec:
    stated = config["vision_config"]
    require(stated["image_size"] >= stated["patch_size"] > 0, "image_size")
    as_qwens = {
        "depth": stated["num_hidden_layers"],
        "num_heads": stated["num_attention_heads"],
        "rms_norm_eps": stated["layer_norm_eps"],
        "temporal_patch_size": 1,  # published configs say 2, which no code reads
        "num_position_embeddings": (stated["image_size"] // stated["patch_size"]) ** 2,
    }
    return qwen2_vl.vision_spec(stated | as_qwens, folder)


FAMILY = Family(
    text=_text,
    vision=_vision,
    geometry=PaddleGeometry,
    model="vlserve.models.paddleocr_vl.model:build",
)
