"""`vlserve gateway`."""

from itertools import zip_longest
from typing import TYPE_CHECKING

import click

from vlserve.cli.flags import GROUPS
from vlserve.cli.options import SettingsCommand, option, settings_options
from vlserve.cli.serve import log_level_option, run_server
from vlserve.config import Settings
from vlserve.errors import UsageError

if TYPE_CHECKING:
    from vlserve.server import Server

_TAKEN = {
    *(field for group in ("Address", "Media", "Faults", "State") for field in GROUPS[group]),
    *("max_num_seqs", "max_queued_requests", "max_queued_bytes", "max_request_bytes"),
} - {"mm_processor_kwargs"}


class _Line(click.types.StringParamType):
    envvar_list_splitter = "\n"


@click.command(cls=SettingsCommand)
@option(
    "--upstream",
    "urls",
    metavar="URL",
    multiple=True,
    required=True,
    help="The address of an OpenAI-compatible engine. Repeat it for several.",
)
@option(
    "--launch",
    "commands",
    metavar="COMMAND",
    type=_Line(),
    multiple=True,
    help="The command that starts and restarts the engine. Give one for each --upstream, in order.",
)
@option("--upstream-api-key", metavar="KEY", help="The engines' key.")
@option(
    "--tokenizer",
    metavar="MODEL",
    help="The hub id or folder to read image placeholders from. Default: the engine's model.",
)
@option(
    "--refuse-placeholders/--no-refuse-placeholders",
    default=True,
    help="Refuse text that holds an image placeholder, such as <image>. Default: on.",
)
@settings_options(skip=set(Settings.__struct_fields__) - _TAKEN)
@log_level_option
def gateway(
    settings: Settings,
    urls: tuple[str, ...],
    commands: tuple[str, ...],
    upstream_api_key: str | None,
    tokenizer: str | None,
    refuse_placeholders: bool,
    log_level: str,
) -> None:
    """Serve through vLLM, SGLang, llama.cpp or another engine.

    Images are checked before the engine sees them. When it dies or hangs, the request that caused
    that is refused, the others finish, and a crash bundle is written.
    """
    from vlserve.gateway.address import Address
    from vlserve.gateway.process import split_command

    flags = ("--upstream", "--upstream-api-key")
    addresses = [Address.parse(url, upstream_api_key, flags) for url in urls]
    if len(commands) > len(urls):
        raise UsageError("there are more --launch commands than --upstream addresses")
    if len({address.url for address in addresses}) < len(urls):
        raise UsageError("one address is given to --upstream twice")
    if any(address.is_at(settings.host, settings.port) for address in addresses):
        raise UsageError(
            f"the gateway and its engine cannot share port {settings.port}: use --port"
        )
    upstreams = list(zip_longest(addresses, map(split_command, commands)))

    def build(settings: Settings) -> "Server":
        from vlserve.gateway.backend import GatewayBackend, GatewayOptions
        from vlserve.server import Server

        options = GatewayOptions(upstreams, tokenizer, refuse_placeholders)
        backend = GatewayBackend(settings, options)
        return Server(backend, fallback=backend.pass_on)

    run_server(settings, log_level, "Launching" if commands else "Looking for the engine", build)
