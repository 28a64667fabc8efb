"""Requests through an engine's faults: the innocent finish, and the guilty one is refused."""

import contextlib
import signal
import subprocess

import psutil
import pytest

from replay.sources import open_source
from tests.gateway.asking import CHAT, Asked, chat, directly
from tests.support.chats import raw_post
from tests.support.load import noise_url
from tests.support.server import wait_for
from tests.support.upstreams import StandIn, gateway

LONG = 150  # tokens: enough to be in flight at the fault
FATAL_ONCE = "[[fault:pairkill@3]]"  # beside an `accomplice`, and harmless without


def guarded(folder, *flags):
    engine = StandIn(folder, "--step", 0.004, *flags)
    with gateway(engine, flags=("--watchdog-timeout", 2)) as server:
        server.engine = engine
        yield server


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    yield from guarded(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    yield from guarded(tmp_path_factory.mktemp("sglang"), "--dialect", "sglang")


def innocents(server, label):
    asked = [Asked(server, f"{label} {n}", n > 0, max_tokens=LONG) for n in range(3)]
    wait_for(lambda: all(one.pieces for one in asked[1:]))
    return asked


@contextlib.contextmanager
def accomplice(engine):
    """An endless request that the gateway knows nothing of, so it dies with the engine."""
    body = chat("[[fault:pair@1000000]]", max_tokens=10**6, stream=True)
    with raw_post(engine.url, body) as connection:
        connection.recv(1)
        yield


def assert_whole(asked, calm):
    for one in asked:
        assert one.result == directly(calm.engine.url, one.body)


@pytest.mark.parametrize(
    ("dialect", "fault", "stream"),
    [
        ("vllm", "raise", False),
        ("vllm", "livelock", True),
        ("vllm", "half@3", True),
        ("sglang", "raise", True),
        ("sglang", "broken", False),
    ],
)
def test_the_guilty_request_alone_fails(request, calm, dialect, fault, stream):
    server = request.getfixturevalue(dialect)
    others = innocents(server, fault)
    guilty = Asked(server, f"[[fault:{fault}]]", stream)
    assert guilty.code == "engine_fault"
    assert_whole(others, calm)
    tries = len(server.engine.bodies(f"[[fault:{fault}]]"))
    again = Asked(server, f"[[fault:{fault}]]", not stream, seed=5)
    assert again.code == "engine_fault" and "refused for" in again.error["message"]
    assert len(server.engine.bodies(f"[[fault:{fault}]]")) == tries <= 4
    bundle = server.data_dir / "crashes" / guilty.error["message"].split()[-1].rstrip(".")
    with open_source(bundle) as source:
        assert [source.requests[key].id for key in source.suspects] == [guilty.id]


@pytest.mark.parametrize("fault", ["stall@3", "cut@3"])
def test_a_stream_that_a_working_engine_keeps_failing_costs_no_restart(vllm, fault):
    wait_for(lambda: vllm.health()["status"] == "ok")
    restarts = vllm.health()["restarts"]
    guilty = Asked(vllm, f"[[fault:{fault}]]")
    assert (guilty.code, len(guilty.pieces)) == ("engine_fault", 3)
    assert Asked(vllm, "[[fault:fail]]").code == "upstream_error"
    assert vllm.health()["restarts"] == restarts


def test_a_continued_stream_tells_only_the_ids_of_the_clients_prompt(vllm):
    wait_for(lambda: vllm.health()["status"] == "ok")
    asking = {"max_tokens": LONG, "stream": True, "extra_body": {"return_token_ids": True}}
    with accomplice(vllm.engine):
        stream = vllm.client.completions.create(model="m", prompt=f"My ids {FATAL_ONCE}", **asking)
        told = [getattr(chunk.choices[0], "prompt_token_ids", None) for chunk in stream]
    assert told == [[0, 0, 0]] + [None] * (LONG - 1)
    assert len(vllm.engine.bodies("My ids")) == 2


def test_a_long_prefill_is_no_hang(vllm):
    wait_for(lambda: vllm.health()["status"] == "ok")
    restarts = vllm.health()["restarts"]
    picture = {"type": "image_url", "image_url": {"url": noise_url(1)}}
    assert vllm.http.post(CHAT, json=chat("[[prefill:3]]", picture, picture)).status_code == 200
    assert vllm.health()["restarts"] == restarts


def test_a_fatal_pair_is_kept_apart_and_both_finish(vllm, calm):
    wait_for(lambda: vllm.health()["status"] == "ok")
    engine = psutil.Process(vllm.health()["upstreams"][0]["pid"])
    engine.suspend()  # or one could end before the other begins
    pair = [Asked(vllm, f"[[fault:pair]] {number}", max_tokens=LONG) for number in range(2)]
    wait_for(lambda: vllm.metric("vllm:num_requests_running") == 2)
    engine.resume()
    assert_whole([one.wait() for one in pair[:1]], calm)
    assert_whole(pair[1:], calm)
    assert len(vllm.engine.bodies("[[fault:pair]]")) > 2


def test_after_a_kill_streams_go_on_or_say_why_not_and_a_bundle_has_the_traffic(sglang, calm):
    picture = {"type": "image_url", "image_url": {"url": noise_url(2)}}
    sglang.http.post(CHAT, json=chat("Before the kill", picture))
    thinking = Asked(sglang, "[[think]]", max_tokens=10**4)
    formatted = Asked(sglang, "JSON", max_tokens=10**4, response_format={"type": "json_object"})
    wait_for(lambda: thinking.pieces and formatted.pieces)
    others = innocents(sglang, "kill")
    with accomplice(sglang.engine):
        continued = Asked(sglang, FATAL_ONCE, max_tokens=LONG).wait()
    assert_whole([*others, continued], calm)
    for cut, words in ((thinking, "reasoning"), (formatted, "a required format")):
        assert cut.code == "unavailable" and words in cut.error["message"]
    with open_source(max((sglang.data_dir / "crashes").iterdir())) as source:
        assert "Uvicorn running" in source.stack and source.fault.detail == "SIGKILL"
        (earlier,) = (request for request in source.requests.values() if request.media)
        assert earlier.key not in source.suspects and source.outcomes[earlier.key].duration > 0
        assert {thinking.id, continued.id} <= {source.requests[key].id for key in source.suspects}


@pytest.mark.parametrize("habit", ["--echo", "--never-continue"])
def test_an_unknown_engine_continues_a_stream_only_if_it_can(tmp_path, calm, habit):
    engine = StandIn(tmp_path, "--dialect", "other", habit, "--step", 0.004, "--workers")
    with gateway(engine) as server:
        with accomplice(engine):
            asked = Asked(server, FATAL_ONCE, max_tokens=LONG).wait()
        whole = directly(calm.engine.url, asked.body)
        if habit == "--echo":
            assert asked.result == whole
        else:
            assert asked.code == "unavailable" and whole[0].startswith(asked.text)
        assert (server.health()["restarts"], len(engine.survivors())) == (1, 3)
        server.kill()
        wait_for(lambda: not engine.survivors(), what="the end of the engine's processes")


def test_two_engines_that_someone_else_runs(tmp_path, calm):
    with (
        StandIn(tmp_path, "--step", 0.004) as first,
        StandIn(tmp_path, "--step", 0.004) as second,
        gateway(first, second, launch=False) as server,
    ):

        def home(text):
            (found,) = (engine for engine in (first, second) if engine.bodies(text))
            return found

        busy = Asked(server, "Busy", max_tokens=LONG)
        wait_for(lambda: busy.pieces)
        for turns in range(3):
            more = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "On."}]
            body = chat("A conversation", max_tokens=1)
            server.http.post(CHAT, json=body | {"messages": body["messages"] + more * turns})
        assert home("A conversation") is not home("Busy")
        busy.wait()

        guilty = Asked(server, "[[fault:segv]]")
        wait_for(lambda: "recovering" in [u["status"] for u in server.health()["upstreams"]])
        retried = Asked(server, "[[fault:segv]]")
        assert server.health()["status"] == "ok"
        assert_whole([Asked(server, f"Meanwhile {number}") for number in range(3)], calm)
        struck = home("[[fault:segv]]")
        struck.process.wait(30)
        # Its second life may be too short for `start` to see it listen.
        assert subprocess.run(struck.words, timeout=60).returncode == -signal.SIGSEGV
        assert guilty.code == retried.code == "engine_fault"
        struck.start()
        assert home("[[fault:segv]]") is struck is not home("Meanwhile")
        wait_for(lambda: [u["status"] for u in server.health()["upstreams"]] == ["ok", "ok"])
