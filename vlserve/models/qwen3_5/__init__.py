"""Qwen3.5, and so 3.6 and 3.8: Qwen3-VL's tower, and a decoder whose layers mostly recur."""

import dataclasses
from typing import Annotated, Any

from msgspec import Meta, Struct

from vlserve.checkpoint.files import Config, Size, typed
from vlserve.errors import Unsupported, UsageError
from vlserve.models import qwen3_vl
from vlserve.spec import RecurrentSpec, TextSpec


class _Recurrent(Struct):
    layer_types: list[str]
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2)]


def _text(config: Config, **fixed: Any) -> TextSpec:
    stated = typed(config["text_config"], _Recurrent, "config.json")
    if "full_attention" not in stated.layer_types:
        raise Unsupported("a decoder with no layer of full attention is not supported")
    if stated.linear_num_value_heads % stated.linear_num_key_heads:
        raise UsageError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    recurrent = RecurrentSpec(
        layers=tuple(i for i, kind in enumerate(stated.layer_types) if kind == "linear_attention"),
        key_heads=stated.linear_num_key_heads,
        value_heads=stated.linear_num_value_heads,
        key_dim=stated.linear_key_head_dim,
        value_dim=stated.linear_value_head_dim,
        taps=stated.linear_conv_kernel_dim,
    )
    return qwen3_vl.FAMILY.text(
        config, mrope=(11, 11, 10), partial_rotation=True, recurrent=recurrent, **fixed
    )


FAMILY = dataclasses.replace(
    qwen3_vl.FAMILY,
    text=_text,
    model="vlserve.models.qwen3_5.model:build",
    tool_format="function_tags",
)
