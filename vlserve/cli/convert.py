"""`vlserve convert`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import click

from vlserve.cli.options import FILE, SERVER_ONLY, SettingsCommand, option, settings_options
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.multimodal import limits

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
COUNT = click.IntRange(min=1)
# Limits on requests that others write. The command writes its own, each with one page in it.
REQUESTS_ONLY = ("allowed_media_domains", "allowed_local_media_path", "limit_mm_per_prompt")


@click.command(cls=SettingsCommand)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=FILE)
@option("--out", type=FILE, metavar="DIR", required=True, help="Where the Markdown goes.")
@option(
    "--model",
    metavar="MODEL",
    help=f"Default: {DEFAULT_MODEL}, or the first model that the server at --url lists.",
)
@option("--url", metavar="URL", help="Use this OpenAI-compatible server, and load no model.")
@option("--api-key", metavar="KEY", help="The key of the server at --url.")
@option("--prompt", help="What to ask about each page. Default: the model's usual prompt.")
@option(
    "--dpi",
    type=click.FloatRange(*limits.DPI_RANGE),
    help=f"The resolution at which PDFs are rendered. Default: {limits.DPI}.",
)
@option(
    "--max-tokens",
    type=COUNT,
    help="The longest answer for one page. Default: what the context has room for.",
)
@option(
    "--concurrency",
    type=COUNT,
    help="The most pages to read at once. Default: enough to fill the engine, or 32 with --url.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@settings_options(skip=(*SERVER_ONLY, *REQUESTS_ONLY, "model", "served_model_name"))
def convert(
    settings: Settings,
    inputs: tuple[Path, ...],
    out: Path,
    url: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Turn PDFs, scans and photos into Markdown.

    An INPUT is a file or a folder. Run it again and it resumes. The exit status is 1 if a file
    or a page could not be read.
    """
    from vlserve.convert import run
    from vlserve.gateway.address import Address
    from vlserve.logs import setup_logging

    setup_logging()
    key = options.pop("api_key")
    server = Address.parse(url, key) if url else None
    options["model"] = options["model"] or (None if url else DEFAULT_MODEL)
    try:
        status, report = asyncio.run(run.convert(inputs, out, settings, server=server, **options))
    except OSError as error:
        raise UsageError(f"{error.filename or out}: {error.strerror}.") from error
    if as_json:
        click.echo(json.dumps(report, indent=2))
    sys.exit(status)
