"""The Python API: the server's service and engine, called from a script with no HTTP."""

from vlserve.llm.llm import LLM
from vlserve.llm.outputs import CompletionOutput, Logprob, RequestError, RequestOutput
from vlserve.llm.params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestError", "RequestOutput", "SamplingParams"]
