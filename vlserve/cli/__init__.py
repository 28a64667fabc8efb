"""The `vlserve` command. A subcommand is imported when it is asked for."""

import sys
from importlib.metadata import EntryPoint, entry_points

import click

from vlserve import __version__
from vlserve.errors import UsageError
from vlserve.logs import printable

ENTRY_POINTS = "vlserve.commands"
BUILT_IN = {
    "serve": "vlserve.cli.serve:serve",
    "gateway": "vlserve.cli.gateway:gateway",
    "chat": "vlserve.cli.chat:chat",
    "run-batch": "vlserve.cli.run_batch:run_batch",
    "convert": "vlserve.cli.convert:convert",
    "doctor": "vlserve.cli.doctor:doctor",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names)]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in BUILT_IN:
            points = [EntryPoint(cmd_name, BUILT_IN[cmd_name], ENTRY_POINTS)]
        else:
            points = list(entry_points(group=ENTRY_POINTS, name=cmd_name))
        return points[0].load() if points else None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="vlserve %(version)s")
def vlserve() -> None:
    """An OpenAI-compatible server for vision-language models."""


def main() -> None:
    """Run a command. A user's mistake is one line and exit status 2."""
    try:
        sys.exit(vlserve.main(prog_name="vlserve", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        _complain(error.format_message())
    except UsageError as error:
        _complain(str(error))
    except click.Abort:
        sys.exit(130)
    sys.exit(2)


def _complain(message: str) -> None:
    click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
