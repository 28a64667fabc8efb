"""A request's whole life around any backend, from its bytes to its last token, with no HTTP."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from typing import TypeVar

from vlserve.errors import ApiError, unavailable
from vlserve.journal.capture import CaptureWriter
from vlserve.served import Served
from vlserve.serving.account import Account
from vlserve.serving.backend import Backend
from vlserve.serving.body import Body, BodyReader, parse
from vlserve.serving.events import Delta, Emit, Event, Started, Usage
from vlserve.serving.request import Json, Request
from vlserve.serving.translator import Translator, Translators
from vlserve.serving.uploads import Uploads

log = logging.getLogger(__name__)

T = TypeVar("T")
Write = Callable[[bytes], Awaitable[None]]  # takes whole server-sent events


class Service:
    """Usable at once: until `start` returns, `health` says so and requests get 503."""

    checkpoint: Served  # once started

    def __init__(self, backend: Backend, translators: Translators | None = None) -> None:
        self.backend = backend
        self.settings = backend.settings
        self.downloading = False  # a thread is busy, and cannot be stopped
        self._translators = translators or {}
        self._admission = backend.admission
        self.uploads = Uploads(self._admission, self.settings.max_request_bytes)
        self._capture: CaptureWriter | None = None
        self._ready = self._draining = self._ending = False
        self._reader = BodyReader(self.settings, lambda: self._admission.bytes)
        self._deadlines: set[asyncio.Timeout] = set()

    async def start(self) -> None:
        """Returns when requests can be served, or raises `UsageError`. Call `stop` either way."""
        self.downloading = True
        try:
            self.checkpoint = await self.backend.find_model()
        except Exception:  # a cancelled download goes on in its thread
            self.downloading = False
            raise
        self.downloading = False
        self._capture = CaptureWriter(self.settings, self.checkpoint, self.backend.metrics.registry)
        await self._capture.start()
        self.backend.on_fault = self._capture.fault
        await self.backend.start()
        self._capture.engine_ready(self.backend.details)
        self._ready = True

    async def drain(self) -> None:
        """Refuse new requests, and return when the admitted ones have ended."""
        self._draining = True
        while self._admission.live + self._admission.background:
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        """End every open request with 503, wherever it is, and then the backend."""
        self._draining = self._ending = True
        now = asyncio.get_running_loop().time()
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(now)
        while self._deadlines:
            await asyncio.sleep(0.01)
        await self.backend.stop()
        capture, self._capture = self._capture, None
        if capture is not None:
            await capture.stop()

    async def health(self) -> Json:
        health = await self.backend.health()
        if not self._ready:
            return health | {"status": "starting"}
        draining = self._draining and health["status"] != "failed"
        return health | {"status": "draining"} if draining else health

    async def model_card(self) -> Json:
        self._check_ready()
        return await self.backend.model_card()

    def half_full(self) -> bool:
        """From here on, clients that hold a share and are slow with it lose it."""
        settings, admission = self.settings, self._admission
        return (
            2 * (admission.bytes + self._reader.reading) > settings.max_queued_bytes
            or 2 * admission.live > settings.max_num_seqs + settings.max_queued_requests
        )

    def check_model(self, name: object) -> None:
        served = self.settings.served_names
        if served and name and name not in served:
            listed = ", ".join(map(repr, served))
            message = f"The model {str(name)[:200]!r} does not exist. This server has {listed}."
            raise ApiError(404, "model_not_found", message, "model")

    async def generate(self, request: Request, emit: Emit) -> None:
        """For a caller that has a `Request` already."""
        account = Account(self.backend.metrics, request.id, request.endpoint, quiet=True)

        async def work() -> None:
            self._note_arrival(account, b"")
            with self._place(request.nbytes, request.background):
                await self._generate(account, request, emit)

        await self._accounted(account, work())

    async def complete(
        self, endpoint: str, body: Body, request_id: str, *, background: bool = False
    ) -> Json:
        """The whole reply, even to a body that asks for a stream."""
        with self.translating(endpoint) as translator:
            whole = await self.respond(translator, endpoint, body, request_id, None, background)
        assert whole is not None
        return whole

    @contextmanager
    def translating(self, endpoint: str) -> Iterator[Translator]:
        """A reply's bytes count towards overload until the block ends."""
        translator = self._translators[endpoint](self.backend.model_name)
        try:
            yield translator
        finally:
            self._admission.hold_reply(translator, 0)

    async def respond(
        self,
        translator: Translator,
        endpoint: str,
        body: Body,
        request_id: str,
        write: Write | None,
        background: bool = False,
    ) -> Json | None:
        """The whole reply, or None if the body asked for a stream and `write` has had it."""
        account = Account(
            self.backend.metrics, request_id, endpoint, quiet=background or translator.counts
        )

        async def emit(event: Event) -> None:
            data = translator.add(event)
            if translator.held:
                self._admission.hold_reply(translator, translator.held)
            if data and write:
                await write(data)

        async def work() -> Json | None:
            data = await self._reader.read(body)
            if not translator.counts:
                self._note_arrival(account, data)
            with self._place(nbytes := len(data), background):
                parsed = await parse(data)
                del data
                self.check_model(parsed.get("model"))
                request = await translator.read(parsed, may_stream=write is not None)
                request.id, request.background = request_id, background
                request.nbytes += nbytes
                async with self.uploads.attached(request):
                    if translator.counts:
                        return translator.counted(await self.backend.tokenize(request))
                    await self._generate(account, request, emit)
                return None if translator.streams else await translator.whole()

        return await self._accounted(account, work(), recorded=not translator.counts)

    async def pass_on(
        self, path: str, body: Body, request_id: str, work: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """For a route that only the backend knows: `work` runs under the limits of any other."""

        async def admitted() -> None:
            data = await self._reader.read(body)
            with self._place(len(data), background=False):
                await work(data)

        account = Account(self.backend.metrics, request_id, path, quiet=True)
        await self._accounted(account, admitted(), recorded=False)

    async def _generate(self, account: Account, request: Request, emit: Emit) -> None:
        request.arrival, account.files = account.arrival, request.files
        if account.entry is not None:
            account.entry.restate(request.endpoint, request.body, request.nbytes)

        async def observe(event: Event) -> None:
            if isinstance(event, Delta):
                account.delta(event)
            elif isinstance(event, Started):
                await account.started(event, request.sampling.n)
            elif isinstance(event, Usage):
                account.usage(event)
            await emit(event)

        try:
            await self.backend.generate(request, observe)
        except ApiError:
            account.failed()
            raise

    async def _accounted(self, account: Account, work: Awaitable[T], recorded: bool = True) -> T:
        """However a request ends, it is accounted for here."""
        failure, left = None, False
        try:
            async with self._deadline():
                return await work
        except ApiError as error:
            failure = error
            # Its frames hold the body, in cycles that the collector may not visit for long.
            error.__context__ = error.__cause__ = None
            raise error.with_traceback(None) from None
        except asyncio.CancelledError as cancelled:
            left = True
            raise cancelled.with_traceback(None) from None
        except Exception:
            log.exception("Request %s met a bug in the server.", account.id)
            failure = internal_error()
            raise failure from None
        finally:
            if recorded and account.entry is None:
                self._note_arrival(account, b"")
            account.end(failure, left=left)
            del failure  # this frame joins its traceback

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
                raise unavailable("The server is shutting down.") from None
            message = f"The request was not done in {seconds:g} s, the server's --request-timeout."
            raise ApiError(504, "timeout", message) from None
        finally:
            self._deadlines.discard(deadline)

    def _place(self, nbytes: int, background: bool) -> AbstractContextManager[None]:
        """In the queue, held from before any work on a request until its end."""
        self._check_ready()
        if self._draining or self.backend.given_up.is_set():
            status = "failed" if self.backend.given_up.is_set() else "draining"
            message = f"The server is not taking requests: its status is {status}."
            raise unavailable(message)
        return self._admission.hold(nbytes, background, self.backend.load.waiting)

    def _check_ready(self) -> None:
        if not self._ready:
            raise unavailable("The server is starting.")

    def _note_arrival(self, account: Account, data: bytes) -> None:
        if self._capture is not None:
            account.entry = self._capture.begin(account.id, account.endpoint, data)


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The server met a bug. Its log has the details.")
