"""What a request asks of the engine beyond plain text, and which of that breaks it."""

import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from vlserve.types import NoRepeat, Prompt, RepetitionDetection, SamplingParams, ThinkingBudget

Features = frozenset[str]

IMAGES, VIDEO = "images", "video"
# Each optional field of `SamplingParams` is a feature. A canary tries it with this value and never
# with a client's, so no client can have a feature refused that works for others.
EXAMPLES: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 0.9,
    "top_k": 2,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": ((1, 1.0),),
    "min_tokens": 2,
    "logprobs": 2,
    "grammar": json.dumps({"grammars": [{"lark_grammar": "start: /[a-z]{64}/"}]}),
    "prompt_logprobs": 2,
    "allowed_token_ids": (1, 2, 3),
    "bad_words": ((2,), (1, 3)),
    "no_repeat": NoRepeat(2),
    "repetition_detection": RepetitionDetection(1, 2, 4),
    "thinking_budget": ThinkingBudget(1, (1,), (2,), opened=True),
    "prediction": (1, 2, 3, 1),
}
_PLAIN = SamplingParams(max_tokens=1)
_PUBLIC_NAMES = {"grammar": "structured_outputs", "no_repeat": "no_repeat_ngram_size"}


def features_of(prompt: Prompt, params: SamplingParams) -> Features:
    media = (VIDEO if pixels.frames > 1 else IMAGES for pixels in prompt.pixels.values())
    fields = (name for name in EXAMPLES if getattr(params, name) != getattr(_PLAIN, name))
    return frozenset((*media, *fields))


def name(features: Features) -> str:
    """As clients know them."""
    return "+".join(sorted(_PUBLIC_NAMES.get(feature, feature) for feature in features))


async def find_broken(
    used: Features, breaks: Callable[[Features], Awaitable[bool]]
) -> Features | None:
    """The fewest of these features that break the engine by themselves, if any do.

    A trial that passes is quick, and one that fails costs a restart: two at most.
    """
    if not used or not await breaks(used):
        return None
    for size in range(1, min(3, len(used))):
        for some in map(frozenset, itertools.combinations(sorted(used), size)):
            if await breaks(some):
                return some
    return used
