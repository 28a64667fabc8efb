"""OpenAI's Files and Batch APIs."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import BinaryIO

from vlserve.batches.disk import DISK_ERRORS, off_loop, storage_error
from vlserve.batches.dispatch import Complete, Dispatcher
from vlserve.batches.identity import identify
from vlserve.batches.records import Job
from vlserve.batches.routes import batch_routes, file_routes
from vlserve.batches.store import Store
from vlserve.batches.worker import Worker
from vlserve.config import Settings
from vlserve.errors import unavailable
from vlserve.served import Served

log = logging.getLogger(__name__)

CHECK_SECONDS = 2.0  # between looks at whether the store is still there


class Batches:
    """The store, its worker and their routes.

    `concurrency` is the most lines in flight. By default they fill every replica's engine.
    """

    def __init__(
        self,
        settings: Settings,
        complete: Complete,
        concurrency: int | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._settings = settings
        self._checkpoint: Served | None = None  # set while running
        self._clock = clock
        self._complete = complete
        self._concurrency = concurrency
        self._parts: tuple[Store, Worker] | None = None
        self._orphans: list[Job] = []  # of a store that vanished, until a new one has them
        self._opening = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        self.routes = [
            file_routes(self._opened, settings.max_file_bytes),
            batch_routes(self._opened),
        ]

    async def start(self, checkpoint: Served) -> None:
        """Resumes unfinished batches. A folder that cannot be used fails only these routes."""
        self._checkpoint = checkpoint
        try:
            await self._open()
        except DISK_ERRORS as error:
            log.warning("%s: %s", self._settings.data_folder, storage_error(error).message)
        self._watching = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        async with self._opening:
            self._checkpoint = None
            if self._watching:
                self._watching.cancel()
            await self._close()

    async def open_file(self, file_id: str) -> BinaryIO:
        async with self._opened() as (store, _):
            return await off_loop(store.open_file, file_id)

    async def _close(self) -> None:
        parts, self._parts = self._parts, None
        if parts is not None:
            store, worker = parts
            await worker.stop()
            await off_loop(store.close)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            if self._parts or self._orphans:
                with suppress(*DISK_ERRORS):  # the routes say what is wrong
                    await self._open()

    async def _open(self) -> tuple[Store, Worker]:
        async with self._opening:
            if (checkpoint := self._checkpoint) is None:
                raise unavailable("The server is starting or shutting down.")
            if self._parts and not await off_loop(self._parts[0].in_place):
                log.error("%s: the batch store was removed.", self._settings.data_folder)
                with suppress(*DISK_ERRORS):
                    self._orphans += await off_loop(self._parts[0].jobs)
                await self._close()
            if self._parts is None:
                settings = self._settings
                model = await off_loop(identify, settings, checkpoint)
                folder, limit = settings.data_folder, settings.max_stored_file_bytes
                store = await off_loop(Store, folder, limit, self._clock)
                lines = Dispatcher(settings, self._complete, checkpoint.vision, self._concurrency)
                self._parts = store, Worker(store, lines, model, settings)
            if self._orphans:
                await off_loop(self._parts[0].adopt, self._orphans)
                self._orphans = []
            return self._parts

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[tuple[Store, Worker]]:
        try:
            yield await self._open()
        except DISK_ERRORS as error:
            raise storage_error(error) from error
