"""How to sample, by vLLM's names."""

from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True)
class SamplingParams:
    """Each field means what the request field of its name does. None is the server's default."""

    n: int = 1
    max_tokens: int | None = None  # until the model stops
    min_tokens: int = 0
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to score beside each token
    prompt_logprobs: int | None = None
    structured_outputs: dict[str, Any] | None = None
    repetition_detection: dict[str, int] | None = None
    thinking_token_budget: int | None = None
    extra_args: dict[str, Any] | None = None  # a request's `vllm_xargs`
