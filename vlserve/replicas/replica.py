"""One whole server (front end, supervisor and engine) as a Ray Serve replica."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import ray
from msgspec import structs
from ray import serve

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.logs import setup_logging
from vlserve.protocols.openai.schema import Json
from vlserve.serving.service import Service
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Piece:
    """Part of an answer. The last one has `last` set, and a whole reply, an error or neither."""

    replica: str
    events: bytes = b""
    last: bool = False
    whole: Json | None = None
    error: tuple[int, str, str, str | None] | None = None  # the arguments of an `ApiError`


@dataclass(frozen=True)
class Report:
    replica: str
    health: Json
    model_card: Json
    metrics: bytes


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        setup_logging()
        self._id: str = serve.get_replica_context().replica_id.unique_id
        if settings.threads is None:
            cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
            settings = structs.replace(settings, threads=max(1, int(cores)))
        self._service = Service(settings)
        try:
            await self._service.start()
        except BaseException as error:
            log.error("This replica cannot start: %s", error)
            await self._service.stop()
            raise

    async def answer(
        self, endpoint: str, body: bytes, request_id: str, background: bool
    ) -> AsyncIterator[Piece]:
        """Events that pile up while Ray sends a piece travel together in the next."""
        events: list[bytes] = []
        changed = asyncio.Event()

        async def emit(data: bytes) -> None:
            events.append(data)
            changed.set()

        work: asyncio.Task[Json | None] = asyncio.create_task(
            self._service.complete(endpoint, body, request_id, background=True)
            if background
            else self._service.respond(endpoint, body, request_id, emit)
        )
        work.add_done_callback(lambda _: changed.set())
        try:
            yield Piece(self._id)  # who is answering, in case nothing more comes
            while not work.done():
                await changed.wait()
                changed.clear()
                if events and not work.done():
                    data = b"".join(events)
                    events.clear()
                    yield Piece(self._id, data)
            try:
                last = Piece(self._id, b"".join(events), last=True, whole=work.result())
            except ApiError as error:
                failure = (error.status, error.code, error.message, error.param)
                last = Piece(self._id, b"".join(events), last=True, error=failure)
            yield last
        finally:
            work.cancel()

    async def report(self, with_metrics: bool) -> Report:
        health: dict[str, Any] = await self._service.health() | {"pid": os.getpid()}
        metrics = await self._service.render_metrics() if with_metrics else b""
        return Report(self._id, health, await self._service.model_card(), metrics)

    async def checkpoint(self) -> Checkpoint:
        return self._service.checkpoint

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._service.supervisor.given_up.is_set():
            raise RuntimeError("this replica's supervisor has given up")

    async def __del__(self) -> None:
        await self._service.stop()
