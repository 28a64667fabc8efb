"""Click options made from `Settings`, for the commands that load a model."""

import functools
import os
from collections.abc import Callable, Collection
from itertools import chain
from pathlib import Path
from typing import Any

import click
from msgspec import inspect

from vlserve.cli import values
from vlserve.cli.command_line import CommandLine
from vlserve.cli.flags import GROUPS, Flag
from vlserve.config import GIB, MIB, Settings

Function = Callable[..., Any]

# The settings that mean nothing without a port.
SERVER_ONLY = (
    "host",
    "port",
    "api_key",
    "allowed_origins",
    "public_metrics",
    "keep_alive_timeout",
    "max_queued_requests",
    "drain_timeout",
    "max_batch_lines",
    "max_file_bytes",
    "max_stored_file_bytes",
    "max_stored_response_bytes",
    "replicas",
)
FILE = click.Path(path_type=Path, readable=False)

_SETTINGS = inspect.type_info(Settings)
assert isinstance(_SETTINGS, inspect.StructType)
_KINDS = {field.name: field.type for field in _SETTINGS.fields}
_DEFAULTS = Settings()
_LISTS = {name for name, kind in _KINDS.items() if isinstance(kind, inspect.VarTupleType)}
_MAPPINGS = {name for name, kind in _KINDS.items() if isinstance(kind, inspect.DictType)}
_NAMES = "served_model_name"  # one text or several, none of which is split
_REFUSALS = "vlserve.refusals"


def option(*names: str, **details: Any) -> Callable[[Function], Function]:
    """A flag that is not a setting, with the `VLSERVE_*` variable of its name."""
    return click.option(*names, envvar=_variable(names[0].partition("/")[0]), **details)


def _variable(name: str) -> str:
    return f"VLSERVE_{name.removeprefix('--').replace('-', '_').upper()}"


class Setting(click.Option):
    """The flag and the `VLSERVE_*` variable of one field of `Settings`."""

    def __init__(self, declarations: list[str], group: str, flag: Flag, field: str) -> None:
        self.group, self.field = group, field
        kind = values.required(_KINDS[field])
        metavar = flag.metavar
        if isinstance(kind, inspect.LiteralType):
            metavar = f"[{'|'.join(map(str, kind.values))}]"
        switch = isinstance(kind, inspect.BoolType)
        super().__init__(
            declarations,
            envvar=_variable(field),
            metavar=metavar,
            help=f"{flag.help} {_default_of(field)}".strip(),
            multiple=field in _LISTS | _MAPPINGS | {_NAMES},
            default=None,
            callback=None if switch else self._parse,
        )

    def value_from_envvar(self, ctx: click.Context) -> Any:
        """A variable is one value: click would split JSON at its spaces."""
        text = self.resolve_envvar_value(ctx)
        if self.field == "port" and text and text.startswith("tcp://"):
            return None  # Kubernetes sets this in every pod when a Service is named vlserve
        return [text] if text and self.multiple else super().value_from_envvar(ctx)

    def _parse(self, ctx: click.Context, _: click.Parameter, given: Any) -> Any:
        if given is None or given == ():
            return None
        try:
            parsed = [self._parse_one(ctx, text) for text in (given if self.multiple else [given])]
        except click.UsageError as error:
            ctx.meta[_REFUSALS].append(error.message)
            return None
        if not self.multiple or self.field == _NAMES:
            return parsed[0] if len(parsed) == 1 else tuple(parsed)
        if self.field in _LISTS:
            return tuple(chain.from_iterable(parsed))
        return {key: value for mapping in parsed for key, value in mapping.items()}

    def _parse_one(self, ctx: click.Context, text: str) -> Any:
        try:
            return values.parse(self.field, _KINDS[self.field], text)
        except ValueError as wanted:
            source = ctx.get_parameter_source(self.field)
            name = self.envvar if source is click.core.ParameterSource.ENVIRONMENT else self.opts[0]
            advice = f"use {wanted}. {_default_of(self.field)}"
            raise click.UsageError(f"{name} cannot be {text!r}: {advice}".strip()) from None


def _default_of(field: str) -> str:
    value = getattr(_DEFAULTS, field)
    if isinstance(value, bool):
        return "Default: on." if value else ""
    if value in (None, (), {}):
        return ""
    if field.endswith("_bytes"):
        value = f"{value // GIB}GiB" if value % GIB == 0 else f"{value // MIB}MiB"
    return f"Default: {value:g}." if isinstance(value, float) else f"Default: {value}."


def settings_options(skip: Collection[str] = ()) -> Callable[[Function], Function]:
    """Add a flag for every setting but those in `skip`, and pass them on as `settings`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def command(**arguments: Any) -> Any:
            given = {name: arguments.pop(name) for name in _KINDS if name not in skip}
            settings = Settings(**{name: v for name, v in given.items() if v is not None})
            return function(settings=settings, **arguments)

        for group, flags in reversed(GROUPS.items()):
            for field, flag in reversed(flags.items()):
                if field not in skip:
                    name = field.replace("_", "-")
                    switch = isinstance(_KINDS[field], inspect.BoolType)
                    declaration = f"--{name}/--no-{name}" if switch else f"--{name}"
                    click.option(declaration, cls=Setting, group=group, flag=flag, field=field)(
                        command
                    )
        return command

    return decorate


class SettingsCommand(click.Command):
    """Shows settings in groups, and names all that is wrong with a command line at once."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        line = CommandLine(self.get_params(ctx), {*_LISTS, _NAMES}, args)
        refusals = ctx.meta[_REFUSALS] = line.refusals
        try:
            rest = super().parse_args(ctx, line.words)
        except click.UsageError as error:
            refusals.append(error.format_message())
        if refusals:
            raise click.UsageError(" ".join(refusals))
        os.environ.update(line.variables)
        for note in dict.fromkeys(line.notes):
            click.echo(f"Note: {note}", err=True)
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                title = param.group if isinstance(param, Setting) else "Options"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)
