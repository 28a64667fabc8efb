"""Qwen3.5 with experts behind a real server: its states through turns, choices and faults."""

import os
import signal

import pytest

from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.media import data_url, noise, turn, video_part
from tests.support.recordings import replay
from tests.support.server import FAULTY, Server
from vlserve.engine.interface import RUNNER_VARIABLE

CLIP = video_part([data_url(noise(96, 64, seed)) for seed in range(4)], max_pixels=96 * 64)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    brake = Brake(tmp_path_factory.mktemp("brake"), FAULTY)
    with Server(tiny("qwen3_5_moe"), "--deterministic", "--threads", 1, env=brake.env) as server:
        server.brake = brake
        yield server


def ask(server, messages, max_tokens=6, **fields):
    fields = {"seed": 1, "temperature": 1, "extra_body": {"ignore_eos": True}} | fields
    return server.client.chat.completions.create(
        model="", messages=messages, max_tokens=max_tokens, **fields
    )


def test_the_next_turn_reuses_its_prefix_and_answers_as_if_it_had_not(server):
    messages = [turn("user", CLIP, "What is in this picture?")]
    first = ask(server, messages, n=2)
    assert first.choices[0].message.content != first.choices[1].message.content
    messages += [turn("assistant", first.choices[0].message.content), turn("user", "And then?")]
    warm = ask(server, messages, logprobs=True)
    cold = ask(server, messages, logprobs=True, extra_body={"ignore_eos": True, "cache_salt": "a"})
    assert warm.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 24
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.choices == cold.choices


def test_a_stream_goes_on_unchanged_when_its_engine_is_killed(server):
    messages, before = [turn("user", CLIP, "Describe it")], server.health()
    expected = ask(server, messages, 600).choices[0].message.content
    with server.brake.slowing():
        chunks = ask(server, messages, 600, stream=True)
        texts = (chunk.choices[0].delta.content for chunk in chunks)
        head = next(filter(None, texts))
        os.kill(before["engine_pid"], signal.SIGKILL)
    assert head + "".join(filter(None, texts)) == expected
    assert server.health()["restarts"] == before["restarts"] + 1


def test_a_fault_while_decoding_is_reproduced_from_its_bundle(server, monkeypatch):
    body = {"messages": [turn("user", CLIP, "[[fault:raise@3]]")], "min_tokens": 8}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 500
    name = reply.json()["error"]["message"].rpartition(" ")[2].rstrip(".")
    monkeypatch.setenv(RUNNER_VARIABLE, FAULTY)
    done = replay("crash", server.data_dir / "crashes" / name, "--json")
    assert (done.json["reproduced"], done.json["differences"]) == (True, [])
