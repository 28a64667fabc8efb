"""Clients that hold connections and do little with them, against a plain app on a real socket."""

import asyncio
import contextlib
import json

import pytest
import uvloop

from vlserve.config import Settings
from vlserve.http import connections, host
from vlserve.http.access import Guard
from vlserve.http.asgi import send_json
from vlserve.metrics import Metrics

LIMIT = 16
GET = b"GET /v1/models HTTP/1.1\r\nhost: test\r\n\r\n"
PROBE = GET.replace(b"/v1/models", b"/live")
HELD = GET.replace(b"/v1/models", b"/held")
LARGE = GET.replace(b"/v1/models", b"/large")
UPLOAD = b"POST /v1/files HTTP/1.1\r\nhost: test\r\ncontent-length: 1000000\r\n\r\n"


class Site:
    def __init__(self):
        self.open = 0
        self.writers = []

    async def app(self, scope, receive, send):
        self.open += 1
        try:
            while (message := await receive()).get("more_body"):
                pass
            if scope["path"] == "/held":
                message = await receive()
            if message["type"] != "http.disconnect":
                await send_json(send, 200, " " * (32 << 20) if "large" in scope["path"] else "", {})
        finally:
            self.open -= 1

    async def connect(self, data=b""):
        reader, writer = await asyncio.open_connection(*self.address)
        self.writers.append(writer)
        writer.write(data)
        return reader

    async def ask(self, data=GET):
        return await status(await self.connect(data))


async def status(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.partition(b"content-length: ")[2].split()[0])
    json.loads(await reader.readexactly(length))
    return int(head.split()[1])


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.fixture
def run(monkeypatch):
    """Runs a test on the server's own kind of event loop."""
    monkeypatch.setattr(host, "connection_limit", lambda settings: LIMIT)
    monkeypatch.setattr(connections, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(connections, "LAG_SECONDS", 0.2)

    async def hosted(test, settings):
        site, listener = Site(), host.listen(settings)
        site.address = listener.getsockname()
        app = Guard(site.app, settings, lambda: Metrics("model"))
        async with host.hosting(app, listener, settings) as site.table:
            async with asyncio.timeout(30):
                await test(site)
            for writer in site.writers:
                writer.transport.abort()

    return lambda test, **flags: uvloop.run(hosted(test, Settings(port=0, **flags)))


def test_a_silent_connection_half_a_head_and_a_stalled_body_are_dropped(run, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)

    async def test(site):
        silent, half, body = [await site.connect(data) for data in (b"", GET[:20], UPLOAD)]
        assert await silent.read() == b""
        assert (await status(half), await status(body)) == (408, 408)
        await until(lambda: site.open == 0)

    run(test)


@pytest.mark.parametrize("first", [GET, UPLOAD.replace(b"host", b"origin: null\r\nhost")])
def test_bytes_that_make_no_request_do_not_keep_a_connection(run, monkeypatch, first):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)

    async def test(site):
        reader = await site.connect(first)
        await status(reader)
        closed = asyncio.ensure_future(reader.read())
        site.writers[0].write(b"GET /")
        while not closed.done():
            site.writers[0].write(b"a")
            await asyncio.wait([closed], timeout=0.02)
        with contextlib.suppress(ConnectionError):
            await closed

    run(test, keep_alive_timeout=0.3)


def test_a_reply_that_is_not_read_is_dropped_even_if_it_is_the_connections_last(run, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)

    async def test(site):
        reader = await site.connect(LARGE.replace(b"host", b"connection: close\r\nhost"))
        await reader.read(1)
        (connection,) = site.table._busy
        await until(lambda: connection.parser is None)  # uvicorn has seen it close

    run(test)


@pytest.mark.parametrize("junk", [b"", GET[:20], GET], ids=["silent", "half a head", "idle"])
def test_a_flood_of_connections_pushes_out_no_request(run, junk):
    async def test(site):
        held = await site.connect(HELD)
        await until(lambda: site.open == 1)
        flood = [await site.connect(junk) for _ in range(4 * LIMIT)]
        assert await site.ask() == 200
        await flood[0].read()
        assert site.open == 1 and not held.at_eof()

    run(test)


def test_probes_are_answered_when_requests_fill_their_share(run):
    async def test(site):
        for _ in range(site.table.request_limit):
            await site.connect(HELD)
        await until(lambda: site.open == site.table.request_limit)
        assert [await site.ask(each) for each in (GET, PROBE) * LIMIT] == [429, 200] * LIMIT

    run(test)


@pytest.mark.parametrize("slow", [UPLOAD, LARGE], ids=["sender", "reader"])
def test_a_slow_client_is_left_alone_until_its_place_is_needed(run, slow):
    async def test(site):
        await site.connect(slow)
        for _ in range(site.table.request_limit - 1):
            await site.connect(HELD)
        await until(lambda: len(site.table._busy) == site.table.request_limit)
        laggard = next(iter(site.table._busy))
        while laggard.lag <= connections.LAG_SECONDS:
            site.writers[0].write(b" " if slow is UPLOAD else b"")
            await asyncio.sleep(0.02)
        assert not laggard.transport.is_closing()
        assert await site.ask() == 200
        assert laggard.transport.is_closing()

    run(test)


def test_unread_replies_together_hold_a_bounded_amount_of_memory(run):
    async def test(site):
        for _ in range(4):
            await (await site.connect(LARGE)).read(1)
        await until(lambda: len(site.table._busy) == 2)
        assert await site.ask() == 200
        assert sum(each.unsent > 1 << 20 for each in site.table._busy) == 2

    run(test, max_queued_bytes=65 << 20)


def test_a_flood_of_new_uploads_that_bring_nothing_gives_way_at_once(run, monkeypatch):
    monkeypatch.setattr(connections, "LAG_SECONDS", 60)

    async def test(site):
        uploads = [await site.connect(UPLOAD) for _ in range(site.table.request_limit)]
        await until(lambda: sum(each.lag > 0 for each in site.table._busy) == len(uploads))
        assert await site.ask() == 200
        assert await status(uploads[0]) == 408

    run(test)


@pytest.mark.parametrize("end", [b"", b"\r\n\r\n"], ids=["endless", "whole"])
def test_a_head_over_the_limit_gets_431(run, end):
    async def test(site):
        assert await site.ask(GET[:-2] + b"cookie: " + b"a" * 60_000 + b"\r\n\r\n") == 200
        assert await site.ask(GET[:-2] + b"cookie: " + b"a" * 66_000 + end) == 431

    run(test)


def test_pipelined_requests_are_answered_within_a_bound_and_end_with_their_client(run):
    async def test(site):
        reader = await site.connect(GET * 8 + HELD + GET)
        assert [await status(reader) for _ in range(8)] == [200] * 8
        await until(lambda: site.open == 1)
        site.writers[0].close()
        await until(lambda: site.open == 0)
        assert await (await site.connect(HELD + GET * 100)).read() == b""

    run(test)
