"""A batch from one file to another, with no server."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from msgspec import structs

from vlserve import protocols
from vlserve.batches.dispatch import Dispatcher
from vlserve.batches.identity import identify
from vlserve.batches.output import Output
from vlserve.batches.progress import progress
from vlserve.batches.reader import Survey, Unreadable, line_limit, survey
from vlserve.batches.results import Result
from vlserve.batches.trouble import KeepsBreaking
from vlserve.checkpoint import checkpoint_for
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.serving.engine import EngineBackend
from vlserve.serving.service import Service
from vlserve.serving.store import ResponseStore
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)

PROBLEMS_SHOWN = 3
INTERRUPTED = 130
RESUME = "Run the command again to go on."


def run_file(settings: Settings, source: Path, target: Path) -> int:
    """Returns the exit status."""
    limit = line_limit(settings)
    try:
        found = _check_input(source, limit)
        checkpoint = checkpoint_for(settings)
        scope = identify(settings, checkpoint).fingerprint
        with closing(Output(target, source, scope, limit)) as output:
            if output.done:
                log.info("%s already answers %d of %d lines.", target, output.done, found.total)
            if output.done < found.total and not asyncio.run(
                _answer(settings, checkpoint, found, output)
            ):
                log.info("Stopped at %d of %d lines. %s", output.done, found.total, RESUME)
                return INTERRUPTED
            output.put_in_order()
    except Unreadable as error:
        raise UsageError(f"{source} changed during the run. {RESUME}") from error
    except OSError as error:
        reason = f"{error.filename or target}: {error.strerror}"
        raise UsageError(f"{reason}. No result is lost: mend that and run it again.") from error
    log.info("%s: %d answered, %d failed.", target, output.done - output.failed, output.failed)
    return 1 if output.failed else 0


def _check_input(path: Path, max_line_bytes: int) -> Survey:
    if not path.is_file():
        reason = "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"The input {path} {reason}.")
    found = survey(path, max_line_bytes)
    if found.problems:
        told = [
            f"line {problem.line}: {problem.message}" if problem.line else problem.message
            for problem in found.problems[:PROBLEMS_SHOWN]
        ]
        more = " More lines are at fault." if len(found.problems) > PROBLEMS_SHOWN else ""
        raise UsageError(f"{path}: {' '.join(told)}{more}")
    return found


async def _answer(
    settings: Settings, checkpoint: Checkpoint, found: Survey, output: Output
) -> bool:
    """False if a signal ended the run."""
    stop = asyncio.Event()
    async with local_service(settings, checkpoint, stop) as service:
        dispatcher = Dispatcher(settings, service.complete, checkpoint.vision)
        stop_at_signals(stop)
        with progress("lines", found.total, output.done, output.failed) as advance:

            def save(group: list[Result]) -> None:
                output.save(group)
                advance(len(group), sum(result.failed for result in group))

            await dispatcher.run(output.unanswered(), found.endpoint, output.scope, save, stop)
    return not stop.is_set()


@asynccontextmanager
async def local_service(
    settings: Settings, checkpoint: Checkpoint, stop: asyncio.Event
) -> AsyncIterator[Service]:
    """An engine of a command's own. If it keeps failing, `stop` is set and the block raises."""
    unstored = ResponseStore(structs.replace(settings, max_stored_response_bytes=0))
    service = Service(EngineBackend(settings, checkpoint), protocols.translators(unstored))
    try:
        await service.start()
        given_up = asyncio.create_task(service.backend.given_up.wait())
        given_up.add_done_callback(lambda _: stop.set())
        yield service
        if given_up.done():
            raise UsageError(f"The engine keeps failing; what it answered is saved. {RESUME}")
    except KeepsBreaking as error:
        raise UsageError(f"{error} What was answered is saved.") from error
    finally:
        await service.stop()


def stop_at_signals(stop: asyncio.Event) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
