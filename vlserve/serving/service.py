"""A request's whole life, from its bytes to its last token, with no HTTP in it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.journal.capture import CaptureWriter, Entry
from vlserve.journal.flight import FlightRecorder
from vlserve.metrics import Metrics
from vlserve.protocols.openai.schema import TOKENIZE, Json
from vlserve.serving.backend import Emit
from vlserve.serving.body import Body, BodyReader, parse
from vlserve.serving.prepare import Preparer
from vlserve.serving.reply import Reply
from vlserve.spec import Checkpoint
from vlserve.supervisor.generation import Generation, Origin
from vlserve.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclass
class _Request:
    id: str
    endpoint: str
    background: bool = False
    arrival: float = field(default_factory=time.monotonic)
    files: dict[str, bytes] = field(default_factory=dict)  # its images and videos, by URL
    entry: Entry | None = None
    reply: Reply | None = None


class Service:
    """Usable at once: until `start` returns, `health` says so and requests get 503."""

    checkpoint: Checkpoint
    supervisor: Supervisor
    _preparer: Preparer

    def __init__(self, settings: Settings, checkpoint: Checkpoint | None = None) -> None:
        """With no checkpoint given, `start` finds or downloads it."""
        self.settings = settings
        self.model_name = settings.served_model_name or settings.model
        self.metrics = Metrics(self.model_name)
        self.created = int(time.time())
        self.downloading = False
        self._given = checkpoint
        self._capture: CaptureWriter | None = None  # set once all the parts exist
        self._ready = False
        self._ending = False
        self._reader = BodyReader(settings, self._held_bytes)
        self._deadlines: set[asyncio.Timeout] = set()

    async def start(self) -> None:
        """Returns when requests can be served, or raises `UsageError`. Call `stop` either way."""
        settings = self.settings
        self.downloading = True
        try:
            checkpoint = self.checkpoint = self._given or await asyncio.to_thread(
                load_checkpoint, settings.model, settings.revision
            )
        except Exception:  # a cancelled download goes on in its thread
            self.downloading = False
            raise
        self.downloading = False
        self._preparer = await asyncio.to_thread(
            Preparer, settings, checkpoint, lambda kind: self.metrics.faults.labels(kind).inc()
        )
        recorder = FlightRecorder(settings, checkpoint)
        self.supervisor = Supervisor(settings, checkpoint, self.metrics, recorder)
        self._capture = CaptureWriter(settings, checkpoint, self.metrics.registry)
        await self._capture.start()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.supervisor.start())
                group.create_task(self._preparer.start())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._preparer.fit(self.supervisor.capacity)
        self._capture.engine_ready(self.supervisor.capacity.details)
        self._ready = True

    async def stop(self) -> None:
        """End every open request with 503, wherever it is, and then the engine."""
        self._ending = True
        now = asyncio.get_running_loop().time()
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(now)
        while self._deadlines:
            await asyncio.sleep(0.01)
        capture, self._capture = self._capture, None
        if capture is not None:
            await self.supervisor.stop()
            await self._preparer.close()
            await capture.stop()

    async def health(self) -> Json:
        if not self._ready:
            return {"status": "starting", "engine_pid": None, "restarts": 0}
        return self.supervisor.health()

    async def render_metrics(self) -> bytes:
        return self.metrics.render()

    async def model_card(self) -> Json:
        self._check_ready()
        return {
            "id": self.model_name,
            "object": "model",
            "created": self.created,
            "owned_by": "vlserve",
            "root": self.settings.model,
            "max_model_len": self._preparer.max_model_len,
        }

    async def complete(
        self, endpoint: str, body: Body, request_id: str, *, background: bool = False
    ) -> Json:
        """The whole reply, even to a body that asks for a stream."""
        whole = await self._answer(_Request(request_id, endpoint, background), body, None)
        assert whole is not None
        return whole

    async def respond(self, endpoint: str, body: Body, request_id: str, emit: Emit) -> Json | None:
        return await self._answer(_Request(request_id, endpoint), body, emit)

    async def _answer(self, request: _Request, body: Body, emit: Emit | None) -> Json | None:
        """However a request ends, it is accounted for here."""
        try:
            async with self._deadline():
                whole = await self._admit(request, body, emit)
        except ApiError as error:
            self._note_end(request, error)
            # Its frames hold the body, in cycles that the collector may not visit for long.
            error.__context__ = error.__cause__ = None
            raise error.with_traceback(None) from None
        except asyncio.CancelledError as cancelled:
            self._note_end(request, left=True)
            raise cancelled.with_traceback(None) from None
        except Exception:
            log.exception("Request %s met a bug in the server.", request.id)
            self._note_end(request, internal_error())
            raise internal_error() from None
        else:
            self._note_end(request)
            return whole
        finally:
            request.reply = None  # this frame joins the traceback, and a generation holds the error
            request.files = {}

    async def _admit(self, request: _Request, body: Body, emit: Emit | None) -> Json | None:
        data = await self._reader.read(body)
        self._note_arrival(request, data)
        self._check_ready()
        with self.supervisor.admit(len(data), background=request.background):
            parsed = await parse(data)
            del data
            if request.endpoint == TOKENIZE:
                return await self._preparer.tokenize(parsed)
            return await self._generate(request, parsed, emit)

    async def _generate(self, request: _Request, body: Json, emit: Emit | None) -> Json | None:
        background, files = request.background, request.files
        job = await self._preparer.prepare(request.endpoint, body, files, background)
        assert request.entry is not None
        await request.entry.admit(job.seed, files)
        emit = emit if job.request.stream else None
        tokenizer = self._preparer.tokenizer
        reply = request.reply = Reply(job, tokenizer, self.model_name, request.entry, emit)
        seeded = {**body, "seed": job.seed}
        origin = Origin(request.id, request.endpoint, seeded, files, request.arrival)
        submit = self.supervisor.submit
        generations: list[Generation] = []
        try:
            for draw in job.draws:
                generations.append(submit(origin, draw.prompt, draw.params, background=background))
            await reply.follow(generations)
        finally:
            for generation in generations:
                generation.cancel()
        return None if emit else await reply.whole()

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        seconds = self.settings.request_timeout
        deadline = asyncio.timeout(0 if self._ending else seconds)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            if self._ending:
                raise ApiError(503, "unavailable", "The server is shutting down.") from None
            message = f"The request was not done in {seconds:g} s, the server's --request-timeout."
            raise ApiError(504, "timeout", message) from None
        finally:
            self._deadlines.discard(deadline)

    def _held_bytes(self) -> int:
        return self.supervisor.queued_bytes if self._ready else 0

    def _check_ready(self) -> None:
        if not self._ready:
            raise ApiError(503, "unavailable", "The server is starting.")

    def _note_arrival(self, request: _Request, data: bytes) -> None:
        if self._capture is not None and request.endpoint != TOKENIZE:
            request.entry = self._capture.begin(request.id, request.endpoint, data)

    def _note_end(
        self, request: _Request, error: ApiError | None = None, *, left: bool = False
    ) -> None:
        reply = request.reply
        if request.entry is None:
            self._note_arrival(request, b"")
        if request.entry is not None:
            request.entry.end(
                error,
                left=left,
                media=request.files,
                prompt_tokens=reply.prompt_tokens if reply else None,
                cached_tokens=reply.cached_tokens if reply else None,
            )
        # An error's message may quote the request, so it stays out of the log.
        outcome = f"{error.status} {error.code}" if error else "client left" if left else "200"
        if reply and reply.first_token:
            wait = reply.first_token - request.arrival
            outcome += f", {reply.prompt_tokens} tokens in ({reply.cached_tokens} cached)"
            outcome += f", {reply.completion_tokens} out, first in {wait:.2f} s"
        quiet = request.background or request.endpoint == TOKENIZE
        level = logging.DEBUG if quiet else logging.INFO
        elapsed = time.monotonic() - request.arrival
        log.log(level, "%s %s: %s, done in %.2f s", request.endpoint, request.id, outcome, elapsed)


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The server met a bug. Its log has the details.")
