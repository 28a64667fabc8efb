"""A stream that has nothing to say yet is kept alive for proxies."""

import asyncio
import json

import psutil
import pytest

from tests.support.chats import CHAT, say
from tests.support.checkpoints import tiny
from tests.support.server import FAKE
from vlserve.batches.offline import local_service
from vlserve.checkpoint import checkpoint_for
from vlserve.config import Settings
from vlserve.engine.interface import RUNNER_VARIABLE
from vlserve.http import exchange


async def sent_for(service, after_writes=0, **fields):
    """The engine stands still until the body has had `after_writes` writes."""

    async def send(message):
        sent.append(message)
        if len(sent) > after_writes:
            engine.resume()

    engine = psutil.Process((await service.health())["engine_pid"])
    if after_writes:
        engine.suspend()
    body = json.dumps({"messages": say("[[slow:0.3]]"), "max_tokens": 1, **fields}).encode()
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": body})
    scope = {"headers": [], "state": {"request_id": "r"}}
    await exchange.exchange(service, CHAT, scope, incoming.get, send)
    start, *rest = sent
    return start["status"], b"".join(message["body"] for message in rest)


@pytest.fixture
def settings(monkeypatch, tmp_path):
    monkeypatch.setenv(RUNNER_VARIABLE, FAKE)
    return Settings(model=str(tiny("llama")), data_dir=str(tmp_path))


async def test_only_a_stream_that_stays_silent_gets_comments(settings, monkeypatch):
    async with local_service(settings, checkpoint_for(settings), asyncio.Event()) as service:
        assert b": waiting" not in (await sent_for(service, stream=True))[1]
        monkeypatch.setattr(exchange, "FIRST_COMMENT_SECONDS", 0.05)
        monkeypatch.setattr(exchange, "COMMENT_SECONDS", 0.02)
        status, events = await sent_for(service, after_writes=2, stream=True)
        assert status == 200 and events.startswith(b": waiting\n\n" * 2)
        assert events.endswith(b"data: [DONE]\n\n")
        assert json.loads((await sent_for(service))[1])["object"] == "chat.completion"
