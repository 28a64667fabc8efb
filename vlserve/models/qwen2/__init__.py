"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from functools import partial

from vlserve.checkpoint.registry import Family
from vlserve.models.llama import FAMILY as LLAMA

FAMILY = Family(text=partial(LLAMA.text, qkv_bias=True, out_bias=False), model=LLAMA.model)
