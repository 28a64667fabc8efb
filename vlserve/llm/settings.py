"""From `LLM`'s keyword arguments to `Settings`, by way of the command line that they stand for."""

from collections.abc import Iterator, Mapping
from typing import Any

import click
import msgspec

from vlserve.cli.options import SERVER_ONLY, SettingsCommand, settings_options
from vlserve.config import Settings

# Nobody waits at a socket, and a slow machine may take hours over a full batch of long answers.
_DEFAULTS = {"request_timeout": "86400"}


@click.command(cls=SettingsCommand)
@settings_options(skip=SERVER_ONLY)
def _command(settings: Settings) -> Settings:
    return settings


def settings_from(arguments: Mapping[str, Any]) -> Settings:
    words = [word for name, value in arguments.items() for word in _words(name, value)]
    try:
        settings: Settings = _command.main(
            words, "LLM", standalone_mode=False, default_map=_DEFAULTS
        )
    except click.UsageError as error:
        raise ValueError(error.format_message()) from None
    return settings


def _words(name: str, value: Any) -> Iterator[str]:
    if value is True:
        yield f"--{name}"
    elif value is False:
        if name in Settings.__struct_fields__:  # any other switch is off already
            yield f"--no-{name}"
    elif isinstance(value, Mapping):
        yield f"--{name}={msgspec.json.encode(value, enc_hook=str).decode()}"
    elif isinstance(value, list | tuple):
        yield from (word for item in value for word in _words(name, item))
    elif isinstance(value, type):
        yield f"--{name}={value.__module__}:{value.__qualname__}"
    elif value is not None:
        yield f"--{name}={str(value).removeprefix('torch.') if name == 'dtype' else value}"
