"""One request to the model over HTTP, in plain ASGI.

Litestar neither cancels a handler whose client has left, nor lets a stream choose its status after
its first item, so the routes that reach the model hand over to this.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from typing import Any

import msgspec

from vlserve.errors import ApiError
from vlserve.serving.backend import Backend
from vlserve.serving.body import too_large
from vlserve.serving.reply import event

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

# A client that sends nothing of its body for this long, or takes nothing of its reply, is dropped.
STALL_SECONDS = 60.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def send_json(send: Send, status: int, content: object, headers: Mapping[str, str]) -> None:
    body = msgspec.json.encode(content)
    every = {"content-type": "application/json", "content-length": str(len(body)), **headers}
    pairs = [(name.encode(), value.encode()) for name, value in every.items()]
    await send({"type": "http.response.start", "status": status, "headers": pairs})
    await send({"type": "http.response.body", "body": body})


async def exchange(
    backend: Backend, endpoint: str, scope: Scope, receive: Receive, send: Send
) -> None:
    await _Exchange(backend, endpoint, scope, receive, send).run()


class _Exchange:
    def __init__(
        self, backend: Backend, endpoint: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._backend = backend
        self._endpoint = endpoint
        self._scope = scope
        self._receive = receive
        self._send = send
        self._read = asyncio.Event()  # the body is whole, or the client has gone
        self._gone = False
        self._streaming = False
        self._begun = self._sent = 0  # writes; they differ while the client is not reading

    async def run(self) -> None:
        tasks = asyncio.create_task(self._answer()), asyncio.create_task(self._watch())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()

    async def _answer(self) -> None:
        request_id = self._scope["state"]["request_id"]
        last = b"data: [DONE]\n\n"
        try:
            whole = await self._backend.respond(
                self._endpoint, self._body(), request_id, self._emit
            )
            if whole is not None:
                return await send_json(self._send, 200, whole, {})
        except ApiError as error:
            if not self._streaming:
                return await send_json(self._send, error.status, error.body(), error.headers())
            last = event(error.body()) + last
        await self._emit(last, more=False)

    async def _watch(self) -> None:
        """Returns when the client has left, or has stopped reading."""
        await self._read.wait()
        while not self._gone:
            waiting, sent = self._begun > self._sent, self._sent
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STALL_SECONDS):
                    self._gone = (await self._receive())["type"] == "http.disconnect"
            if waiting and sent == self._sent:
                return

    async def _body(self) -> AsyncIterator[bytes]:
        headers = dict(self._scope["headers"])
        limit = self._backend.settings.max_request_bytes
        declared = headers.get(b"content-length", b"")
        if declared.isdigit() and float(declared) > limit:
            raise too_large(limit)
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "Send the body without compression.")
        while not self._read.is_set():
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    message = await self._receive()
            except TimeoutError:
                stalled = f"Nothing more of the body came for {STALL_SECONDS:g} s."
                raise ApiError(408, "request_stalled", stalled) from None
            if not message.get("more_body"):
                self._read.set()
            if message["type"] == "http.disconnect":
                self._gone = True
                raise asyncio.CancelledError
            yield message.get("body", b"")

    async def _emit(self, events: bytes, more: bool = True) -> None:
        self._begun += 1
        try:
            if not self._streaming:
                self._streaming = True
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await self._send(start)
            await self._send({"type": "http.response.body", "body": events, "more_body": more})
        finally:
            self._sent += 1
