"""Whatever a server does, the client says so. Both transports must say the same."""

import asyncio
import contextlib
import random
import socket

import pytest

from replay.client import CHAT, Client
from tests.support.proxy import Proxy, Response
from vlserve.errors import UsageError
from vlserve.gateway.address import Address
from vlserve.gateway.sse import EventParser
from vlserve.gateway.transport import LeanTransport

MODELS = Response.of({"data": [{"id": "first"}, {"id": "second", "max_model_len": 9}]})
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def chunk(text, index=0):
    return {"choices": [{"index": index, "delta": {"content": text}}]}


def called(index):
    return {"choices": [{"delta": {"tool_calls": [{"index": index}]}}]}


@pytest.fixture(params=[lambda: None, LeanTransport], ids=["httpx", "lean"])
def transport(request):
    return request.param()


async def send(transport, answer, deadline=60, **options):
    with Proxy(fault=lambda call: answer(call) if call.raw else MODELS) as proxy:
        async with Client(proxy.url, transport=transport) as client:
            return await client.send(CHAT, {"stream": True}, deadline=deadline, **options)


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_works_with_or_without_v1(tail):
    assert Address.parse(f"localhost:81{tail}").url == "http://localhost:81"
    assert Address.parse(f"https://me:secret@localhost/llm{tail}").url == "https://localhost/llm"


@pytest.mark.parametrize("end", ["\n", "\r\n", " "])
def test_a_key_may_end_as_its_file_does(end):
    assert Address.parse("localhost", f"key{end}").credentials == {"authorization": "Bearer key"}


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "localhost:99999"])
def test_a_bad_url_is_a_usage_error(url):
    with pytest.raises(UsageError, match="--url"):
        Client(url)


def test_events_are_the_same_however_the_bytes_are_split():
    stream = ": ping\n\nevent: x\r\ndata: é\r\n\r\ndata:a\ndata: b\n\ndata: [DONE]\n\n".encode()
    for seed in range(50):
        cuts = sorted(random.Random(seed).sample(range(len(stream)), 6))
        parser, spans = EventParser(), zip([0, *cuts], [*cuts, None], strict=True)
        events = [event for start, stop in spans for event in parser.feed(stream[start:stop])]
        assert events == ["é".encode(), b"a\nb", b"[DONE]"]


async def test_a_stream_is_joined_and_only_output_is_timed(transport):
    usage = {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 3}}}
    events = Response.events(chunk(""), chunk("a"), chunk("b"), END, usage, "[DONE]")
    reply = await send(transport, lambda call: events)
    assert (reply.outcome, reply.choice.text, reply.done) == ("ok", "ab", True)
    assert (len(reply.times), reply.cached_tokens) == (2, 3)


async def test_tool_calls_whose_index_is_null_stay_apart():
    calls = [{"index": None, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    answer = {"choices": [{"message": {"tool_calls": calls}, "finish_reason": "tool_calls"}]}
    reply = await send(None, lambda call: Response.of(answer))
    assert [call["name"] for _, call in sorted(reply.choice.tool_calls.items())] == ["f", "g"]


@pytest.mark.parametrize(
    ("response", "outcome", "problem"),
    [
        (Response.events(chunk("a"), "[DONE]"), "broken", "without a finish reason"),
        (Response.events(chunk("a", 1), END), "broken", "without a finish reason"),
        (Response.events(chunk("a"), {"error": {"message": "lost"}}), "error", "event: lost"),
        (Response.events("{oops", END), "broken", "malformed event"),
        (Response.events({"choices": [7]}, END), "broken", "malformed event"),
        (Response.events(called(0), called("x"), END), "broken", "malformed event"),
        (Response.error(429, "full\n\x1b[2J"), "error", "HTTP 429: full \\x1b[2J"),
        (Response(502, "text/html", [b"<h1>Gateway</h1>"]), "error", "HTTP 502: <h1>"),
        (Response(200, "text/html", [b"<h1>Welcome</h1>"]), "broken", "no choices"),
    ],
)
async def test_a_bad_reply_is_named(transport, response, outcome, problem):
    reply = await send(transport, lambda call: response)
    assert reply.outcome == outcome
    assert problem in reply.problem


@pytest.mark.parametrize(
    "sent",
    [b"", b"SSH-2.0\r\n", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n"],
)
async def test_a_connection_that_ends_too_soon_is_broken(transport, sent):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(sent)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        client = Client(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", transport=transport)
        assert (await client.send("/health", deadline=60)).outcome == "broken"


async def test_the_client_gives_up_or_leaves(transport):
    def hang(call):
        return call.hang()

    assert (await send(transport, hang, deadline=0.05)).outcome == "timeout"
    assert (await send(transport, hang, leave_after=0.05)).outcome == "left"
    events = Response.events(chunk("a"), chunk("b"), END)
    reply = await send(transport, lambda call: events, on_output=lambda reply: True)
    assert (reply.outcome, reply.choice.text) == ("left", "a")


async def test_the_model_is_the_one_given_or_the_first_listed(transport):
    with Proxy(fault=lambda call: MODELS) as proxy:
        async with Client(proxy.url, "key", transport=transport) as client:
            assert client.model == "first"
        async with Client(proxy.url, model="second") as client:
            assert client.card["max_model_len"] == 9
    assert proxy.calls[0].headers["authorization"] == "Bearer key"


async def test_a_server_that_cannot_be_used_is_a_usage_error(transport):
    with contextlib.closing(socket.socket()) as deaf, pytest.raises(UsageError, match="reach"):
        deaf.bind(("127.0.0.1", 0))
        await Client(f"127.0.0.1:{deaf.getsockname()[1]}", transport=transport).__aenter__()
    for status, said in ((401, "--api-key"), (404, "pass --model")):
        refusing = Proxy(fault=lambda call, status=status: Response.error(status))
        with refusing, pytest.raises(UsageError, match=said):
            await Client(refusing.url, transport=transport).__aenter__()
