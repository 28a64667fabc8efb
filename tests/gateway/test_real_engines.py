"""The gateway in front of llama.cpp's server, and of vlserve's own."""

import os
import shlex
import signal
import sys
from types import SimpleNamespace

import pytest

from replay.images import encode
from replay.sources import open_source
from replay.validate.pictures import flag, part
from tests.gateway.asking import CHAT, Asked, chat, directly
from tests.support import llama_cpp
from tests.support.llama_cpp import alphabet
from tests.support.server import FAKE, SMOLVLM, wait_for
from tests.support.upstreams import free_port, gateway

LONG = 500


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    if llama_cpp.PROGRAM is None:
        pytest.skip("llama-server is not installed")
    engine = llama_cpp.LlamaCpp(tmp_path_factory.mktemp("llama"))
    with gateway(engine) as server:
        server.engine = engine
        yield server


def kill_during(server, stream):
    """Returns the ids of the requests that the engine had."""
    pid = server.health()["upstreams"][0]["pid"]
    wait_for(lambda: len(stream.pieces) > 2)
    os.kill(pid, signal.SIGKILL)
    stream.wait()
    (bundle,) = (server.data_dir / "crashes").iterdir()
    with open_source(bundle) as source:
        return {source.requests[key].id for key in source.suspects}


def test_llama_cpp_is_killed_and_its_stream_goes_on(llama):
    stream = Asked(llama, "Recite.", max_tokens=LONG, temperature=0)
    assert kill_during(llama, stream) == {stream.id}
    prompt_tokens, _ = directly(llama.engine.url, stream.body | {"max_tokens": 1})[2]
    assert stream.result == (alphabet(LONG), "length", (prompt_tokens, LONG), None)


@pytest.mark.parametrize(
    ("stop", "text", "finish", "tokens"),
    [("def", "abc", "stop", 6), ("gh!", alphabet(8), "length", 8)],
)
def test_llama_cpp_loses_no_text_to_a_stop_string(llama, stop, text, finish, tokens):
    asked = Asked(llama, "Recite.", max_tokens=8, temperature=0, stop=[stop])
    assert (asked.text, asked.finish, asked.usage[1]) == (text, finish, tokens)


def test_llama_cpp_sees_an_image_in_a_format_that_it_cannot_read(llama):
    def prompt_tokens(*parts):
        return llama.http.post(CHAT, json=chat(*parts, max_tokens=1)).json()["usage"][
            "prompt_tokens"
        ]

    tiff, png = part(encode(flag(), "TIFF"), "tiff"), part(flag())
    assert prompt_tokens(tiff, "Hi") == prompt_tokens(png, "Hi") > prompt_tokens("Hi")


def test_vlserve_is_killed_and_its_requests_finish(tmp_path):
    port = free_port()
    words = [sys.executable, "-m", "vlserve", "serve", SMOLVLM, "--port", str(port)]
    command = shlex.join([*words, "--data-dir", str(tmp_path)])
    engine = SimpleNamespace(url=f"http://127.0.0.1:{port}", command=command)
    with gateway(engine, runner=FAKE) as server:
        fields = {"max_tokens": LONG, "temperature": 0, "ignore_eos": True}
        slow = "[[slow:0.005]]"  # so that the stream lasts until it is cut
        whole, stream = (Asked(server, slow, streamed, **fields) for streamed in (False, True))
        assert kill_during(server, stream) >= {stream.id}
        text, *rest = expected = directly(engine.url, whole.body)
        assert whole.result == expected
        assert list(stream.result[1:]) == rest and text.startswith("".join(stream.pieces[:3]))
        refusal = server.http.post(CHAT, json=chat("<image>")).json()["error"]
        assert "<image> at character 0" in refusal["message"]
        counted = server.http.post("/tokenize", json=chat(part(flag()), "Hi")).json()
        assert counted["images"][0]["tokens"] > 0
        for asked in (False, True):  # the gateway itself asks for ids, to count tokens
            body = chat("Hi", max_tokens=1, stream=True, return_token_ids=asked)
            assert server.http.post(CHAT, json=body).text.count("prompt_token_ids") == asked
