"""The replicas as one `Backend`: it forwards, retries, and sums up health and metrics."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import structs
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from vlserve.config import Settings
from vlserve.errors import ApiError, unavailable
from vlserve.replicas.replica import Parcel, Report
from vlserve.replicas.router import avoid, prefer
from vlserve.serving.affinity import Affinity, conversation_key
from vlserve.serving.backend import Backend
from vlserve.serving.events import Emit, Started
from vlserve.serving.request import Json, Request
from vlserve.spec import Checkpoint
from vlserve.supervisor.admission import Admission

log = logging.getLogger(__name__)

ATTEMPTS = 3
REPORT_SECONDS = 2.0
# How long a request waits for any replica to take it.
PLACEMENT_SECONDS = 60.0
_LOST = (RayError, RayServeException, TimeoutError)
_OF_THE_INGRESS = ("vlserve:capture_", "http_")


@dataclass
class _Route:
    key: bytes | None
    replica: str | None = None  # of the latest attempt
    streamed: bool = False


class ReplicaPool(Backend):
    _model_card: Json  # once started

    def __init__(self, settings: Settings, handle: DeploymentHandle | None) -> None:
        super().__init__(settings)
        # Replicas come and go, so each refuses what is too much for it.
        nbytes = settings.max_queued_bytes * (settings.replicas or 1)
        self.admission = Admission(
            structs.replace(settings, max_queued_requests=sys.maxsize, max_queued_bytes=nbytes)
        )
        self._handle = handle
        self._affinity = Affinity()
        self._open = Counter[str]()  # requests at each replica
        self._replicas = 1  # at the last report

    async def find_model(self) -> Checkpoint:
        assert self._handle is not None
        checkpoint: Checkpoint = await self._handle.checkpoint.remote()
        return checkpoint

    async def start(self) -> None:
        while not await self._gather_reports():
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        """The replicas are Ray's."""

    async def health(self) -> Json:
        replicas = [report.health for report in await self._gather_reports()]
        status = "ok" if any(replica["status"] == "ok" for replica in replicas) else "recovering"
        restarts = sum(replica["restarts"] for replica in replicas)
        return {"status": status, "engine_pid": None, "restarts": restarts, "replicas": replicas}

    async def model_card(self) -> Json:
        return self._model_card

    def describe(self) -> str:
        return f"{self._replicas} replicas"

    async def render_metrics(self) -> bytes:
        reports = await self._gather_reports(with_metrics=True)
        own = [f for f in self.metrics.registry.collect() if f.name.startswith(_OF_THE_INGRESS)]
        return generate_latest(_Merged(own, reports))

    async def tokenize(self, request: Request) -> Json:
        assert self._handle is not None
        try:
            result: Json | ApiError = await self._handle.tokenize.remote(request)
        except _LOST:
            raise _gone() from None
        if isinstance(result, ApiError):
            raise result
        return result

    async def generate(self, request: Request, emit: Emit) -> None:
        """While nothing has reached the client, another replica may take over."""
        route = _Route(None)
        if not request.background:  # a batch line goes to the least loaded
            route.key = await asyncio.to_thread(conversation_key, request.body)
        home = self._affinity.find(route.key, self._open, self._replicas)
        hint = prefer(home) if home else ""
        for _ in range(ATTEMPTS - 1):
            try:
                return await self._attempt(request, emit, route, hint)
            except ApiError as error:
                if error.status not in (429, 503) or route.streamed:
                    raise
            hint = avoid(route.replica) if route.replica else ""
        await self._attempt(request, emit, route, hint)

    async def _attempt(self, request: Request, emit: Emit, route: _Route, hint: str) -> None:
        assert self._handle is not None
        handle = self._handle.options(method_name="generate", stream=True, session_id=hint)
        parcels = handle.remote(request)
        finished = False
        try:
            async with asyncio.timeout(PLACEMENT_SECONDS):
                parcel: Parcel = await anext(parcels)
            route.replica = parcel.replica
            self._affinity.remember(route.key, parcel.replica)
            self._open[parcel.replica] += 1
            try:
                async for parcel in parcels:
                    request.files |= parcel.fetched
                    for incident in parcel.incidents:
                        self.on_fault(incident)
                    for event in parcel.events:
                        if isinstance(event, Started) and event.seed is not None:
                            request.sampling.seed = event.seed  # it is on record, for any retry
                        route.streamed |= request.stream and not isinstance(event, Started)
                        await emit(event)
            finally:
                self._open -= {parcel.replica: 1}
            finished = parcel.last
        except _LOST as error:
            log.warning("Request %s lost its replica: %s.", request.id, type(error).__name__)
        finally:
            if not finished:
                parcels.cancel()
        if failure := parcel.error if finished else _gone():
            raise failure

    async def _gather_reports(self, with_metrics: bool = False) -> list[Report]:
        if self._handle is None:
            return []
        try:
            # `results_async` gives all or nothing, so one stuck replica would hide the others.
            response = self._handle.broadcast("report", with_metrics)
            calls = await asyncio.wait_for(response._fetch_replica_results_async(), REPORT_SECONDS)
        except _LOST:
            return []
        waits = (asyncio.wait_for(call.get_async(), REPORT_SECONDS) for call in calls)
        results = await asyncio.gather(*waits, return_exceptions=True)
        reports = [result for result in results if isinstance(result, Report)]
        if reports:
            self._model_card, self.details = reports[0].model_card, reports[0].details
            self._replicas = len(reports)
        return sorted(reports, key=lambda report: report.replica)


def _gone() -> ApiError:
    return unavailable("The replica that had this request is gone.")


@dataclass
class _Merged:
    """Every replica's samples, told apart by a `replica` label."""

    own: list[Metric]
    reports: list[Report]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for report in self.reports:
            for family in text_string_to_metric_families(report.metrics.decode()):
                blank = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, blank).samples += [
                    sample._replace(labels={**sample.labels, "replica": report.replica})
                    for sample in family.samples
                ]
        return (merged | {family.name: family for family in self.own}).values()
