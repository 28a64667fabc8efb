"""An OpenAI-compatible server for vision-language models.

The names in `__all__` are the public Python interface. The modules are not.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlserve.llm import (
        LLM,
        CompletionOutput,
        Logprob,
        RequestError,
        RequestOutput,
        SamplingParams,
    )

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestError", "RequestOutput", "SamplingParams"]
__version__ = "0.2.0"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Every process imports this package, and few of them need these."""
        if name not in __all__:
            raise AttributeError(f"module 'vlserve' has no attribute {name!r}")
        return getattr(importlib.import_module("vlserve.llm"), name)
