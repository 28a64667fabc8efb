"""Sends lines to the model, a bounded number at a time, and saves their results in groups."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol

from vlserve.batches import results
from vlserve.batches.disk import off_loop
from vlserve.batches.reader import Line
from vlserve.batches.records import Endpoint, Problem
from vlserve.batches.results import Result
from vlserve.batches.trouble import Trouble
from vlserve.batches.window import Place, Window
from vlserve.config import Settings
from vlserve.errors import ApiError, invalid
from vlserve.serving.service import internal_error
from vlserve.spec import VisionSpec
from vlserve.supervisor.errors import BrokeEngine, FeatureRefused

log = logging.getLogger(__name__)

GROUP_SECONDS = 0.01  # between saves, which bounds the time that goes to syncing
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0
# Live traffic can starve a line past the request timeout through no fault of its own.
TIMEOUT_ATTEMPTS = 3


class Complete(Protocol):
    def __call__(
        self, endpoint: Endpoint, body: bytes, request_id: str, /, *, background: bool
    ) -> Awaitable[dict[str, Any]]: ...


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        complete: Complete,
        vision: VisionSpec | None,
        concurrency: int | None = None,
    ) -> None:
        servers = settings.replicas or 1
        if concurrency is None:
            # The extra quarter is being prepared or saved, and keeps the engine full meanwhile.
            concurrency = (settings.max_num_seqs + settings.max_num_seqs // 4 + 1) * servers
        self._max_request_bytes = settings.max_request_bytes
        self._complete = complete
        self._window = Window(concurrency, max(1, settings.max_queued_bytes // 4) * servers, vision)

    async def run(
        self,
        lines: Iterator[Line],
        endpoint: Endpoint,
        scope: str,
        save: Callable[[list[Result]], object],
        stop: asyncio.Event,
        paused: Callable[[Problem | None], None] = lambda _: None,
    ) -> None:
        """Returns when every line is saved or, after `stop`, every line that was answered.

        `save` runs in a thread, one call at a time, on whatever finished during the last call.
        Raises `KeepsBreaking`, once what has been answered is saved.
        """
        finished: asyncio.Queue[tuple[Result, int] | None] = asyncio.Queue()
        held: dict[int, Place] = {}  # by line number
        trouble = Trouble(paused)

        async def answer(line: Line) -> None:
            finished.put_nowait((await self._answer(line, endpoint, scope, trouble), line.number))
            trouble.check()

        async def feed() -> None:
            async with asyncio.TaskGroup() as tasks:
                while place := await self._window.take(lines):
                    held[place.line.number] = place
                    tasks.create_task(answer(place.line))

        feeder = asyncio.create_task(feed())
        feeder.add_done_callback(lambda _: finished.put_nowait(None))
        stopper = asyncio.create_task(stop.wait())
        stopper.add_done_callback(lambda _: feeder.cancel())
        try:
            ended = False
            while not ended:
                items = [await finished.get()]
                items += [finished.get_nowait() for _ in range(finished.qsize())]
                ended = items[-1] is None
                if group := [item for item in items if item is not None]:
                    await off_loop(save, [result for result, _ in group])
                    for result, number in group:
                        self._window.release(held.pop(number), result.usage.input_tokens)
                    await asyncio.sleep(GROUP_SECONDS)
        finally:
            stopper.cancel()
            await asyncio.wait([feeder])
            for place in held.values():
                self._window.release(place)
        if not feeder.cancelled() and (error := feeder.exception()):
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error

    async def _answer(self, line: Line, endpoint: Endpoint, scope: str, trouble: Trouble) -> Result:
        pause = FIRST_PAUSE
        timeouts, paused = 0, False
        while True:
            request_id = f"req_{uuid.uuid4().hex}"
            try:
                self._check(line)
                body = await self._complete(endpoint, line.body, request_id, background=True)
                trouble.answered(after_pause=paused)
                return results.answered(scope, line, request_id, 200, body)
            except FeatureRefused as error:
                if paused := await trouble.pause(error):
                    continue
                return results.answered(scope, line, request_id, error.status, error.body())
            except ApiError as error:
                failure = error
            except Exception:
                log.exception("Request %s, line %d of a batch, failed", request_id, line.number)
                failure = internal_error()
            if isinstance(failure, BrokeEngine):
                trouble.convicted(failure)
            timeouts += failure.status == 504
            if failure.status not in (429, 503, 504) or timeouts == TIMEOUT_ATTEMPTS:
                return results.answered(scope, line, request_id, failure.status, failure.body())
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _check(self, line: Line) -> None:
        """What the HTTP layer checks for a live request."""
        if line.method is not None and str(line.method).upper() != "POST":
            raise invalid("The line's method must be POST.", "method")
        if not line.body.startswith(b"{"):
            raise invalid("The line needs a body that is a JSON object.", "body")
        if len(line.body) > self._max_request_bytes:
            limit = f"{self._max_request_bytes:,} bytes (--max-request-bytes)"
            raise ApiError(413, "request_too_large", f"The body is larger than {limit}.")
