"""Renders a page in a worker, and has the model read it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from vlserve.batches.dispatch import Complete
from vlserve.config import Settings
from vlserve.convert.tasks import Task, flaw
from vlserve.errors import ApiError
from vlserve.multimodal import jobs
from vlserve.multimodal.pool import Pool, worker_count
from vlserve.serving.request import Json

TEMPERATURES = (0.0, 0.3, 0.7)  # of each attempt at a page
# It takes 512 tokens or more of one block over and over, which a table's empty rows seldom reach.
LOOP_GUARD = {"min_pattern_size": 32, "max_pattern_size": 256, "min_count": 16}
MAX_PIXELS = 4096 * 4096  # no model that we serve takes more, and the PNG fits in a request
PICTURES_SHARE = 16  # of --max-queued-bytes; on its way to the model, each is copied four times
EXTENSIONS = (
    "chat_template_kwargs",
    "prediction",
    "repetition_detection",
    "separate_reasoning",
    "skip_special_tokens",
)


class Reader:
    def __init__(self, settings: Settings, task: Task) -> None:
        self._common = {"model": settings.model_name, "repetition_detection": LOOP_GUARD}
        self._seconds = settings.media_timeout
        self._task = task
        self._pool = Pool(worker_count(), settings.watchdog_timeout, lambda kind: None)
        self._refused: set[str] = set()  # extensions that this server does not take
        self._rendering, self._freed = asyncio.Semaphore(worker_count()), asyncio.Event()
        self._held, self._max_held = 0, max(1, settings.max_queued_bytes // PICTURES_SHARE)

    async def close(self) -> None:
        await self._pool.close()

    async def count(self, path: Path) -> int:
        """The file's pages. Raises `BadMedia`."""
        job = jobs.ProbeImage((), self._source(path))
        pages, _ = await self._pool.run(job, b"", self._seconds)
        assert isinstance(pages, jobs.Pages)
        return pages.count

    async def read(self, path: Path, page: int, complete: Complete, request_id: str) -> Json:
        """The last attempt's `text`, `flaw` and `usage`. Raises `BadMedia` or `ApiError`."""
        async with self._rendered(path, page) as body:
            return await self._ask(body, complete, request_id)

    @asynccontextmanager
    async def _rendered(self, path: Path, page: int) -> AsyncIterator[Json]:
        """Pages wait their turn while the pictures of those in flight take too much memory."""
        async with self._rendering:
            while self._held >= self._max_held:
                self._freed.clear()
                await self._freed.wait()
            job = jobs.ExportImage(page, self._source(path), MAX_PIXELS)
            picture, _ = await self._pool.run(job, b"", self._seconds)
        assert isinstance(picture, jobs.Picture)
        body, size = self._common | self._task.body(picture.data, picture.text), len(picture.data)
        del picture
        self._held += size
        try:
            yield body
        finally:
            self._held -= size
            self._freed.set()

    async def _ask(self, body: Json, complete: Complete, request_id: str) -> Json:
        for attempt, temperature in enumerate(TEMPERATURES):
            drawn = body | {"temperature": temperature, "seed": attempt}
            reply = await self._send(drawn, complete, f"{request_id}_{attempt}")
            try:
                choice = reply["choices"][0]
                text = choice["message"].get("content") or ""
                found = flaw(text, choice["finish_reason"], self._task)
            except (LookupError, TypeError, AttributeError):
                raise ApiError(502, "bad_reply", "the reply is not a chat completion") from None
            if found is None:
                break
        return {"text": text, "flaw": found, "usage": reply.get("usage")}

    async def _send(self, body: Json, complete: Complete, request_id: str) -> Json:
        while True:
            sent = {name: value for name, value in body.items() if name not in self._refused}
            encoded = msgspec.json.encode(sent)
            try:
                return await complete("/v1/chat/completions", encoded, request_id, background=True)
            except ApiError as error:
                named = {name for name in EXTENSIONS if name in sent and name in error.message}
                if error.status not in (400, 422) or not named:
                    raise
                self._refused |= named

    def _source(self, path: Path) -> jobs.Source:
        return jobs.Source(self._task.dpi, os.fsencode(path.absolute()), on_disk=True)
