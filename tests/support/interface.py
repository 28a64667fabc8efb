"""The public interface as lines of text, which tests/samples/interface keeps for each release."""

import inspect

import click
from prometheus_client.parser import text_string_to_metric_families

import vlserve
from vlserve import cli
from vlserve.config import Settings


def offered(http):
    """`http` is a client of a running server."""
    arguments = (f"build {name}" for name in Settings.__struct_fields__)
    return {*_flags(cli.vlserve, "vlserve"), *arguments, *_python(), *_served(http)}


def _flags(command, name):
    context = click.Context(command)
    for word in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _flags(command.get_command(context, word), f"{name} {word}")
    for option in (param for param in command.params if isinstance(param, click.Option)):
        flag, listed = max(option.opts, key=len), option.metavar or ""
        for spelling in (*option.opts, *option.secondary_opts):
            yield f"{name} {spelling}" + (f" ${option.envvar}" if option.envvar else "")
        choices = listed.strip("[]").split("|") if "|" in listed else ()
        yield from (f"{name} {flag} {c}" for c in getattr(option.type, "choices", choices))


def _python():
    for name in getattr(vlserve, "__all__", ()):
        kind = getattr(vlserve, name)
        members = {*vars(kind), *inspect.get_annotations(kind)}
        yield f"python {name}"
        yield from (f"python {name}.{member}" for member in members if member[0] != "_")


def _served(http):
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for family in text_string_to_metric_families(http.get("/metrics").text):
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        yield from (f"{family.type} {family.name} {{{label}}}" for label in labels or [""])
