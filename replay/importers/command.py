"""The `vlserve replay import` command."""

import json
from pathlib import Path

import click

from replay.options import json_option


@click.command("import")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new folder.")
@json_option
def import_logs(logs: tuple[Path, ...], out: Path, as_json: bool) -> None:
    """Turn another server's log, or a file of requests, into a capture.

    Reads SGLang's and vLLM's logs, JSON Lines of request bodies and OpenAI batch files, plain or
    gzipped, and SGLang's crash dumps. Give a rotated log's files oldest first.
    """
    from replay.importers.convert import convert

    counts = convert(logs, out)
    summary = "{requests} requests, {incomplete} of them incomplete; {skipped_lines} lines skipped"
    click.echo(json.dumps(counts) if as_json else f"{out}: {summary.format_map(counts)}")
