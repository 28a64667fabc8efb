"""The client for OpenAI-compatible servers that bench, validate and replay share.

Whatever a server does (refuse, hang, cut a stream, answer nonsense), `Client.send` returns a
`Reply` that says so within the deadline.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import httpx
import msgspec

from vlserve.errors import UsageError
from vlserve.gateway.address import Address
from vlserve.gateway.sse import EventParser
from vlserve.logs import printable

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# What reading a reply of the wrong shape raises.
_MALFORMED = (ValueError, TypeError, AttributeError, RecursionError, msgspec.DecodeError)

Outcome = Literal[
    "ok",
    "error",  # an HTTP error status, or an error event in a stream
    "broken",  # the connection failed, or the reply is not what the API promises
    "timeout",
    "left",  # the client hung up, as it was asked to
]


@dataclass
class Choice:
    """One answer; for a stream, its chunks joined. Lists are empty unless the server sent them."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # in the chat API's shape
    tool_calls: dict[int, dict[str, str]] = field(default_factory=dict)  # name and arguments

    def add(self, part: dict[str, Any]) -> bool:
        """Joins a chunk's or a whole reply's choice to this one. True if it held any output."""
        message = part.get("delta") or part.get("message") or {}
        text = message.get("content") or part.get("text") or ""
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        calls = message.get("tool_calls") or ()
        ids = part.get("token_ids") or ()
        self.text += text
        self.reasoning += reasoning
        self.token_ids += ids
        self.finish_reason = part.get("finish_reason") or self.finish_reason
        if logprobs := part.get("logprobs"):
            self.logprobs += logprobs.get("content") or _from_completion_logprobs(logprobs)
        for position, call in enumerate(calls):
            index = position if call.get("index") is None else int(call["index"])
            joined = self.tool_calls.setdefault(index, {"name": "", "arguments": ""})
            for key in joined:
                joined[key] += (call.get("function") or {}).get(key) or ""
        return bool(text or reasoning or calls or ids)


def _from_completion_logprobs(logprobs: dict[str, Any]) -> list[dict[str, Any]]:
    pairs = zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=False)
    return [{"token": token, "logprob": value} for token, value in pairs]


@dataclass
class Reply:
    """What came back. `times` and `elapsed` are seconds after `started`, on the monotonic clock."""

    started: float = field(default_factory=time.monotonic)
    outcome: Outcome = "ok"
    problem: str = ""  # one line that explains any outcome but "ok"
    status: int = 0  # 0: no response began
    headers: Mapping[str, str] = field(default_factory=dict)
    content: bytes = b""  # the body, unless it was a stream
    body: Any = None  # the same as JSON, if it is JSON
    error: dict[str, Any] = field(default_factory=dict)  # the server's error object
    choices: dict[int, Choice] = field(default_factory=dict)
    usage: dict[str, Any] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)  # of Responses and Messages
    streamed: bool = False
    done: bool = False  # the stream ended with [DONE]
    times: list[float] = field(default_factory=list)  # of each chunk that held output
    elapsed: float = 0.0

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"

    @property
    def choice(self) -> Choice:
        return self.choices.get(0) or Choice()

    @property
    def first_token(self) -> float | None:
        return self.times[0] if self.times else None

    @property
    def received(self) -> int:
        """The tokens so far. Where the server sends no ids, each chunk counts as one."""
        return sum(len(choice.token_ids) for choice in self.choices.values()) or len(self.times)

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.get("prompt_tokens_details")
        return details.get("cached_tokens") if isinstance(details, dict) else None

    def fail(self, outcome: Outcome, problem: str) -> None:
        """The first cause is the one that is kept."""
        if self.ok:
            self.outcome, self.problem = outcome, printable(" ".join(problem.split())[:500])

    def take(self, event: dict[str, Any]) -> bool:
        """Adds a chunk or a whole answer. True if it held any output."""
        if "type" in event:
            self.events.append(event)
        if event.get("error"):
            self.take_error(event, "error event")
        if usage := event.get("usage"):
            self.usage = dict(usage)
        held = False
        for part in event.get("choices") or ():
            index = int(part.get("index") or 0)
            if index not in self.choices:
                self.choices[index] = Choice()
            held |= self.choices[index].add(part)
        return held

    def take_event(self, data: bytes) -> bool:
        """Adds one event of a stream. True if it held any output."""
        if data == b"[DONE]":
            self.done = True
            return False
        try:
            return self.take(msgspec.json.decode(data))
        except _MALFORMED:
            self.fail("broken", f"malformed event: {data[:200]!r}")
            return False

    def require_finished(self) -> None:
        if not self.choices:
            self.fail("broken", f"the reply holds no choices: {self.content[:200]!r}")
        elif not all(choice.finish_reason for choice in self.choices.values()):
            self.fail("broken", "the reply ended without a finish reason")

    def take_error(self, body: Any, where: str) -> None:
        error = body.get("error", body) if isinstance(body, dict) else None
        self.error = error if isinstance(error, dict) else {}
        message = self.error.get("message") or error or self.content[:300].decode(errors="replace")
        self.fail("error", f"{where}: {message}")


class Client:
    """One server. `async with` raises `UsageError` unless it answers, and settles `model`."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        model: str | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        address = Address.parse(url, api_key)
        self.url = address.url
        self.model = model or ""
        self.cards: list[dict[str, Any]] = []  # the entries of /v1/models
        self.card: dict[str, Any] = {}  # the model's own, if it has one
        self._http = httpx.AsyncClient(
            headers=address.credentials,
            timeout=None,
            transport=transport,
            # A kept connection that the server closes just then would count as its failure.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not address.is_local,
        )

    async def __aenter__(self) -> Self:
        try:
            await self._find_model()
        except BaseException:
            await self._http.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def _find_model(self) -> None:
        reply = await self.send("/v1/models", deadline=30)
        if not reply.status:
            raise UsageError(f"cannot reach {self.url}: {reply.problem}")
        if reply.status in (401, 403):
            raise UsageError(f"{self.url} wants a valid --api-key ({reply.problem})")
        listed = reply.body.get("data") if isinstance(reply.body, dict) else None
        self.cards = [c for c in listed if isinstance(c, dict)] if isinstance(listed, list) else []
        self.card = next((c for c in self.cards if self.model in ("", c.get("id"))), {})
        self.model = self.model or str(self.card.get("id", ""))
        if not self.model:
            why = reply.problem or "the list is empty"
            raise UsageError(f"{self.url}/v1/models names no model ({why}); pass --model")

    async def send(
        self,
        path: str,
        body: Mapping[str, Any] | bytes | None = None,
        *,
        deadline: float,
        method: str | None = None,
        headers: Mapping[str, str] | None = None,
        leave_after: float | None = None,
        on_output: Callable[[Reply], bool | None] | None = None,
    ) -> Reply:
        """POSTs `body` as it is (no model is filled in), or GETs if there is none.

        `headers` replaces the default, a JSON content type. The client hangs up after
        `leave_after` seconds, or when `on_output`, called at each chunk of output, returns true.
        """
        content = body if body is None or isinstance(body, bytes) else _encode(body)
        if headers is None and content is not None:
            headers = {"content-type": "application/json"}
        method = method or ("GET" if content is None else "POST")
        leaving = leave_after is not None and leave_after < deadline
        reply = Reply()
        try:
            async with (
                asyncio.timeout(leave_after if leaving else deadline),
                self._http.stream(method, self.url + path, content=content, headers=headers) as r,
            ):
                await _read(r, reply, on_output)
            if path in (CHAT, COMPLETIONS):
                reply.require_finished()
        except TimeoutError:
            if leaving:
                reply.fail("left", "the client left")
            else:
                reply.fail("timeout", f"no end within {deadline:.3g} s")
        except (httpx.HTTPError, OSError) as error:
            reply.fail("broken", f"{type(error).__name__}: {error}".rstrip(": "))
        reply.elapsed = time.monotonic() - reply.started
        return reply

    @contextlib.asynccontextmanager
    async def unread(self, path: str, body: Mapping[str, Any]) -> AsyncIterator[None]:
        """Holds a request open for the length of the block, and never reads its answer."""

        async def hold() -> None:
            async with self._http.stream("POST", self.url + path, json=body):
                await asyncio.Event().wait()

        task = asyncio.create_task(hold())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


def _encode(body: Mapping[str, Any]) -> bytes:
    """Unlike msgspec, `json` can write a lone surrogate, which recorded traffic may hold."""
    return json.dumps(body, separators=(",", ":")).encode()


async def _read(
    response: httpx.Response, reply: Reply, on_output: Callable[[Reply], bool | None] | None
) -> None:
    reply.status, reply.headers = response.status_code, response.headers
    kind = response.headers.get("content-type", "")
    reply.streamed = response.is_success and kind.startswith("text/event-stream")
    if not reply.streamed:
        _take_whole(reply, await response.aread())
        return
    parser = EventParser()
    async for piece in response.aiter_bytes():
        now = time.monotonic() - reply.started
        for data in parser.feed(piece):
            if reply.take_event(data):
                reply.times.append(now)
                if on_output and on_output(reply):
                    reply.fail("left", "the client left")
                    return
    for data in parser.feed(b"\n\n"):
        reply.take_event(data)


def _take_whole(reply: Reply, content: bytes) -> None:
    reply.content = content
    with contextlib.suppress(*_MALFORMED):
        reply.body = msgspec.json.decode(content)
    if not 200 <= reply.status < 300:
        reply.take_error(reply.body, f"HTTP {reply.status}")
    elif isinstance(reply.body, dict):
        try:
            reply.take(reply.body)
        except _MALFORMED:
            reply.fail("broken", f"malformed reply: {content[:200]!r}")
