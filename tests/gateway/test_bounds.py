"""No request holds the gateway's memory or its time without limit."""

import json
import socket

import pytest

from tests.gateway.asking import Asked, chat
from tests.support.chats import raw_post
from tests.support.server import wait_for
from tests.support.upstreams import StandIn, gateway

# What the gateway asks before it continues a stream: whether the engine can, and the prompt's size.
QUESTIONS = r'"Count\."|Uncounted.*"max_tokens":1}'


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    flags = ("--dialect", "other", "--step", 0, "--hang-up-on", QUESTIONS)
    engine = StandIn(tmp_path_factory.mktemp("small"), *flags)
    with gateway(engine, flags=("--max-queued-bytes", "4M", "--request-timeout", 15)) as server:
        yield server


def test_events_do_not_pile_up_behind_a_stream_that_is_not_read(small):
    body = chat("Unread", n=64, max_tokens=10**6, stream=True)
    with raw_post(small.url, body, receive_buffer=1024) as unread:
        unread.recv(1)
        wait_for(lambda: small.metric("vllm:num_requests_running") == 0, 12)
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        with unread.makefile("rb") as lines:
            last = next(text for text in lines if text.startswith(b'data: {"error"'))
    assert "read too slowly" in json.loads(last.removeprefix(b"data: "))["error"]["message"]


def test_a_reply_that_is_gathered_from_a_stream_counts_as_it_grows(small):
    assert Asked(small, "Endless", stream=False, n=64, max_tokens=10**6).code == "reply_too_large"
    # More than the backlog may hold, which is no limit on a whole reply.
    assert Asked(small, "Long", stream=False, n=64, max_tokens=100).code is None


@pytest.mark.parametrize("word", ["Counted", "Uncounted"])
def test_a_stream_ends_if_what_must_be_asked_to_continue_it_keeps_breaking(small, word):
    asked = Asked(small, f"{word} [[fault:cut@3]]")
    assert (asked.code, len(asked.pieces)) == ("unavailable", 3)
    assert "keeps failing" in asked.error["message"] and small.health()["restarts"] == 0
