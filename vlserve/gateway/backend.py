"""The gateway as a `Backend`: it checks a request, has it dispatched, and reports faults."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import structs

from vlserve.config import Settings
from vlserve.errors import ApiError, UsageError, invalid
from vlserve.gateway.address import Address
from vlserve.gateway.engine import Engine, Fault
from vlserve.gateway.fleet import Fleet
from vlserve.gateway.history import as_traffic
from vlserve.gateway.media import MediaScreen
from vlserve.gateway.outbox import Outbox
from vlserve.gateway.passthrough import Passthrough
from vlserve.gateway.placeholders import find_placeholders, refuse_typed
from vlserve.gateway.relay import Relay, for_one_token
from vlserve.gateway.ticket import Ticket, Upstream
from vlserve.http.asgi import Receive, Scope, Send, body_of, send_json
from vlserve.journal import bodies
from vlserve.journal.bundle import Failure, write_bundle
from vlserve.journal.manifest import server_manifest
from vlserve.journal.records import Incident
from vlserve.journal.retention import BundleStore
from vlserve.messages import Load
from vlserve.metrics import Metrics
from vlserve.served import RemoteModel
from vlserve.serving.affinity import conversation_key
from vlserve.serving.backend import Backend
from vlserve.serving.body import parse
from vlserve.serving.events import Emit, Event, Started, Usage
from vlserve.serving.request import Json, Request
from vlserve.serving.service import Service
from vlserve.supervisor.backlog import Backlog
from vlserve.tasks import first

log = logging.getLogger(__name__)

_OBJECT = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"')
# The engine's own /metrics has these.
_UNKNOWN_METRICS = re.compile(r"vllm:.*(cache|spec_decode|preemptions|iteration)|.*out_of_memory")


@dataclass(frozen=True)
class GatewayOptions:
    """The gateway's own flags. Unlike `Settings`, they are never written to a file."""

    upstreams: Sequence[tuple[Address, list[str] | None]]  # each with its command
    tokenizer: str | None = None
    refuse_placeholders: bool = True


class GatewayBackend(Backend):
    def __init__(self, settings: Settings, options: GatewayOptions) -> None:
        seats = settings.max_num_seqs
        super().__init__(structs.replace(settings, max_num_seqs=seats * len(options.upstreams)))
        engines = [Engine(*upstream, settings.watchdog_timeout) for upstream in options.upstreams]
        self._fleet = Fleet(engines, seats, self)
        self._dispatcher, self.given_up = self._fleet.dispatcher, self._fleet.given_up
        self._options = options
        self._media = MediaScreen(settings, lambda kind: self.metrics.faults.labels(kind).inc())
        self._bundles = BundleStore(settings)
        self._backlog = Backlog(settings)
        self._placeholders: list[str] = []
        self._card: Json = {}

    async def find_model(self) -> RemoteModel:
        """Only an engine knows which model it serves, so the engines start here."""
        options = self._options
        if options.tokenizer and options.refuse_placeholders:
            found = await asyncio.to_thread(find_placeholders, options.tokenizer, True)
            if found is None:
                raise UsageError(
                    f"--tokenizer: {options.tokenizer} is no folder or hub model "
                    "with a tokenizer_config.json"
                )
            self._placeholders = found
        self._media.start()
        await self._fleet.start()
        engine = next(u.engine for u in self._fleet.upstreams if u.engine.cards)
        self._card, self.details = engine.cards[0], engine.details
        self.model_name = next(iter(self.settings.served_names), str(self._card["id"]))
        self.metrics = Metrics(self.model_name)
        self.metrics.omit(_UNKNOWN_METRICS)
        return RemoteModel(str(self._card["id"]))

    async def start(self) -> None:
        upstreams = self._fleet.upstreams
        self.metrics.since_progress.set_function(
            lambda: max(upstream.engine.watchdog.silence for upstream in upstreams)
        )
        self._bundles.prune_regularly()
        if len(names := {str(u.engine.cards[0]["id"]) for u in upstreams if u.engine.cards}) > 1:
            log.warning("Requests go to any upstream, but these differ: %s.", ", ".join(names))
        if self._options.refuse_placeholders and not self._options.tokenizer:
            await self._look_for_placeholders()

    async def stop(self) -> None:
        await self._fleet.stop()
        await self._media.close()

    async def generate(self, request: Request, emit: Emit) -> None:
        if request.body.get("multi_modal_data"):
            message = "The engine would ignore multi_modal_data. Send the images in a chat."
            raise invalid(message, "multi_modal_data", "unsupported_parameter")
        refuse_typed(request.body, self._placeholders)
        async with self._media.screened(request.body, request.files, request.background) as body:
            outbox = Outbox(self._backlog, self.admission)
            relay = Relay(request, body, self._placeholders, outbox)
            if len(self._fleet.upstreams) > 1:
                relay.conversation = conversation_key(request.body)
            await emit(Started(seed=None, choices=relay.choices))
            task = self._dispatcher.submit(relay)
            task.add_done_callback(lambda _: outbox.end())
            outbox.on_abandon = lambda: self._dispatcher.withdraw(relay, task)
            try:
                async for event in outbox:
                    await emit(event)
                task.result()
            finally:
                outbox.abandon()

    async def tokenize(self, request: Request) -> Json:
        brief = structs.replace(request, body=for_one_token(request.body), stream=False)
        counted = {"count": 0}

        async def take(event: Event) -> None:
            if isinstance(event, Usage):
                counted["count"] = event.prompt_tokens

        await self.generate(brief, take)
        return counted

    async def pass_on(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        """For the routes that we lack."""
        passthrough = None

        async def work(data: bytes) -> None:
            nonlocal passthrough
            async with self._screened(data) as screened:
                task = self._dispatcher.submit(passthrough := Passthrough(scope, screened, send))
                try:
                    # The body has been read, so `receive` returns only if the client leaves.
                    await first(asyncio.shield(task), receive())
                finally:
                    self._dispatcher.withdraw(passthrough, task)

        body = body_of(scope, receive, self.settings.max_request_bytes)
        try:
            await service.pass_on(scope["path"], body, scope["state"]["request_id"], work)
        except ApiError as error:
            if not (passthrough and passthrough.begun):  # else the client sees it cut short
                await send_json(send, error.status, error.body(), error.headers())
        except asyncio.CancelledError:  # the client left before its body was whole
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        else:
            if passthrough and passthrough.begun:
                await send({"type": "http.response.body"})

    async def health(self) -> Json:
        upstreams = self._fleet.upstreams
        statuses = {upstream.status for upstream in upstreams}
        return {
            "status": next(s for s in ("ok", "recovering", "starting", "failed") if s in statuses),
            "restarts": self._fleet.restarts,
            "upstreams": [
                {"url": u.engine.url, "status": u.status, "pid": u.engine.pid} for u in upstreams
            ],
        }

    async def model_card(self) -> Json:
        # llama.cpp has the context's length elsewhere.
        context = self._card.get("max_model_len") or (self._card.get("meta") or {}).get("n_ctx")
        return self._card | {"id": self.model_name, "max_model_len": context}

    def describe(self) -> str:
        return "a gateway to " + ", ".join(u.engine.url for u in self._fleet.upstreams)

    @property
    def load(self) -> Load:
        running = sum(len(upstream.seated) for upstream in self._fleet.upstreams)
        waiting = sum(not ticket.background for ticket in self._dispatcher.router.waiting)
        return Load(running=running, waiting=waiting)

    async def render_metrics(self) -> bytes:
        self.metrics.loaded(load := self.load, load)
        return self.metrics.render()

    async def report(
        self, upstream: Upstream, fault: Fault, suspects: Sequence[Ticket]
    ) -> Path | None:
        """One bundle, one count, one log entry and one line of the capture for each fault."""
        engine, when = upstream.engine, time.time()
        failure = Failure(kind=fault.kind, detail=bodies.scrub(fault.detail))
        snapshot = upstream.history.snapshot({ticket.sent for ticket in suspects if ticket.sent})
        model = RemoteModel(str(engine.cards[0]["id"]))
        manifest = server_manifest(self.settings, model, engine.details)

        def write(folder: Path) -> None:
            write_bundle(as_traffic(snapshot, manifest, failure, fault.output), folder)

        signature = "".join(fault.errors[-1:]).partition(":")[0]
        bundle = await self._bundles.write(fault.kind, write, signature)
        self.metrics.faults.labels(fault.kind).inc()
        name = bundle.name if bundle else None
        self.on_fault(Incident(kind=fault.kind, detail=failure.detail, time=when, bundle=name))
        log.error(
            "Engine fault at %s (%s): %s. Requests: %s. Bundle: %s",
            *(engine.url, fault.kind, failure.detail),
            *(", ".join(ticket.id for ticket in suspects) or "none", bundle or "none"),
            extra={"stack": engine.last_lines},
        )
        return bundle

    @contextlib.asynccontextmanager
    async def _screened(self, data: bytes) -> AsyncIterator[bytes]:
        """Routes such as /tokenize and /v1/embeddings take a chat's messages, images and all."""
        if not _OBJECT.match(data):
            yield data
            return
        given = await parse(data)
        refuse_typed({"messages": given.get("messages")}, self._placeholders)
        async with self._media.screened(given, {}, False) as body:
            if body.get("model") in self.settings.served_names:
                body = body | {"model": self._card["id"]}
            yield data if body == given else msgspec.json.encode(body)

    async def _look_for_placeholders(self) -> None:
        for name in dict.fromkeys(filter(None, (self._card.get("root"), self._card["id"]))):
            if (found := await asyncio.to_thread(find_placeholders, str(name), False)) is not None:
                self._placeholders = found
                return
        log.warning(
            "The model's tokenizer is not on this machine, so image placeholders that users type "
            "reach the engine. Name it with --tokenizer."
        )
