"""An httpx transport that takes little CPU for each chunk of a stream.

A gateway or a benchmark often shares its cores with the server, so what it spends on a token is
taken from the server. This has no proxies, and parses with httptools. It has no pool either: with a
connection for each request, one that breaks is news of the server, and never a stale one.
"""

import asyncio
import functools
from collections.abc import AsyncIterator

import httptools
import httpx

_tls_context = functools.cache(httpx.create_ssl_context)


class LeanTransport(httpx.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        tls = _tls_context() if url.scheme == "https" else None
        port = url.port or (443 if tls else 80)
        try:
            reader, writer = await asyncio.open_connection(url.raw_host.decode(), port, ssl=tls)
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        exchange = _Exchange(reader, writer)
        try:
            lines = [b"%s %s HTTP/1.1" % (request.method.encode(), url.raw_path)]
            lines += [b"%s: %s" % header for header in request.headers.raw]
            writer.writelines([b"\r\n".join([*lines, b"", b""]), await request.aread()])
            while not exchange.status:
                await exchange.receive()
        except BaseException:
            await exchange.aclose()
            raise
        return httpx.Response(exchange.status, headers=exchange.headers, stream=exchange)


class _Exchange(httpx.AsyncByteStream):
    """One response as it arrives. The parser calls the `on_` methods."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._reader, self._writer = reader, writer
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._framed = False  # else the body ends where the connection does
        self._complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self._complete = True

    async def receive(self) -> None:
        data = await self._reader.read(1 << 16)
        if not data:
            if self._framed or not self.status:
                raise httpx.RemoteProtocolError("the server closed the connection too soon")
            self._complete = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.RemoteProtocolError(str(error)) from None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._pieces or not self._complete:
            if not self._pieces:
                await self.receive()
            pieces, self._pieces = self._pieces, []
            yield b"".join(pieces)

    async def aclose(self) -> None:
        self._writer.transport.abort()
