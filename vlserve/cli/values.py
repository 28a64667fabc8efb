"""From the text of a flag or a variable to a setting's value, in vLLM's spellings too.

Each parser raises `ValueError` with a description of the values that would work.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect

_ALIASES = {
    "dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16"}
    | {"float": "float32", "fp32": "float32"},
    "attention_backend": {"triton_attn": "triton", "torch_sdpa": "torch", "cpu_attn": "cpu"},
    "quantization": {"awq_marlin": "awq", "auto_awq": "awq", "gptq_marlin": "gptq"}
    | {"auto_gptq": "gptq", "w8a8_fp8": "fp8", "fp8_per_channel": "fp8"}
    | {"compressed_tensors": "compressed-tensors", "w8a8_int8": "compressed-tensors"},
}
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?) ?([kKmMgGtT])(i?B|i)?")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")


def parse(name: str, kind: inspect.Type, text: str) -> Any:
    if isinstance(kind, inspect.UnionType):
        unset = ("none", "auto", "-1") if name == "max_model_len" else ("none",)
        kind = required(kind)
        if text.lower() in unset and not isinstance(kind, inspect.StrType):
            return None
    if isinstance(kind, inspect.LiteralType):
        return _choice(kind, _ALIASES.get(name, {}).get(text.lower(), text.lower()))
    if isinstance(kind, inspect.IntType):
        return _number(kind, _integer, text, "a whole number")
    if isinstance(kind, inspect.FloatType):
        return _number(kind, float, text, "a number")
    if isinstance(kind, inspect.VarTupleType):
        return _origins(_words(text)) if name == "allowed_origins" else _words(text)
    if isinstance(kind, inspect.DictType):
        return _limits(_mapping(text)) if name == "limit_mm_per_prompt" else _mapping(text)
    if not text.strip():
        raise ValueError("a value that is not empty")
    # A key from a secret's file ends in a line break, which no header can carry.
    return text.strip() if name == "api_key" else text


def required(kind: inspect.Type) -> inspect.Type:
    """The `X` of `X | None`."""
    if isinstance(kind, inspect.UnionType):
        return next(each for each in kind.types if not isinstance(each, inspect.NoneType))
    return kind


def _choice(kind: inspect.LiteralType, text: str) -> Any:
    choices = {str(value): value for value in kind.values}
    if text not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return choices[text]


def _integer(text: str) -> int:
    """As in vLLM, `8k` is 8,000 and `8K` is 8,192. `GB` is decimal and `GiB` binary."""
    if not (amount := _AMOUNT.fullmatch(text)):
        return int(text)
    number, letter, unit = amount.groups()
    binary = "i" in unit if unit else letter.isupper()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(letter.lower()) + 1))


def _number(
    kind: inspect.IntType | inspect.FloatType, read: Callable[[str], float], text: str, noun: str
) -> float:
    bounds = {"at least": kind.ge, "above": kind.gt, "at most": kind.le}
    wanted = " and ".join(f"{word} {at:g}" for word, at in bounds.items() if at is not None)
    try:
        value = read(text)
    except (ValueError, OverflowError):
        value = math.nan
    low = kind.gt is None or value > kind.gt, kind.ge is None or value >= kind.ge
    if not (abs(value) < 2**63 and all(low) and (kind.le is None or value <= kind.le)):
        raise ValueError(f"{noun} that is {wanted}" if wanted else noun)
    return value


def _words(text: str) -> tuple[str, ...]:
    if not text.startswith('["') and text != "[]":
        return tuple(text.replace(",", " ").split())
    try:
        return msgspec.json.decode(text, type=tuple[str, ...])
    except msgspec.DecodeError:
        raise ValueError("names with commas between them, or a JSON list of strings") from None


def _origins(words: tuple[str, ...]) -> tuple[str, ...]:
    origins = tuple(word.lower().rstrip("/") for word in words)
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise ValueError("* or origins such as https://app.example.com")
    return origins


def _mapping(text: str) -> dict[str, Any]:
    try:
        if text.lstrip().startswith("{"):
            return msgspec.json.decode(text, type=dict[str, Any])
        pairs = (pair.split("=", 1) for pair in text.split(","))
        return {key.strip(): scalar(value) for key, value in pairs}
    except (msgspec.DecodeError, ValueError):
        raise ValueError('a JSON object such as {"key": 1}, or key=1,other=2') from None


def scalar(text: str) -> Any:
    """The value of one key of a mapping: JSON, `True` or `False`, or else the text itself."""
    word = text.strip().lower()
    try:
        return msgspec.json.decode(word if word in ("true", "false", "null") else text)
    except msgspec.DecodeError:
        return text


def _limits(given: dict[str, Any]) -> dict[str, int]:
    limits = {}
    for kind, limit in given.items():
        count = limit.get("count") if isinstance(limit, dict) else limit
        if kind == "audio" and count == 0:
            continue
        if kind not in ("image", "video") or type(count) is not int or not 0 <= count < 2**63:
            raise ValueError('counts of image and video, such as {"image": 8, "video": 1}')
        limits[kind] = count
    return limits
