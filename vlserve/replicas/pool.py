"""The replicas as one `Backend`: it forwards, retries, and sums up health and metrics."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.protocols.openai.schema import Json
from vlserve.replicas.affinity import Homes, avoid, conversation_key, prefer
from vlserve.replicas.replica import Piece, Report
from vlserve.serving.backend import Emit
from vlserve.serving.body import Body, BodyReader, parse

log = logging.getLogger(__name__)

ATTEMPTS = 3
REPORT_SECONDS = 2.0
# How long a request waits for any replica to take it.
PLACEMENT_SECONDS = 60.0


@dataclass
class _Call:
    endpoint: str
    body: bytes
    request_id: str
    emit: Emit | None  # None for a batch line
    key: bytes | None = None
    replica: str | None = None  # of the latest attempt
    emitted: bool = False


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model_name = settings.served_model_name or settings.model
        self.draining = False
        self._handle: DeploymentHandle | None = None
        self._model_card: Json | None = None
        self._homes = Homes()
        self._held = 0
        self._reader = BodyReader(settings, lambda: self._held)
        self._deadlines: set[asyncio.Timeout] = set()

    async def connect(self, handle: DeploymentHandle) -> None:
        self._handle = handle
        while self._model_card is None:
            await self._gather_reports()
            await asyncio.sleep(0.05)

    async def drain(self) -> None:
        self.draining = True
        while self._deadlines:
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        """End every open request with 503."""
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        await self.drain()

    async def health(self) -> Json:
        replicas = [report.health for report in await self._gather_reports()]
        status = "ok" if any(replica["status"] == "ok" for replica in replicas) else "recovering"
        if self.draining or self._model_card is None:
            status = "draining" if self.draining else "starting"
        restarts = sum(replica["restarts"] for replica in replicas)
        return {"status": status, "engine_pid": None, "restarts": restarts, "replicas": replicas}

    async def model_card(self) -> Json:
        if self._model_card is None:
            raise ApiError(503, "unavailable", "The server is starting.")
        return self._model_card

    async def render_metrics(self) -> bytes:
        return generate_latest(_Merged(await self._gather_reports(with_metrics=True)))

    async def respond(self, endpoint: str, body: Body, request_id: str, emit: Emit) -> Json | None:
        async with self._deadline():
            call = _Call(endpoint, await self._reader.read(body), request_id, emit)
            with contextlib.suppress(ApiError):  # the replica refuses it, and records that
                parsed = await parse(call.body)
                call.key = await asyncio.to_thread(conversation_key, parsed)
                del parsed
            self._held += len(call.body)
            try:
                return await self._call(call)
            finally:
                self._held -= len(call.body)

    async def complete(
        self, endpoint: str, body: bytes, request_id: str, *, background: bool = True
    ) -> Json:
        """A batch line, which goes to the least loaded replica."""
        async with self._deadline():
            whole = await self._call(_Call(endpoint, body, request_id, None))
        assert whole is not None
        return whole

    async def _call(self, call: _Call) -> Json | None:
        """While nothing has reached the client, another replica may take over."""
        home = self._homes.find(call.key)
        hint = prefer(home) if home else ""
        for _ in range(ATTEMPTS - 1):
            try:
                return await self._attempt(call, hint)
            except ApiError as error:
                if error.status not in (429, 503) or call.emitted:
                    raise
            hint = avoid(call.replica) if call.replica else ""
        return await self._attempt(call, hint)

    async def _attempt(self, call: _Call, hint: str) -> Json | None:
        assert self._handle is not None
        handle = self._handle.options(method_name="answer", stream=True, session_id=hint)
        pieces = handle.remote(call.endpoint, call.body, call.request_id, call.emit is None)
        finished = False
        try:
            async with asyncio.timeout(PLACEMENT_SECONDS):
                piece: Piece = await anext(pieces)
            call.replica = piece.replica
            self._homes.settle(call.key, piece.replica)
            self._homes.open[piece.replica] += 1
            try:
                async for piece in pieces:
                    if piece.events and call.emit is not None:
                        call.emitted = True
                        await call.emit(piece.events)
            finally:
                self._homes.open -= {piece.replica: 1}
            finished = piece.last
        except (RayError, RayServeException, TimeoutError) as error:
            log.warning("Request %s lost its replica: %s.", call.request_id, type(error).__name__)
        finally:
            if not finished:
                pieces.cancel()
        if not finished:
            raise ApiError(503, "unavailable", "The replica that had this request is gone.")
        if piece.error is not None:
            raise ApiError(*piece.error)
        return piece.whole

    @contextlib.asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        """Replicas apply `--request-timeout` too; this one also covers the retries."""
        if self.draining or self._model_card is None:
            raise ApiError(503, "unavailable", "The server is starting or shutting down.")
        seconds = self.settings.request_timeout
        deadline = asyncio.timeout(seconds + REPORT_SECONDS)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if self.draining:
                raise ApiError(503, "unavailable", "The server is shutting down.") from None
            raise ApiError(504, "timeout", f"The request was not done in {seconds:g} s.") from None
        finally:
            self._deadlines.discard(deadline)

    async def _gather_reports(self, with_metrics: bool = False) -> list[Report]:
        if self._handle is None:
            return []
        try:
            # `results_async` gives all or nothing, so one stuck replica would hide the others.
            response = self._handle.broadcast("report", with_metrics)
            calls = await asyncio.wait_for(response._fetch_replica_results_async(), REPORT_SECONDS)
        except (RayError, RayServeException, TimeoutError):
            return []
        waits = (asyncio.wait_for(call.get_async(), REPORT_SECONDS) for call in calls)
        results = await asyncio.gather(*waits, return_exceptions=True)
        reports = [result for result in results if isinstance(result, Report)]
        if reports:
            self._model_card = reports[0].model_card
            self._homes.replicas = len(reports)
        return sorted(reports, key=lambda report: report.replica)


@dataclass
class _Merged:
    """Every replica's samples, told apart by a `replica` label."""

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
        return merged.values()
