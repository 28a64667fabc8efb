"""The tokens that stand for images in a prompt. One that a user types puts grids out of step."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from vlserve.errors import UsageError, invalid
from vlserve.journal.bodies import MEDIA_KEYS
from vlserve.serving.request import Json
from vlserve.text import read_text

_CONFIG_KEY = re.compile(r"(image|video|vision|boi|eoi)(_start|_end)?_token_(id|index)")
_TOKENIZER_KEY = re.compile(r"((fake_|context_)?image|video|boi|eoi)_token")
_IN_THE_PROMPT = ("messages", "prompt", "suffix", "tools", "documents", "chat_template_kwargs")
_SHOWN_OF_A_KEY = 64  # it is copied for each value under it


def find_placeholders(name: str, download: bool) -> list[str] | None:
    """Of a folder, or of a hub model. None if its files are not to be had."""
    settings = _read(name, "tokenizer_config.json", download)
    if settings is None:
        return None
    config = _read(name, "config.json", download) or {}
    ids = {value for key, value in config.items() if _CONFIG_KEY.fullmatch(key) and value}
    added = {int(k): v for k, v in (settings.get("added_tokens_decoder") or {}).items()}
    if ids - added.keys():
        tokens = (_read(name, "tokenizer.json", download) or {}).get("added_tokens") or ()
        added |= {token["id"]: token for token in tokens}
    named = [value for key, value in settings.items() if _TOKENIZER_KEY.fullmatch(key) and value]
    found = [*named, *(added[token] for token in ids & added.keys())]
    return sorted({token["content"] if isinstance(token, dict) else token for token in found})


def _read(name: str, file: str, download: bool) -> Json | None:
    path = Path(name).expanduser() / file
    if not path.parent.is_dir():
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            return None
        from huggingface_hub import hf_hub_download

        with contextlib.suppress(Exception):  # the hub's errors have no common class
            path = Path(hf_hub_download(name, file, local_files_only=not download))
    try:
        return msgspec.json.decode(read_text(path), type=dict) if path.is_file() else None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def refuse_typed(body: Json, placeholders: list[str]) -> None:
    for field in _IN_THE_PROMPT if placeholders else ():
        for param, text in _texts(body.get(field), field):
            found = [(at, token) for token in placeholders if (at := text.find(token)) >= 0]
            if found:
                at, token = min(found)
                raise invalid(
                    f"{param} holds {token} at character {at}. The engine would take it for an "
                    "image's place. Remove it, and send each image as an image_url part.",
                    param,
                )


def _texts(value: Any, param: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield param, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if not isinstance(item, int):
                yield from _texts(item, f"{param}[{index}]")
        # A template may join the parts with nothing between them.
        if len(value) > 1 and param.endswith(".content"):
            yield param, "".join(str(p.get("text", " ")) for p in value if isinstance(p, dict))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield param, key  # a template prints a schema's keys
            if key not in MEDIA_KEYS or not param.startswith("messages"):
                yield from _texts(item, f"{param}.{key[:_SHOWN_OF_A_KEY]}")
