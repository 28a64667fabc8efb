"""The `vlserve replay` commands. Each imports what it needs, so that `--help` is instant."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import click

from replay.importers.command import import_logs
from replay.options import COUNT, Positive, json_option
from vlserve.errors import UsageError

if TYPE_CHECKING:
    from replay.compare import Comparison
    from replay.remote.trial import Target
    from replay.traffic import Source

F = TypeVar("F", bound=Callable[..., Any])


class Result(Protocol):
    def as_json(self) -> dict[str, Any]: ...

    def as_text(self) -> str: ...


PATH = click.Path(path_type=Path)
SECONDS: dict[str, Any] = {"type": Positive(), "metavar": "SECONDS"}

html_option = click.option(
    "--html",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Also write a report to this file.",
)


def engine_options(command: F) -> F:
    options = [
        click.option("--model", help="A hub id or a folder. Default: the bundle's."),
        click.option("--device", help="Default: the bundle's, or else what this machine has."),
        click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"])),
        click.option("--kv-cache-memory-bytes", type=COUNT, metavar="BYTES"),
        click.option(
            "--watchdog-timeout",
            **SECONDS,
            help="The time without progress that counts as a hang. Default: the recorded one.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def remote_options(command: F) -> F:
    options = [
        click.option(
            "--url", help="Send the requests to the OpenAI-compatible engine at this address."
        ),
        click.option("--launch", metavar="COMMAND", help="The command that starts that engine."),
        click.option("--api-key", envvar="VLSERVE_API_KEY", help="That engine's key."),
        click.option(
            "--tries", type=COUNT, default=5, help="How often to try to make that engine fail."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(context_settings={"show_default": True})
def replay() -> None:
    """Run recorded traffic and crashes again."""


replay.add_command(import_logs)


@replay.command()
@click.argument("source", type=PATH)
@click.option("--url", required=True, help="Any OpenAI-compatible server.")
@click.option("--api-key", envvar="VLSERVE_API_KEY", help="The server's key.")
@click.option("--model", help="Default: the recorded one if it is served, or else the first.")
@click.option("--out", type=PATH, metavar="CAPTURE", help="Record the replay in this new folder.")
@click.option("--speed", type=Positive(), help="Scales the recorded timing: 2 is twice as fast.")
@click.option("--max-gap", **SECONDS, help="Shorten longer pauses between requests to this.")
@click.option("--concurrency", type=COUNT, help="Ignore the timing, and send this many at a time.")
@click.option("--deadline", **SECONDS, default=600.0, help="A request that takes longer has hung.")
@html_option
@json_option
def run(
    source: Path,
    url: str,
    api_key: str | None,
    model: str | None,
    out: Path | None,
    speed: float | None,
    html: Path | None,
    as_json: bool,
    **pacing: Any,
) -> None:
    """Send recorded traffic again, and compare the answers.

    SOURCE is a capture, a crash bundle, or anything that `import` reads. Exits with 1 if a request
    failed or an answer differs.
    """
    import asyncio

    from replay.client import Client
    from replay.output import require_writable
    from replay.run import Pace, send_again

    if pacing["concurrency"] and (speed or pacing["max_gap"]):
        raise UsageError("--concurrency ignores the timing, so it takes no --speed or --max-gap")
    require_writable(html)
    client, pace = Client(url, api_key, model), Pace(speed=speed or 1.0, **pacing)
    with _opened(source) as recorded:
        comparison = asyncio.run(send_again(recorded, client, pace, out, _progress))
        _conclude(comparison, [recorded], ("recorded", "replayed"), html, as_json)


@replay.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@html_option
@json_option
def diff(a: Path, b: Path, html: Path | None, as_json: bool) -> None:
    """Compare two captures of the same requests.

    Exits with 1 if a request failed in B, or an answer differs.
    """
    from replay.compare import compare_sources

    names = (a.name, b.name) if a.name and b.name and a.name != b.name else ("A", "B")
    with _opened(a) as first, _opened(b) as second:
        _conclude(compare_sources(first, second), [first, second], names, html, as_json)


@replay.command()
@click.argument("source", type=PATH)
@html_option
@json_option
def show(source: Path, html: Path | None, as_json: bool) -> None:
    """List the requests of a capture or a crash bundle."""
    from replay.report.page import write_source_page
    from replay.report.terminal import listing, print_source

    with _opened(source) as opened:
        if as_json:
            _print_json(listing(opened))
        else:
            print_source(opened)
        if html is not None:
            write_source_page(html, opened)


@replay.command()
@click.argument("source", type=PATH)
@engine_options
@remote_options
@click.option(
    "--last", type=COUNT, metavar="N", help="Run only the last N steps, which is quicker."
)
@click.option(
    "--scheduler/--no-scheduler",
    default=None,
    help="Plan the steps again, or run the recorded ones. Default: whichever the fault needs.",
)
@click.option("--pdb", "debugger", is_flag=True, help="Stop in the debugger at the failing step.")
@json_option
def crash(source: Path, tries: int, as_json: bool, **flags: Any) -> None:
    """Run a crash again.

    A bundle of `vlserve serve` runs step by step, with no server. With --url, the requests of a
    bundle, a capture or a log go to that engine.

    Exits with 1 if the fault came back and with 0 if the steps passed, which suits
    `git bisect run`.
    """
    if target := _target(flags):
        from replay.remote import commands

        with _opened(source) as opened:
            repeated = commands.repeat(opened, target, tries, _progress)
        _show(repeated, as_json)
        raise SystemExit(int(repeated.trial is not None))
    _crash_in_steps(source, as_json=as_json, **flags)


def _crash_in_steps(
    bundle: Path,
    last: int | None,
    scheduler: bool | None,
    debugger: bool,
    as_json: bool,
    **engine: Any,
) -> None:
    from replay.bundles import read_bundle
    from replay.crash.machine import Overrides
    from replay.crash.repeat import debug, repeat

    if debugger and as_json:
        raise UsageError("--pdb needs the terminal, so it takes no --json")
    recorded = read_bundle(bundle)
    if debugger:
        raise SystemExit(int(debug(recorded, Overrides(**engine), last, _progress, scheduler)))
    result = repeat(recorded, Overrides(**engine), last, _progress, scheduler)
    _show(result, as_json)
    if result.other is not None:
        raise UsageError(f"another fault ended the run: {result.other}")
    raise SystemExit(int(result.observed is not None))


@replay.command()
@click.argument("source", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="BUNDLE", help="A new folder.")
@engine_options
@remote_options
@click.option(
    "--chat-template", help="Give this if the server had it. It is not read from the bundle."
)
@click.option(
    "--time-limit",
    **SECONDS,
    default=600.0,
    help="Stop after this long, and write the smallest result so far.",
)
@json_option
def minimize(
    source: Path, out: Path, tries: int, time_limit: float, as_json: bool, **flags: Any
) -> None:
    """Shrink a crash to the least that still fails in the same way.

    SOURCE is a bundle of `vlserve serve` or, with --url and --launch, any bundle, capture or log.
    """
    if target := _target(flags):
        from replay.remote import commands

        with _opened(source) as opened:
            result = commands.minimize(opened, target, out, tries, time_limit, _progress)
    else:
        from replay.bundles import read_bundle
        from replay.crash import minimize as minimizer
        from replay.crash.machine import Overrides

        asked = Overrides(**flags)
        result = minimizer.minimize(read_bundle(source), out, asked, time_limit, _progress)
    _show(result, as_json)


def _target(flags: dict[str, Any]) -> "Target | None":
    """The engine that the flags name, if they do. Those that name it are taken out."""
    url, launch, api_key = (flags.pop(name) for name in ("url", "launch", "api_key"))
    if url is None:
        if launch is not None:
            raise UsageError("--launch needs --url, the address at which that engine listens")
        return None
    from replay.remote.trial import Target

    target = Target(url, launch, api_key, flags.pop("model"), flags.pop("watchdog_timeout"))
    for param in click.get_current_context().command.params:
        if flags.get(param.name or ""):
            raise UsageError(f"{param.opts[0]} is for vlserve's own engine, and not for --url")
    return target


def _show(result: Result, as_json: bool) -> None:
    from replay.report.terminal import say

    if as_json:
        _print_json(result.as_json())
    else:
        say(result.as_text())


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["Source"]:
    from replay.sources import open_source

    with open_source(path) as source:
        for note in source.notes:
            _progress(note)
        yield source


def _conclude(
    comparison: "Comparison",
    sources: list["Source"],
    names: tuple[str, str],
    html: Path | None,
    as_json: bool,
) -> None:
    from replay.report.terminal import print_comparison

    if as_json:
        _print_json(comparison.as_json())
    else:
        print_comparison(comparison, names)
    if html is not None:
        from replay.report.page import write_comparison_page

        write_comparison_page(html, comparison, sources, names)
    if comparison.findings:
        raise SystemExit(1)


def _progress(line: str) -> None:
    from replay.report.terminal import say

    say(line, err=True)


def _print_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(value, indent=2))
