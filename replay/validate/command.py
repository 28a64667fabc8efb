"""The `vlserve validate` command."""

import asyncio
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replay.options import Positive, image_size, json_option
from vlserve.errors import UsageError

if TYPE_CHECKING:
    from replay.validate.checks import Check
    from replay.validate.oracle import Oracle

POSITIVE = Positive(finite=False)


@click.command(context_settings={"show_default": True})
@click.option("--url", help="The server, with or without /v1.")
@click.option("--api-key", envvar="VLSERVE_API_KEY", help="The server's key.")
@click.option("--model", help="The name to send. Default: the first that the server lists.")
@click.option("--check", "only", multiple=True, metavar="PATTERN", help="Run only these checks.")
@click.option("--skip", multiple=True, metavar="PATTERN", help="Leave these out, as in '*image*'.")
@click.option("--list", "listing", is_flag=True, help="Name the checks and run none.")
@click.option(
    "--deadline",
    type=POSITIVE,
    default=90.0,
    metavar="SECONDS",
    help="The time allowed for each check.",
)
@click.option(
    "--deterministic", is_flag=True, help="Require identical log-probabilities under load."
)
@click.option(
    "--media-host",
    metavar="ADDRESS",
    help="Also check image URLs, served from this address of this machine.",
)
@click.option("--reference", metavar="MODEL", help="Also compare with this model in transformers.")
@click.option(
    "--reference-size",
    "sizes",
    multiple=True,
    type=image_size,
    metavar="WxH",
    help="Image sizes to compare at, in place of the usual seven.",
)
@click.option("--reference-device", "device", default="cpu", help="Where transformers runs.")
@click.option(
    "--reference-dtype",
    "dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    default="float32",
    help="The number format in which transformers runs.",
)
@click.option(
    "--tolerance",
    type=POSITIVE,
    default=0.1,
    help="The largest mean difference from transformers' log-probabilities that passes.",
)
@json_option
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write JUnit XML.")
@click.option(
    "--save-failures",
    "saved",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write each failed check's whole request into this folder.",
)
def validate(
    url: str | None,
    api_key: str | None,
    model: str | None,
    listing: bool,
    deadline: float,
    deterministic: bool,
    as_json: bool,
    junit: Path | None,
    saved: Path | None,
    **choice: Any,
) -> None:
    """Check any OpenAI-compatible server for the ways that such servers fail.

    Exits with 1 if a check failed.
    """
    from replay.client import Client
    from replay.validate import report
    from replay.validate.probe import Probe
    from replay.validate.run import run_checks

    if not url and not listing:
        raise UsageError("--url is needed: the server to check")
    checks = _choose(load=not listing, **choice)
    if listing or not url:
        for check in checks:
            click.echo(f"{check.name:<26} {check.summary}")
        return
    _make_room(junit, saved)
    probe = Probe(Client(url, api_key, model), deadline, deterministic)
    results = asyncio.run(
        run_checks(probe, checks, lambda result: click.echo(report.line(result), err=as_json))
    )
    summary = report.summary(results)
    totals = "{passed} passed, {failed} failed, {skipped} skipped".format_map(summary)
    click.echo(json.dumps(summary, indent=2) if as_json else totals)
    try:
        if junit:
            report.write_junit(results, junit)
        if saved:
            report.write_requests(results, saved)
    except OSError as error:
        raise UsageError(f"cannot write the results: {error}") from None
    if summary["failed"]:
        raise SystemExit(1)


def _make_room(junit: Path | None, saved: Path | None) -> None:
    """A path that cannot be written should be known before the checks, not after them."""
    try:
        for folder in filter(None, (junit and junit.parent, saved)):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write the results: {error}") from None


def _choose(
    *,
    load: bool,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    media_host: str | None,
    reference: str | None,
    sizes: tuple[tuple[int, int], ...],
    device: str,
    dtype: str,
    tolerance: float,
) -> list["Check"]:
    from replay.validate.checks import standard
    from replay.validate.fetching import fetching_check
    from replay.validate.reference import reference_checks
    from replay.validate.run import select

    @functools.cache
    def oracle() -> "Oracle":
        from replay.validate.oracle import Oracle

        click.echo(f"loading {reference} in transformers", err=True)
        return Oracle(str(reference), device, dtype)

    *checks, last = standard()
    if media_host:
        checks.append(fetching_check(media_host))
    if reference:
        checks += reference_checks(oracle, sizes, tolerance)
    chosen = select([*checks, last], only, skip)
    if load and any(check.name.startswith("reference-") for check in chosen):
        oracle()
    return chosen
