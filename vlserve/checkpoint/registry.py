"""The families that can be served. Each is the package `vlserve.models.<model type>`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from vlserve.checkpoint.files import Config, typed
from vlserve.errors import Unsupported
from vlserve.spec import Checkpoint, TextSpec, VisionSpec

if TYPE_CHECKING:
    from vlserve.multimodal.layout import Geometry

# From config.json's `model_type` to the architecture that is served.
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "idefics3": "Idefics3ForConditionalGeneration",
    "smolvlm": "SmolVLMForConditionalGeneration",
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "paddleocr_vl": "PaddleOCRVLForConditionalGeneration",
    "glm_ocr": "GlmOcrForConditionalGeneration",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """A package's `FAMILY`. Its readers get the config with transformers' defaults filled in."""

    text: Callable[..., TextSpec]  # of the config; a descendant passes what it changes by keyword
    vision: Callable[[Config, Path], VisionSpec] | None = None
    geometry: "Callable[[Checkpoint, Config], Geometry] | None" = None  # and the image processor's
    model: str  # "module:function", from a `Checkpoint` and `Weights` to a `Model`: it needs torch
    tool_format: str = "hermes"  # a key of `serving.tools.FORMATS`


class _Stated(Struct):
    model_type: str = "none"  # as in a model that only its own code can run
    architectures: list[str] = []


def family(model_type: str) -> Family:
    found: Family = importlib.import_module(f"vlserve.models.{model_type}").FAMILY
    return found


def supported_type(config: Config) -> str:
    """The model type of a config.json as it is stored, or a refusal."""
    stated = typed(config, _Stated, "config.json")
    served = FAMILIES.get(stated.model_type)
    if served is None or (stated.architectures and served not in stated.architectures):
        name = next(iter(stated.architectures), stated.model_type)
        raise Unsupported(
            f"the architecture {name} (model type {stated.model_type}) is not supported; "
            f"supported: {', '.join(FAMILIES.values())}"
        )
    return stated.model_type
