"""`vlserve serve`."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NoReturn

import click
from click.core import ParameterSource
from msgspec import structs

from vlserve.cli.options import SettingsCommand, settings_options
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.logs import LEVEL_VARIABLE, LEVELS, setup_logging
from vlserve.tasks import first

if TYPE_CHECKING:
    from vlserve.server import Server

log = logging.getLogger(__name__)


log_level_option = click.option(
    "--log-level",
    type=click.Choice(LEVELS, case_sensitive=False),
    default="info",
    envvar=LEVEL_VARIABLE,
    help="The least severe entries to log. Default: info.",
)


@click.command(cls=SettingsCommand)
@click.argument("name", metavar="[MODEL]", required=False)
@settings_options()
@log_level_option
def serve(settings: Settings, name: str | None, log_level: str) -> None:
    """Serve a hub id or a local folder.

    Every flag can be set as a variable too: --max-model-len is VLSERVE_MAX_MODEL_LEN.
    """
    if name is not None:
        source = click.get_current_context().get_parameter_source("model")
        if source is ParameterSource.COMMANDLINE and name != settings.model:
            raise UsageError(f"Give one model, not both {name} and --model {settings.model}.")
        settings = structs.replace(settings, model=name)
    run_server(settings, log_level, f"Loading {settings.model}", _server)


def run_server(
    settings: Settings, log_level: str, doing: str, build: Callable[[Settings], "Server"]
) -> NoReturn:
    """Serves until a signal comes or the backend gives up. `doing` is what the start is."""
    os.environ[LEVEL_VARIABLE] = log_level  # for the child processes too
    setup_logging()
    import uvloop

    sys.exit(uvloop.run(_serve(settings, doing, build)))


async def _serve(settings: Settings, doing: str, build: Callable[[Settings], "Server"]) -> int:
    from vlserve.http import host

    listener = host.listen(settings)
    host.warn_if_open(settings)
    _warn_of_lost_bundles(settings)
    url, signals = host.url_of(listener), host.stop_signals()
    server, status = build(settings), 0

    async def run() -> None:
        await signals.get()
        log.info("Draining. A second signal ends the open requests.")
        await _before(server.drain(), signals.get())

    async with host.hosting(server.app, listener, settings, server.service.half_full):
        try:
            log.info("%s; probes answer on %s.", doing, url)
            if await _before(server.start(), signals.get()):
                gc.freeze()  # collections would walk all that was imported, mid-stream
                click.echo(server.ready_line(url))
                status = int(await _before(server.given_up(), run()))
        finally:
            await server.stop()
    if server.downloading:
        os._exit(status)  # the hub's threads cannot be stopped, and Python would wait for them
    return status


def _warn_of_lost_bundles(settings: Settings) -> None:
    """The folder is first used at a fault, which is too late to find that it cannot be."""
    folder = settings.bundle_folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if settings.max_crash_bundles and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        log.warning("Crash bundles cannot be written to %s. Check --crash-dump-folder.", folder)


def _server(settings: Settings) -> "Server":
    if settings.replicas is not None:
        from vlserve import replicas
        from vlserve.server import Server

        return Server(replicas.backend(settings))
    from vlserve.supervisor.child import Launcher

    launcher = Launcher()
    launcher.warm()  # The engine imports torch while this process imports the server.
    from vlserve.server import Server
    from vlserve.serving.engine import EngineBackend

    return Server(EngineBackend(settings, launcher=launcher))


async def _before(work: Awaitable[Any], interruption: Awaitable[Any]) -> bool:
    """Whether `work` ended first. The other of the two is cancelled."""
    task = asyncio.ensure_future(work)
    await first(task, interruption)
    return not task.cancelled()
