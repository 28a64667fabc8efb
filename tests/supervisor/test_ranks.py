"""Two ranks in a real server, joined by gloo."""

import ipaddress
import json
import os
import signal

import psutil
import pytest

from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.load import Stream
from tests.support.recordings import replay
from tests.support.server import Server, wait_for
from vlserve.children import has_exited
from vlserve.engine.interface import DEFAULT_RUNNER

MODEL = ("qwen2_vl", "--dtype", "float32", "--device", "cpu")
TOKENS = 150


def serve(*flags, **options):
    return Server(tiny(MODEL[0]), *MODEL[1:], *flags, **options)


def streams(server):
    started = [
        Stream(server, "Describe it.", image=image, max_tokens=TOKENS, logprobs=True)
        for image in (None, 1, 2)
    ]
    wait_for(lambda: all(stream.tokens for stream in started))
    return started


@pytest.fixture(scope="module")
def expected():
    with serve() as server:
        return [stream.wait() for stream in streams(server)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    brake = Brake(tmp_path_factory.mktemp("brake"), DEFAULT_RUNNER)
    flags = ("--tensor-parallel-size", 2, "--watchdog-timeout", 3)
    with serve(*flags, env=brake.env | {"GLOO_SOCKET_IFNAME": "absent0"}) as server:
        server.brake = brake
        yield server


def assert_unchanged(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.wait().error, got.tokens) == (None, wanted.tokens)
        assert len(got.logprobs) == TOKENS
        assert got.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def ranks(server):
    wait_for(lambda: server.health()["status"] == "ok")
    leader = psutil.Process(server.health()["engine_pid"])
    return [leader, *leader.children()]


def latest_bundle(server):
    return max((server.data_dir / "crashes").glob("*/manifest.json"), key=os.path.getmtime).parent


def test_two_ranks_give_one_ranks_answers_and_use_loopback_only(server, expected):
    assert_unchanged(streams(server), expected)
    assert "ranks 2" in server.log()
    sockets = [each for rank in ranks(server) for each in rank.net_connections("inet")]
    assert sockets and all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)


@pytest.mark.parametrize(
    ("rank", "blow", "kind", "detail"),
    [
        (0, signal.SIGKILL, "death", "the engine process ended with SIGKILL"),
        (1, signal.SIGKILL, "death", "rank 1 ended with SIGKILL"),
        (0, signal.SIGSTOP, "hang", "no sign of life"),
        (1, signal.SIGSTOP, "hang", "rank 1 is frozen"),
    ],
)
def test_a_blow_to_either_rank_is_one_fault_and_streams_resume(
    server, expected, rank, blow, kind, detail
):
    old, restarts, logged = ranks(server), server.health()["restarts"], len(server.log())
    with server.brake.slowing():
        open_streams = streams(server)
        old[rank].send_signal(blow)
        assert any(len(stream.tokens) < TOKENS for stream in open_streams)
    assert_unchanged(open_streams, expected)
    assert server.health()["restarts"] == restarts + 1
    assert detail in server.log()[logged:].partition(f"Engine fault ({kind})")[2].splitlines()[0]
    assert all(map(has_exited, old)) and len(ranks(server)) == 2


def test_a_rank_that_crashes_gives_its_stack_and_the_bundle_replays_on_one_device(server, expected):
    with server.brake.slowing():
        open_streams = streams(server)
        ranks(server)[1].send_signal(signal.SIGSEGV)
    assert_unchanged(open_streams, expected)
    bundle = latest_bundle(server)
    assert "follower.py" in (bundle / "stack.txt").read_text()
    assert json.loads((bundle / "manifest.json").read_text())["engine"]["ranks"] == "2"
    done = replay("crash", bundle, "--json")
    assert (done.status, done.json["reproduced"]) == (0, False)
    assert done.json["differences"] == ["ranks: 2 then, none now"]


def test_a_frozen_rank_is_replaced_with_no_request_open_and_none_outlives_the_server(server):
    restarts = server.health()["restarts"]
    ranks(server)[1].suspend()
    wait_for(lambda: server.health()["restarts"] == restarts + 1)
    ranks(server)[1].suspend()
    children = psutil.Process(server.pid).children(recursive=True)
    server.kill()
    wait_for(lambda: all(map(has_exited, children)), 10)


def test_a_setting_that_the_ranks_cannot_meet_is_refused_in_one_line():
    with serve("-tp", 2, "--load-format", "dummy", "--kv-cache-memory-bytes", 1, wait=False) as bad:
        assert bad.process.wait(120) == 2
        assert bad.log().splitlines()[-1].startswith("Error: --kv-cache-memory-bytes 1 is not")
        assert "Traceback" not in bad.log()
