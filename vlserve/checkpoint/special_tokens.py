"""The tokens that a tokenizer's config files declare, with transformers' order of precedence."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from vlserve.checkpoint.files import read_json

STANDARD = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


class SpecialTokens(Struct, frozen=True):
    named: dict[str, str]  # a template's variables: bos_token, image_token and the like
    declared: list[dict[str, Any]]  # each as `AddedToken`'s arguments, in the order that gives ids


def read_special_tokens(folder: Path) -> SpecialTokens:
    config = read_json(folder / "tokenizer_config.json")
    # The two older files count only where the config does not list the added tokens itself.
    older = "added_tokens_decoder" not in config
    mapped = read_json(folder / "special_tokens_map.json") if older else {}
    added = read_json(folder / "added_tokens.json") if older else {}

    values = {name: (config | mapped).get(name) for name in STANDARD}
    values |= {
        k: v for k, v in (mapped | config).items() if k.endswith("_token") and k not in STANDARD
    }
    listed: list[Any] = []
    for source in (config, mapped):
        extra = source.get("extra_special_tokens")
        if not extra and not listed:
            extra = source.get("additional_special_tokens")
        if isinstance(extra, dict):
            values |= extra
        elif isinstance(extra, list):
            listed += extra
    named = {name: text for name, value in values.items() if (text := _content(value))}
    special = [*named.values(), *filter(None, map(_content, listed))]

    numbered = {
        index: {"content": text, "special": text in special} for text, index in added.items()
    } | {int(index): token for index, token in (config.get("added_tokens_decoder") or {}).items()}
    declared = [numbered[index] for index in sorted(numbered)]
    return SpecialTokens(named, declared + [{"content": t, "special": True} for t in special])


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
