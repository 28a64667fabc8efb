"""Qwen3-VL with routed experts."""

import dataclasses

from vlserve.checkpoint.files import Config
from vlserve.checkpoint.specs import expert_spec
from vlserve.models import qwen3_vl
from vlserve.spec import TextSpec


def _text(config: Config) -> TextSpec:
    return qwen3_vl.FAMILY.text(config, experts=expert_spec(config["text_config"]))


FAMILY = dataclasses.replace(qwen3_vl.FAMILY, text=_text)
