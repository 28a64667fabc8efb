"""Giving up, overload, and what is left after the server is killed."""

import os
import signal

import psutil

from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.load import Stream
from tests.support.patches import patched
from tests.support.server import FAKE, FAULTY_FAKE, Server, wait_for
from vlserve.supervisor.blame import MAX_RESTARTS


def test_when_the_canary_fails_too_everyone_gets_503_and_the_server_exits(tmp_path):
    env = {"VLSERVE_TEST_BROKEN": str(tmp_path / "broken")}
    with Server(tiny("llama"), runner=FAULTY_FAKE, env=env) as server:
        streams = [Stream(server, "[[slow:0.02]]", max_tokens=3000, seed=i) for i in range(2)]
        wait_for(lambda: all(stream.tokens for stream in streams))
        (tmp_path / "broken").touch()
        assert [stream.wait().error.code for stream in streams] == ["unavailable"] * 2
        assert server.process.wait(30) != 0
        assert "gives up" in server.log()


def test_an_engine_that_keeps_dying_unprovoked_ends_the_server():
    with Server(tiny("llama"), "--max-crash-bundles", 0, runner=FAKE) as server:
        for count in range(MAX_RESTARTS + 1):
            expected = {"status": "ok", "restarts": count}
            wait_for(lambda expected=expected: expected.items() <= server.health().items())
            os.kill(server.health()["engine_pid"], signal.SIGKILL)
        assert server.process.wait(30) != 0


def next_engine(server, old):
    return wait_for(lambda: (pid := server.health()["engine_pid"]) != old and pid)


SLOW_TO_CONNECT = """
import asyncio
from vlserve.supervisor.child import EngineProcess

async def connect(self, connect=EngineProcess.connect):
    await connect(self)
    await asyncio.sleep(0.5)

EngineProcess.connect = connect
"""


def test_a_fork_that_is_ready_before_the_server_has_connected_is_no_fault(tmp_path):
    with Server(tiny("llama"), runner=FAKE, env=patched(tmp_path, SLOW_TO_CONNECT)) as server:
        os.kill(server.health()["engine_pid"], signal.SIGKILL)
        wait_for(lambda: "restarted" in server.log() or "gives up" in server.log())
        assert server.log().count("Engine fault") == 1
        assert server.health()["status"] == "ok"


def test_kills_and_a_group_signal_during_a_recovery_cost_no_request(tmp_path):
    brake = Brake(tmp_path, FAKE)
    with Server(tiny("llama"), env=brake.env) as server:
        stream = Stream(server, "[[slow:0.02]]", max_tokens=100)
        wait_for(lambda: stream.tokens)
        pid = None
        with brake.holding():  # the recovery lasts until a new engine's canary has run
            for _ in range(3):
                os.kill(pid := next_engine(server, pid), signal.SIGKILL)
            for member in (next_engine(server, pid), server.pid):
                os.kill(member, signal.SIGTERM)
        assert len(stream.wait().tokens) == 100
        assert server.process.wait(30) == 0
        assert "SIGTERM" not in server.log()


def test_no_child_survives_kill_9_even_one_that_is_stuck():
    with Server(tiny("qwen2_vl"), runner=FAULTY_FAKE) as server:
        stream = Stream(server, "[[fault:hang@1]]", image=1)
        wait_for(lambda: stream.tokens)
        children = psutil.Process(server.pid).children(recursive=True)
        assert len(children) >= 2  # the engine and an image worker
        server.kill()

        def gone(child):
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_for(lambda: all(map(gone, children)), 10)


def test_warm_up_is_not_counted_and_one_request_is():
    with Server(tiny("llama"), runner=FAKE) as server:
        names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_queries_total"]
        names += ["request_success_total", "time_to_first_token_seconds_count"]
        assert [server.metric(f"vllm:{name}") for name in names] == [0] * 5
        server.client.completions.create(model="any", prompt=[5, 6, 7, 8], max_tokens=3)
        assert [server.metric(f"vllm:{name}") for name in names] == [4, 3, 4, 1, 1]
