"""Refuses text that cannot fit, at a cost that depends on the context and not on the text."""

from typing import Any

from vlserve.errors import ApiError, invalid
from vlserve.multimodal import limits
from vlserve.prompt.conversation import Message, Text
from vlserve.prompt.tokenizer import Tokenizer

_SLICE = 1 << 15  # characters
_CUT_TOKENS = 64  # more than cutting the text in two can add


def too_long(count: str, limit: int, param: str, in_images: int = 0) -> ApiError:
    message = f"the prompt has {count} tokens, and this model's maximum context length leaves "
    message += f"room for {limit:,}"
    if in_images:
        message += f'; images take {in_images:,}: send fewer, or set "detail": "low" or max_pixels'
    return invalid(message, param, "context_length_exceeded")


def refuse_long(value: Any, limit: int, param: str) -> None:
    most = limit * limits.CHARACTERS_PER_TOKEN
    if measure(value, most) > most:
        raise invalid(
            f"the text has more than {most:,} characters, and this model's maximum context length "
            f"leaves room for {limit:,} tokens",
            param,
            "context_length_exceeded",
        )


def measure(value: Any, most: int) -> int:
    """About how many characters of text `value` holds. Stops counting past `most`."""
    total, stack = 0, [value]
    while stack and total <= most:
        item = stack.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, list | dict):
            total += 8 * len(item)  # an entry is at least a quarter of a token
            if total <= most:
                stack += [*item, *item.values()] if isinstance(item, dict) else item
        elif isinstance(item, Message):
            total += sum(len(part.text) for part in item.parts if isinstance(part, Text))
            stack += [item.name, item.call_id, item.reasoning]
            stack += [[call.id, call.name, call.arguments] for call in item.calls]
    return total


def encode_within(
    tokenizer: Tokenizer, text: str, limit: int, param: str, add_special_tokens: bool = False
) -> list[int]:
    """Long text is first counted a slice at a time, which stops as soon as it passes `limit`."""
    if len(text) > max(_SLICE, limit):
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(tokenizer.encode_escaped(text[start : start + _SLICE])) - _CUT_TOKENS
            if count > limit:
                raise too_long(f"more than {count:,}", limit, param)
    ids = tokenizer.encode_escaped(text, add_special_tokens)
    if len(ids) > limit:
        raise too_long(f"{len(ids):,}", limit, param)
    return ids
