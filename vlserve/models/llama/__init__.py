"""Llama and SmolLM2: the plain decoder."""

from vlserve.checkpoint.registry import Family
from vlserve.checkpoint.specs import text_spec

FAMILY = Family(text=text_spec, model="vlserve.models.llama.model:build")
