"""Every kind of fault, in a real server, amid text and image streams that must not notice."""

import os
import signal

import pytest

from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.load import Stream
from tests.support.server import FAULTY, FAULTY_FAKE, Server, wait_for

TOKENS = 60


def neighbours(server, pace="[[slow:0.01]]", tokens=TOKENS):
    streams = [
        Stream(server, f"{pace} stream {i}", image=i if i % 2 else None, max_tokens=tokens, seed=i)
        for i in range(4)
    ]
    wait_for(lambda: all(stream.tokens for stream in streams))
    return streams


def outputs(streams):
    ended = [stream.wait() for stream in streams]
    assert [(stream.error, stream.finish_reason) for stream in ended] == [(None, "length")] * 4
    return [stream.tokens for stream in ended]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    brake = Brake(tmp_path_factory.mktemp("brake"), FAULTY_FAKE)
    with Server(tiny("qwen2_vl"), "--watchdog-timeout", 2, env=brake.env) as server:
        server.brake = brake
        server.calm = outputs(neighbours(server))
        assert [len(tokens) for tokens in server.calm] == [TOKENS] * 4
        yield server


def restarts(server):
    wait_for(lambda: server.health()["status"] == "ok")
    return server.health()["restarts"]


@pytest.mark.parametrize(
    ("fault", "kind", "most_restarts", "in_stack"),
    [
        ("raise", "exception", 2, "in planted"),
        ("raise@3", "exception", 2, "in planted"),
        ("thread", "exception", 2, "in planted"),
        ("segv", "death", 2, "in launch"),
        ("kill", "death", 3, ""),
        ("hang@2", "hang", 2, "in launch"),
        ("intake", "exception", 2, "while taking in a request"),
        ("spin", "stall", 2, "in _serve"),
        ("nan@2", "non_finite", 0, ""),
        ("oom", "exception", 2, "MemoryError"),
    ],
)
def test_the_guilty_request_alone_fails(server, fault, kind, most_restarts, in_stack):
    before, log_start = restarts(server), len(server.log())
    faults = server.metric("vlserve:engine_faults_total", kind=kind)
    streams = neighbours(server)
    guilty = Stream(server, f"[[fault:{fault}]]", image=9).wait()

    assert guilty.error.code == "engine_fault"
    assert outputs(streams) == server.calm
    assert restarts(server) - before <= most_restarts
    assert server.metric("vlserve:engine_faults_total", kind=kind) > faults
    entry = server.log()[log_start:].partition(f"Engine fault ({kind})")[2]
    assert guilty.request_id in entry.splitlines()[0] and in_stack in entry
    bundles = [path.name for path in (server.data_dir / "crashes").iterdir()]
    assert any(name in guilty.error.message for name in bundles)

    settled = restarts(server)
    again = Stream(server, f"[[fault:{fault}]]", image=9, seed=2).wait()
    assert again.error.code == "engine_fault"
    assert restarts(server) == settled


def test_a_starved_request_is_noticed_while_others_advance(server):
    older = Stream(server, "[[slow:0.02]]", max_tokens=300)
    wait_for(lambda: older.tokens)
    starved = Stream(server, "[[fault:starve]]")
    wait_for(lambda: server.metric("vllm:num_requests_running") == 2)
    newer = Stream(server, "[[slow:0.02]]", max_tokens=300)
    assert starved.wait().error.code == "engine_fault"
    assert len(older.wait().tokens) == len(newer.wait().tokens) == 300
    assert server.metric("vlserve:engine_faults_total", kind="starvation") >= 1


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP, signal.SIGABRT])
def test_a_fault_that_does_not_come_back_convicts_no_one(server, blow):
    before, convictions = restarts(server), server.metric("vlserve:convictions_total")
    streams = neighbours(server)
    os.kill(server.health()["engine_pid"], blow)
    assert outputs(streams) == server.calm
    wait_for(lambda: restarts(server) == before + 1)
    assert server.metric("vlserve:convictions_total") == convictions


def test_a_fault_that_needs_two_requests_does_not_loop(server):
    before = restarts(server)
    with server.brake.slowing():
        pair = [Stream(server, f"[[fault:pair]] [[slow:0.01]] {i}", max_tokens=50) for i in "ab"]
        wait_for(lambda: server.health()["restarts"] >= before + 2)
    assert [len(stream.wait().tokens) for stream in pair] == [50, 50]
    assert restarts(server) - before == 2


def test_a_step_that_runs_out_of_memory_is_retried_smaller(server):
    before = restarts(server)
    streams = neighbours(server)
    assert Stream(server, "[[fault:oom_big]] and some more words").wait().finish_reason == "length"
    assert outputs(streams) == server.calm
    assert server.metric("vlserve:out_of_memory_steps_total") > 0
    assert restarts(server) == before


def test_a_grammar_that_cannot_go_on_is_the_requests_fault_not_the_engines(server):
    assert Stream(server, "[[fault:grammar@2]]").wait().error.code == "invalid_value"


def test_a_grammar_that_finds_the_time_for_compiling_used_up_is_told_to_retry(server):
    error = Stream(server, "[[fault:grammar_busy]]").wait().error
    assert (error.status_code, error.code) == (429, "overloaded")


def test_a_slow_step_that_advances_is_not_a_stall(server):
    before = restarts(server)
    reply = server.client.completions.create(model="any", prompt="[[slow:3]]", max_tokens=1)
    assert reply.choices[0].finish_reason == "length"
    assert restarts(server) == before


def test_health_follows_an_idle_engine_that_freezes_while_live_stays_up(server):
    before = restarts(server)
    with server.brake.holding():  # the recovery lasts until the new engine's canary has run
        os.kill(server.health()["engine_pid"], signal.SIGSTOP)
        wait_for(lambda: server.http.get("/health").status_code == 503)
        assert server.http.get("/live").status_code == 200
        stream = Stream(server, "sent during the recovery")
        stream.join(0.5)  # time to arrive, which no metric shows before an engine has it
        assert stream.is_alive()
    assert stream.wait().finish_reason == "length"
    assert restarts(server) == before + 1


def test_a_real_model_resumes_with_the_tokens_of_a_calm_run(tmp_path):
    brake = Brake(tmp_path, FAULTY)
    with Server(tiny("qwen2_vl"), "--deterministic", "--threads", 1, env=brake.env) as server:
        calm = outputs(neighbours(server, pace="", tokens=600))
        with brake.slowing():
            streams = neighbours(server, pace="", tokens=600)
            guilty = Stream(server, "[[fault:raise]]", image=9)
            wait_for(lambda: server.health()["restarts"])
        assert guilty.wait().error.code == "engine_fault"
        assert outputs(streams) == calm
        assert "requests resumed: 5" in server.log()


def test_choices_that_all_go_non_finite_leave_one_bundle_which_their_error_names():
    with Server(tiny("llama"), "--max-crash-bundles", 4, runner=FAULTY_FAKE) as server:
        folder = server.data_dir / "crashes"
        Stream(server, "[[fault:raise]]").wait()
        (earlier,) = folder.iterdir()
        body = {"prompt": "[[fault:nan@2]]", "n": 32, "temperature": 1, "max_tokens": 8}
        for count in range(1, 8):
            error = server.http.post("/v1/completions", json=body).json()["error"]
            (named,) = set(folder.iterdir()) - {earlier}
            assert earlier.exists() and named.name in error["message"]
            assert server.metric("vlserve:engine_faults_total", kind="non_finite") == count
