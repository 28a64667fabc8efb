"""Qwen3: Llama with a norm on each query and key head."""

from functools import partial

from vlserve.checkpoint.registry import Family
from vlserve.models.llama import FAMILY as LLAMA

FAMILY = Family(text=partial(LLAMA.text, qk_norm=True), model=LLAMA.model)
