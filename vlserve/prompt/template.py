"""Finds a chat template and compiles it in the environment that transformers gives one."""

import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vlserve.checkpoint.files import read_json
from vlserve.errors import UsageError
from vlserve.text import read_text

_NOT_ASCII = re.compile("[^\0-\x7f\ud800-\udfff]")


def find_templates(folder: Path, override: str | None) -> dict[str, str]:
    """Sources by name: `default`, and in some checkpoints `tool_use`. Empty for a base model."""
    if override is not None:
        return _from_flag(override)
    if (folder / "chat_template.jinja").is_file():
        files = {
            "default": folder / "chat_template.jinja",
            "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
        }
        return {name: _read(path) for name, path in files.items() if path.is_file()}
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if found := _from_config(folder / name):
            return found
    return {}


def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"the chat template has an error on line {error.lineno}: {error.message}"
        ) from error


def _from_flag(value: str) -> dict[str, str]:
    path = Path(os.path.expanduser(value))
    if os.path.isfile(path):
        is_json = path.suffix.lower() == ".json"
        found = _from_config(path) if is_json else {"default": _read(path)}
        if not found:
            raise UsageError(f"--chat-template: {value} has no chat_template field")
        return found
    if "{{" not in value and "{%" not in value:
        raise UsageError(f"--chat-template: {value!r} is neither a file nor a Jinja template")
    return {"default": value}


def _from_config(path: Path) -> dict[str, str]:
    found = read_json(path).get("chat_template")
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if isinstance(found, str) else found or {}


def _read(path: Path) -> str:
    try:
        return read_text(path)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read the chat template {path}: {error}") from error


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it leaves HTML alone. It also leaves the tokenizer's stand-ins."""
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _NOT_ASCII.sub(lambda c: json.dumps(c[0])[1:-1], text) if ensure_ascii else text


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
