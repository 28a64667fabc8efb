"""One request to the model over HTTP, in plain ASGI.

Litestar neither cancels a handler whose client has left, nor lets a stream choose its status after
its first item, so the routes that reach the model hand over to this.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator

import msgspec

from vlserve.errors import ApiError
from vlserve.http.asgi import Receive, Scope, Send, body_of, send_json
from vlserve.serving.request import Json
from vlserve.serving.service import Service
from vlserve.serving.translator import Translator

# Proxies drop a silent stream. The first comment comes late, since it settles the status.
FIRST_COMMENT_SECONDS = 30.0
COMMENT_SECONDS = 15.0
LARGE_REPLY_BYTES = 1 << 20

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def exchange(
    service: Service, endpoint: str, scope: Scope, receive: Receive, send: Send
) -> None:
    with service.translating(endpoint) as translator:
        await _Exchange(service, translator, scope, receive, send).run(endpoint)


class _Exchange:
    def __init__(
        self, service: Service, translator: Translator, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service = service
        self._translator = translator
        self._scope = scope
        self._receive = receive
        self._send = send
        self._read = asyncio.Event()  # the body is whole
        self._writes = 0  # of a stream

    async def run(self, endpoint: str) -> None:
        tasks = asyncio.create_task(self._answer(endpoint)), asyncio.create_task(self._watch())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()

    async def _answer(self, endpoint: str) -> None:
        translator, request_id = self._translator, self._scope["state"]["request_id"]
        try:
            whole = await self._service.respond(
                translator, endpoint, self._body(), request_id, self._write
            )
        except ApiError as error:
            if self._writes:
                return await self._write(await translator.last(error), more=False)
            await send_json(self._send, error.status, translator.error(error), error.headers())
        else:
            if whole is None:
                await self._write(await translator.last(None), more=False)
            elif translator.held < LARGE_REPLY_BYTES:
                await send_json(self._send, 200, whole, {})
            else:
                await self._send_in_slices(whole)

    async def _watch(self) -> None:
        """Keeps a silent stream alive, and returns when the client has left."""
        await self._read.wait()
        patience = FIRST_COMMENT_SECONDS
        while True:
            writes = self._writes
            try:
                async with asyncio.timeout(COMMENT_SECONDS if writes else patience):
                    if (await self._receive())["type"] == "http.disconnect":
                        return
            except TimeoutError:
                if self._translator.streams and self._writes == writes:
                    await self._write(b": waiting\n\n")
                patience = COMMENT_SECONDS

    async def _body(self) -> AsyncIterator[bytes]:
        limit = self._service.settings.max_request_bytes
        async for piece in body_of(self._scope, self._receive, limit):
            yield piece
        self._read.set()

    async def _write(self, events: bytes, more: bool = True) -> None:
        self._writes += 1
        if self._writes == 1:
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": events, "more_body": more})

    async def _send_in_slices(self, whole: Json) -> None:
        """So that a large reply is never in memory twice, and others are served meanwhile."""
        headers = [(b"content-type", b"application/json")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for data in _slices(whole):
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            await asyncio.sleep(0)
        await self._send({"type": "http.response.body"})


def _slices(reply: Json) -> Iterator[bytes]:
    """Its JSON, with each item of its lists apart."""
    for number, (name, value) in enumerate(reply.items()):
        key = (b"," if number else b"{") + msgspec.json.encode(name) + b":"
        if value and isinstance(value, list):
            for index, item in enumerate(value):
                yield b"," if index else key + b"["
                yield msgspec.json.encode(item)
            yield b"]"
        else:
            yield key + msgspec.json.encode(value)
    yield b"}"
