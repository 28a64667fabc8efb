"""Sends a chat or a completion to an engine, and after a fault continues it where it stopped."""

import io
from collections.abc import Sequence
from functools import cached_property

import httpx
import msgspec

from vlserve.errors import ApiError, unavailable
from vlserve.gateway import chunks, continuation
from vlserve.gateway.client import JSON_TYPE, Broken, decode, refusal
from vlserve.gateway.engine import Engine
from vlserve.gateway.outbox import Outbox, size_of
from vlserve.gateway.sse import EventParser
from vlserve.gateway.ticket import Ticket, Upstream
from vlserve.gateway.watchdog import MAX_PATIENCE, Flight, patience_for, streams_alike
from vlserve.serving.detokenize import StopStrings
from vlserve.serving.events import Delta, Usage
from vlserve.serving.request import Chat, Json, Prompts, Request
from vlserve.supervisor.blame import Site

# An engine works a little ahead of what has reached us.
SITE_TOKENS = 8
# Fields that may differ when a client sends the same request again.
INCIDENTAL = ("model", "seed", "stream", "stream_options", "user", "metadata", "request_id", "rid")


class Relay(Ticket):
    def __init__(
        self, request: Request, body: Json, placeholders: Sequence[str], outbox: Outbox
    ) -> None:
        """`body` is the request's, with its media checked."""
        super().__init__(request.id, request.background)
        prompts = len(request.input.prompts) if isinstance(request.input, Prompts) else 1
        self.choices = prompts * request.sampling.n
        self._outbox = outbox
        self._request = request
        self._body = body | _as_checked(request)
        self._placeholders = placeholders
        self._delivered = continuation.Delivered()
        self._stops: StopStrings | None = None  # set if they are ours to apply
        # These start anew with each attempt.
        self._resumed_at = 0
        self._held: list[Delta] = []  # a whole reply waits until nothing can make it start over
        self._finished: set[int] = set()  # choices that the engine has ended
        self._usage: Usage | None = None
        self._echo = ""

    def flight(self, engine: Engine) -> Flight:
        request = self._request
        patience = patience_for(self._body)
        if not self._streams_on(engine) and engine.counters is None:
            patience = MAX_PATIENCE  # nothing shows until the answer is whole
        # A parser may hold back a whole tool call, or all of the reasoning.
        stall = MAX_PATIENCE if request.tools or not request.reasoning.include else 1.0
        if self.stalls and request.stream:  # it may stall again before its first token
            return Flight(self, patience, max(stall, patience), begun=True)
        return Flight(self, patience, stall)

    def site(self) -> Site:
        streamed = self._request.stream
        return (self.position, self.position + SITE_TOKENS) if streamed else super().site()

    def fingerprint(self) -> bytes:
        return self._fingerprint

    def obstacle(self) -> str | None:
        delivered = self._delivered
        if not delivered or len(delivered.finished) == self.choices:
            return None
        what = continuation.obstacle(self._request, self.choices, delivered, self._placeholders)
        return what and f"a stream with {what} cannot be continued faithfully"

    async def attempt(self, upstream: Upstream, flight: Flight) -> None:
        if not self._delivered:
            self.position, self._stops = 0, self._own_stops(upstream.engine)
        self._resumed_at, self._held, self._finished, self._usage = self.position, [], set(), None
        if self.position and not self._delivered.prompt_tokens:
            await self._count_prompt(upstream)
        limit = self._request.sampling.max_tokens
        if limit and self.position >= limit and not self._delivered.finished:
            self._deliver(Delta(0, finish="length"))
        if len(self._delivered.finished) < self.choices:
            try:
                await self._ask(upstream, flight)
            finally:
                self._outbox.release()
        self._conclude()

    async def _count_prompt(self, upstream: Upstream) -> None:
        """For an engine that tells its usage only at the end: a continued prompt is longer."""
        engine, endpoint = upstream.engine, self._request.endpoint
        body = for_one_token(self._with_model(engine))
        _, usage = chunks.read(decode(await engine.client.ask(endpoint, body)), body)
        self._delivered.prompt_tokens = usage.prompt_tokens if usage else 0

    async def _ask(self, upstream: Upstream, flight: Flight) -> None:
        engine, endpoint = upstream.engine, self._request.endpoint
        if self.position and isinstance(self._request.input, Chat) and not await engine.continues():
            message = "The engine failed, and it cannot continue an answer. Send the request again."
            raise unavailable(message)
        body = msgspec.json.encode(self._body_for(engine))
        self.sent = upstream.history.begin(self.id, endpoint, body)
        # vLLM makes this its own key for the request, so it is never the same twice.
        headers = {**JSON_TYPE, "x-request-id": f"{self.id}-{flight.number}"}
        async with engine.client.open("POST", endpoint, body, headers) as response:
            if not response.is_success:
                raise self._explained(refusal(response.status_code, await response.aread()))
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                await self._read_stream(response, engine, flight)
            else:
                self._receive(await self._read_whole(response), engine, flight)
        if len(self._finished | self._delivered.finished) < self.choices:
            raise Broken("its answer ended without a finish reason")

    async def _read_whole(self, response: httpx.Response) -> bytes:
        with io.BytesIO() as whole:
            async for piece in response.aiter_bytes():
                self._outbox.hold(whole.write(piece))
            self._outbox.release()  # its deltas are counted in its place
            return whole.getvalue()

    async def _read_stream(self, response: httpx.Response, engine: Engine, flight: Flight) -> None:
        """Half an event is no event, so nothing of it reaches the client."""
        parser = EventParser()
        async for piece in response.stream:  # type: ignore[union-attr]
            for data in parser.feed(piece):
                if data == b"[DONE]":
                    return
                self._receive(data, engine, flight)
                if self._stops and self._stops.found:
                    return  # hanging up stops the engine

    def _receive(self, data: bytes, engine: Engine, flight: Flight) -> None:
        reply = decode(data)
        if reply.get("error") or reply.get("object") == "error":
            raise self._explained(refusal(None, data))
        deltas, usage = chunks.read(reply, self._body, continued=bool(self._resumed_at))
        if any(delta.finish in ("abort", "error") for delta in deltas):
            raise ApiError(500, "upstream_error", "The engine gave up on this request.")
        # Some engines name a choice again after its end, as in the chunk with the usage.
        deltas = [delta for delta in deltas if delta.index not in self._finished]
        self._finished.update(delta.index for delta in deltas if delta.finish)
        generated = sum(map(_tokens, deltas))
        if usage is not None:
            self._usage = usage
            if self._request.stream and self.choices == 1:
                generated = max(0, self._resumed_at + usage.completion_tokens - self.position)
            if not self._resumed_at:
                self._delivered.prompt_tokens = usage.prompt_tokens
        if generated or any(delta.finish for delta in deltas):
            engine.watchdog.heard(flight)
            if self.sent is not None and self.sent.first_token is None:
                self.sent.first_token = self.sent.age
        if not self._request.stream:
            self._held += deltas
            self._outbox.hold(sum(map(size_of, deltas)))
            return
        self.position += generated
        for delta in deltas:
            self._deliver(delta)
        self.on_progress()

    def _deliver(self, delta: Delta) -> None:
        if self._echo and delta.text:
            delta.text, self._echo = delta.text.removeprefix(self._echo), ""
        self._delivered.add(delta)
        if stops := self._stops:
            delta.text = stops.feed(delta.text)
            if stops.found:
                delta.finish, delta.stop = "stop", stops.found
            elif delta.finish:
                delta.text += stops.flush()
        if delta.finish:
            self._delivered.finished.add(delta.index)
        self._emit(delta)

    def _emit(self, delta: Delta) -> None:
        if not self._request.reasoning.include:  # only vLLM knows the field
            delta.reasoning = ""
        if _tokens(delta) or delta.finish or (not self._resumed_at and chunks.adds(delta.extra)):
            self._outbox.put(delta, size_of(delta) if self._request.stream else 0)

    def _conclude(self) -> None:
        """Emits the usage. The engine counts tokens from before a fault as prompt; we do not."""
        for delta in self._held:
            self._emit(delta)
        usage, before = self._usage or Usage(), self._resumed_at
        if self.sent is not None and self._usage is not None:
            self.sent.prompt_tokens = usage.prompt_tokens
            self.sent.completion_tokens = usage.completion_tokens
        generated = self.position or sum(map(_tokens, self._held))
        usage.completion_tokens = before + usage.completion_tokens if self._usage else generated
        if before:
            usage.prompt_tokens = self._delivered.prompt_tokens
            usage.cached_tokens = min(usage.cached_tokens, usage.prompt_tokens)
            usage.extra = None  # its details are of the last attempt alone
        self._outbox.put(usage)

    def _body_for(self, engine: Engine) -> Json:
        body, quirks = self._with_model(engine), engine.quirks
        if self.position:
            text = self._delivered.text
            body, given = continuation.continued(self._request, body, text, self.position)
            # An echo comes in one piece, so a text of one token could not be told from a repeat.
            self._echo = given if quirks.echoes and self.position > 1 else ""
        if self._stops:
            del body["stop"]
        options = body.pop("stream_options", None) or {}
        if self._streams_on(engine):
            options = options | {"include_usage": True, **quirks.stream_options}
            body |= {"stream": True, "stream_options": options, **quirks.fields}
        elif "stream" in body:
            body["stream"] = False
        return body

    def _with_model(self, engine: Engine) -> Json:
        return self._body | {"model": engine.model_for(self._body.get("model"))}

    def _streams_on(self, engine: Engine) -> bool:
        """An engine that shows no counters can show its progress only in a stream."""
        if self._request.stream or engine.counters is not None:
            return self._request.stream
        return streams_alike(self._body) and not (
            engine.quirks.loses_tail and self._body.get("stop")
        )

    def _own_stops(self, engine: Engine) -> StopStrings | None:
        request, sampling = self._request, self._request.sampling
        simple = request.stream and self.choices == 1 and not request.tools
        if not (sampling.stop and simple and engine.quirks.loses_tail):
            return None
        return StopStrings(sampling.stop_strings, sampling.include_stop_str_in_output)

    def _explained(self, error: ApiError) -> ApiError:
        if not self._resumed_at or error.status >= 500:
            return error
        message = f"The engine failed, and refused to continue the answer: {error.message}"
        return unavailable(message)

    @cached_property
    def _fingerprint(self) -> bytes:
        """Python's hash is keyed for each process, and takes a fraction of SHA-256's time."""
        work = {name: value for name, value in self._body.items() if name not in INCIDENTAL}
        return hash(msgspec.json.encode(work, order="sorted")).to_bytes(8, signed=True)


def for_one_token(body: Json) -> Json:
    """A body whose reply gives the prompt's length. Engines share no route for counting."""
    dropped = (*continuation.LIMITS, "stream", "stream_options")
    return {k: v for k, v in body.items() if k not in dropped} | {"max_tokens": 1}


def _tokens(delta: Delta) -> int:
    """How many it holds. Without ids or scores to count, a chunk is taken for one token."""
    said = delta.text or delta.reasoning or delta.calls
    return len(delta.tokens) or len(delta.scores) or int(bool(said))


def _as_checked(request: Request) -> Json:
    """Numbers and switches that came as strings, which an engine may refuse or ignore."""
    fields = {k: getattr(request.sampling, k, v) for k, v in request.body.items() if type(v) is str}
    return {name: value for name, value in fields.items() if isinstance(value, int | float)}
