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

_JINJA = "chat_template.jinja"
_NOT_ASCII = re.compile("[^\0-\x7f\ud800-\udfff]")


def find_templates(folder: Path, override: str | None) -> dict[str, str]:
    """Sources by name: `default`, and in some checkpoints `tool_use`. Empty for a base model."""
    if override is not None:
        return _from_flag(override)
    # In the order of transformers' processors. A text model has only a tokenizer, with its own.
    names = ["processor_config.json", "chat_template.json", _JINJA, "tokenizer_config.json"]
    if not any(folder.glob("*processor_config.json")):
        names = [_JINJA, "tokenizer_config.json", "chat_template.json"]
    files = (folder / name for name in names if (folder / name).is_file())
    found = next(filter(None, map(_from_file, files)), {})
    tool_use = folder / "additional_chat_templates" / "tool_use.jinja"
    return found | {"tool_use": _read(tool_use)} if tool_use.is_file() else found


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
        if not (found := _from_file(path)):
            raise UsageError(f"--chat-template: {value} has no chat_template field")
        return found
    if "{{" not in value and "{%" not in value:
        raise UsageError(f"--chat-template: {value!r} is neither a file nor a Jinja template")
    return {"default": value}


def _from_file(path: Path) -> dict[str, str]:
    if path.suffix.lower() != ".json":
        return {"default": _read(path)}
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
