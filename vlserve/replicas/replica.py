"""An engine and its supervisor as a Ray Serve replica."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

import ray
from msgspec import structs
from ray import serve

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.journal.records import Incident
from vlserve.logs import setup_logging
from vlserve.serving.engine import EngineBackend
from vlserve.serving.events import Event, Started
from vlserve.serving.request import Json, Request
from vlserve.serving.service import Service
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)

GATHER_SECONDS = 0.2  # between parcels, where no client waits for each event
UNTOLD_INCIDENTS = 100


@dataclass(frozen=True)
class Parcel:
    """The events that piled up while Ray sent the last parcel."""

    replica: str
    events: list[Event]
    fetched: dict[str, bytes]  # for the capture, by URL
    incidents: list[Incident]  # for it too: the engine's faults since any request's last parcel
    last: bool = False
    error: ApiError | None = None


@dataclass(frozen=True)
class Report:
    replica: str
    health: Json
    model_card: Json
    details: dict[str, str]
    metrics: bytes


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        setup_logging()
        self._id: str = serve.get_replica_context().replica_id.unique_id
        if settings.threads is None:
            cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
            settings = structs.replace(settings, threads=max(1, int(cores)))
        self._records = bool(settings.record)  # the ingress does
        self._backend = EngineBackend(structs.replace(settings, record=None))
        self._service = Service(self._backend)
        try:
            await self._service.start()
        except BaseException as error:
            log.error("This replica cannot start: %s", error)
            await self._service.stop()
            raise
        self._incidents = deque[Incident](maxlen=UNTOLD_INCIDENTS)
        self._backend.on_fault = self._incidents.append

    async def generate(self, request: Request) -> AsyncIterator[Parcel]:
        events: list[Event] = []
        sent: set[str] = set()
        changed = asyncio.Event()

        async def emit(event: Event) -> None:
            events.append(event)
            changed.set()

        def parcel(last: bool = False, error: ApiError | None = None) -> Parcel:
            taken, events[:] = events[:], []
            urls = request.files.keys() - sent if self._records else set()
            sent.update(urls)
            fetched = {url: request.files[url] for url in urls if not url.startswith("data:")}
            incidents = [self._incidents.popleft() for _ in range(len(self._incidents))]
            return Parcel(self._id, taken, fetched, incidents, last, error)

        work = asyncio.create_task(self._service.generate(request, emit))
        work.add_done_callback(lambda _: changed.set())
        try:
            yield Parcel(self._id, [], {}, [])  # who is answering, in case nothing more comes
            while not work.done():
                await changed.wait()
                if events and not (request.stream or isinstance(events[0], Started)):
                    await asyncio.wait([work], timeout=GATHER_SECONDS)
                changed.clear()
                if events and not work.done():
                    yield parcel()
            error = work.exception()
            assert error is None or isinstance(error, ApiError)
            yield parcel(last=True, error=error)
        finally:
            work.cancel()

    async def tokenize(self, request: Request) -> Json | ApiError:
        try:
            with self._backend.admission.hold(request.nbytes, False, 0):
                return await self._backend.tokenize(request)
        except ApiError as error:
            return error

    async def report(self, with_metrics: bool) -> Report:
        backend = self._backend
        health = await backend.health() | {"pid": os.getpid()}
        metrics = await backend.render_metrics() if with_metrics else b""
        return Report(self._id, health, await backend.model_card(), backend.details, metrics)

    async def checkpoint(self) -> Checkpoint:
        checkpoint = self._service.checkpoint
        assert isinstance(checkpoint, Checkpoint)
        return checkpoint

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._backend.given_up.is_set():
            raise RuntimeError("this replica's supervisor has given up")

    async def __del__(self) -> None:
        await self._service.stop()
