"""Qwen3.5 with routed experts and a gated shared one in every layer."""

import dataclasses

from vlserve.checkpoint.files import Config
from vlserve.checkpoint.specs import expert_spec
from vlserve.models import qwen3_5
from vlserve.spec import TextSpec


def _text(config: Config) -> TextSpec:
    text = config["text_config"]
    experts = expert_spec(text)
    # It has no dense MLP, and so states no size for one.
    config = config | {"text_config": text | {"intermediate_size": experts.size}}
    return qwen3_5.FAMILY.text(config, experts=experts)


FAMILY = dataclasses.replace(qwen3_5.FAMILY, text=_text)
