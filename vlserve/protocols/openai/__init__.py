"""OpenAI's chat and completions, with vLLM's extensions."""

from vlserve.protocols.openai.requests import read

__all__ = ["read"]
