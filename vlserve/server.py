"""The whole server around a backend, as one ASGI app: its routes, batches and the playground."""

import asyncio
import logging

from vlserve import playground, protocols
from vlserve.batches import Batches
from vlserve.http import stored
from vlserve.http.app import Fallback, create_app
from vlserve.serving.backend import Backend
from vlserve.serving.service import Service
from vlserve.serving.store import ResponseStore

log = logging.getLogger(__name__)

REPORT_SECONDS = 10.0


class Server:
    """`app` answers from the first moment, so that probes do while the model loads."""

    def __init__(self, backend: Backend, fallback: Fallback | None = None) -> None:
        self._store = ResponseStore(backend.settings)
        self.service = Service(backend, protocols.translators(self._store))
        self._backend = backend
        self._batches = Batches(backend.settings, self.service.complete)
        self.service.uploads.open_file = self._batches.open_file
        self._chores: list[asyncio.Task[None]] = []
        routes = [*playground.routes, *self._batches.routes, *stored.routes(self._store)]
        self.app = create_app(self.service, routes, fallback)

    @property
    def downloading(self) -> bool:
        return self.service.downloading

    async def start(self) -> None:
        """Raises `UsageError` if the model cannot be served. Call `stop` either way."""
        await self.service.start()
        await self._batches.start(self.service.checkpoint)
        self._chores = [asyncio.create_task(c) for c in (self._report(), self._store.expire())]

    def ready_line(self, url: str) -> str:
        return f"{self._backend.model_name} is ready at {url} ({self._backend.describe()})"

    async def given_up(self) -> None:
        await self._backend.given_up.wait()

    async def drain(self) -> None:
        """Refuse new requests, and give the open ones until `--drain-timeout`."""
        seconds = self.service.settings.drain_timeout
        try:
            async with asyncio.timeout(seconds):
                await asyncio.shield(self._batches.stop())
                await self.service.drain()
        except TimeoutError:
            log.warning("Ending the requests that are still open after %g s.", seconds)

    async def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await self._batches.stop()
        await self.service.stop()

    async def _report(self) -> None:
        """A line of load and speed for each period in which there was work."""
        clock = asyncio.get_running_loop().time
        then, before = clock(), self._tokens()
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            now, after, load = clock(), self._tokens(), self._backend.load
            if after != before or load.running or load.waiting:
                log.info(
                    "%d running, %d waiting%s; %.0f prompt tokens/s, %.1f generated tokens/s",
                    load.running,
                    load.waiting,
                    f", cache {load.cache_usage:.0%} full" if load.cache_usage else "",
                    *((new - old) / (now - then) for new, old in zip(after, before, strict=True)),
                )
            then, before = now, after

    def _tokens(self) -> tuple[int, int]:
        return self._backend.metrics.prompt_tokens, self._backend.metrics.generation_tokens
