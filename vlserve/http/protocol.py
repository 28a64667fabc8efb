"""uvicorn's HTTP/1.1, with a bound on all that a connection can hold.

This leans on the inside of uvicorn's class, so pyproject.toml admits only versions that have run.
"""

import asyncio
import contextlib
import os
import socket
from collections import deque
from http import HTTPStatus
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from vlserve.errors import ApiError
from vlserve.http.connections import Connections, Pace

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 32

_HEAD_TOO_LARGE = f"The request's line and headers are over {MAX_HEAD_BYTES} bytes, the limit."


class Http(HttpToolsProtocol):
    def __init__(self, table: Connections, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._table = table
        self._open: deque[RequestResponseCycle] = deque()  # the first is being answered
        self._pace = Pace()
        self._in_head = self._gone = False
        self._framing = 0  # bytes since the last of a body, or the end of a head
        self._body = 0
        self.unsent = 0

    @property
    def lag(self) -> float:
        return self._pace.lag

    def tick(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._pace.moved += max(0, self.unsent - unsent)
        self.unsent = unsent
        uploading = bool(self._open) and self._open[0].more_body and not self.flow.read_paused
        self._pace.tick(waiting=uploading or unsent > 0, held=unsent or self._body)
        if self._pace.stalled:
            self.drop("The rest of the body did not come.")
        else:
            self._rest_if_done()

    def drop(self, reason: str) -> None:
        if self._in_head or self._open:
            self._refuse(ApiError(408, "request_stalled", reason))
        else:
            self._abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._table.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Java's `HttpClient` sends `Upgrade: h2c` by default, and httptools then skips the body.

        Such a request is parsed again without that header, which declines the offer.
        """
        self._framing += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError as error:
                cause = error.__context__  # what a callback raised
                malformed = ApiError(400, "invalid_http", "Invalid HTTP request received.")
                return self._refuse(cause if isinstance(cause, ApiError) else malformed)
            except httptools.HttpParserUpgrade as offer:
                if self.parser.get_method() == b"CONNECT":  # an offer with no header to take out
                    return self._refuse(ApiError(400, "invalid_http", "This is not a proxy."))
                data = self._head_without_offer() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
        if self._framing > MAX_HEAD_BYTES:
            self._refuse(ApiError(431, "request_too_large", _HEAD_TOO_LARGE))

    def resume_writing(self) -> None:
        self._pace.moved += HIGH_WATER_LIMIT
        super().resume_writing()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._rest_if_done()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(n) + len(v) + 4 for n, v in self.headers) > MAX_HEAD_BYTES:
            raise ApiError(431, "request_too_large", _HEAD_TOO_LARGE)
        if len(self._open) == MAX_PIPELINED or self._gone:
            raise ApiError(429, "overloaded", f"Over {MAX_PIPELINED} requests are pipelined.")
        if self.parser.should_upgrade():
            return
        if not self._open:
            self._pace = Pace()
        self._in_head, self._framing, self._body = False, 0, 0
        super().on_headers_complete()
        self._open.append(self.cycle)
        self.scope["state"]["crowded"] = not self._table.busy(self)

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        self._body += len(body)
        self._pace.moved += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._open.popleft()
        super().on_response_complete()
        self._rest_if_done()

    def timeout_keep_alive_handler(self) -> None:
        """The table keeps this time: uvicorn's stops for good at any byte that comes."""

    def _rest_if_done(self) -> None:
        if not (self._open or self._gone or self.flow.write_paused):
            (self._table.opening if self._in_head else self._table.idle)(self)

    def _refuse(self, error: ApiError) -> None:
        """End the connection, with a reply unless another is under way."""
        answering = len(self._open) > 1 or (self._open and self._open[0].response_started)
        if answering or self.transport.get_write_buffer_size():
            return self._abort()
        body = msgspec.json.encode(error.body())
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
            "connection: close\r\n\r\n"
        )
        self._abort(head.encode() + body)

    def _abort(self, last_words: bytes = b"") -> None:
        """On the socket itself: a closing transport waits for a client that may never read."""
        self._forget()
        descriptor = self.transport.get_extra_info("socket").fileno()
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as sock:
            with contextlib.suppress(BlockingIOError):
                sock.send(last_words)
            sock.shutdown(socket.SHUT_RDWR)
        self.transport.abort()

    def _forget(self) -> None:
        """uvicorn tells only the last of several pipelined requests that their client has gone."""
        self._gone = True
        self._table.remove(self)
        for cycle in self._open:
            cycle.disconnected = True
            cycle.message_event.set()

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        kept = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *kept, b"", b""])
