"""`vlserve run-batch`."""

import sys
from pathlib import Path

import click

from vlserve.cli.options import FILE, SERVER_ONLY, SettingsCommand, settings_options
from vlserve.config import Settings


@click.command("run-batch", cls=SettingsCommand)
@click.option(
    "-i", "--input-file", type=FILE, required=True, help="Requests, in OpenAI's batch format."
)
@click.option(
    "-o", "--output-file", type=FILE, required=True, help="Results, one line for each request."
)
@settings_options(skip=SERVER_ONLY)
def run_batch(settings: Settings, input_file: Path, output_file: Path) -> None:
    """Answer a batch file with no server.

    Run it again and it resumes. The exit status is 1 if any line failed.
    """
    from vlserve.batches.offline import run_file
    from vlserve.logs import setup_logging

    setup_logging()
    sys.exit(run_file(settings, input_file, output_file))
