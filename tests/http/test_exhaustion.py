"""Real servers whose clients, or whose machine, take away what they need."""

import contextlib
import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.batches.test_server import assert_each_answered_once, numbered, submit, wait
from tests.support.batches import line
from tests.support.chats import CHAT, error_of, raw_post, say, user
from tests.support.checkpoints import tiny
from tests.support.load import Stream
from tests.support.media import image_part, noise
from tests.support.patches import patched
from tests.support.server import FAKE, Server, wait_for
from vlserve.resources import raise_file_limit

CROWD = 1100
ROOMY = ("--max-queued-bytes", "16M", "--kv-cache-memory-bytes", "64M")
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
HEAVY = {"messages": user("Go."), "temperature": 1, "logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def roomy():
    with Server(tiny("qwen2_vl"), *ROOMY, "--media-timeout", 4, runner=FAKE) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    code = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    env = patched(tmp_path_factory.mktemp("cramped"), code)
    with Server(tiny("qwen2_vl"), runner=FAKE, env=env) as server:
        yield server


@pytest.mark.parametrize("which", ["roomy", "cramped"])
def test_a_crowd_of_connections_stops_neither_a_restart_nor_a_request(request, which):
    server = request.getfixturevalue(which)
    raise_file_limit()
    stream = Stream(server, "[[slow:0.02]]", max_tokens=150)
    wait_for(lambda: stream.tokens)
    engine = psutil.Process(server.health()["engine_pid"])
    address = server.http.base_url.host, server.http.base_url.port
    with contextlib.ExitStack() as crowd:
        for number in range(CROWD + 200):
            crowd.enter_context(socket.create_connection(address)).sendall(b"GET /"[: number % 2])
            if number == CROWD:
                engine.parent().kill()  # so the next engine takes a process and new descriptors
        assert server.http.get("/live").status_code == 200
        body = {"messages": user(image_part(noise(64, 64, 1))), "max_tokens": 2}
        assert server.http.post(CHAT, json=body | {"response_format": SCHEMA}).status_code == 200
        assert len(stream.wait().tokens) == 150
    assert wait_for(lambda: server.health()["restarts"]) == 1


def test_a_connection_that_sends_nothing_or_half_a_head_is_dropped(tmp_path):
    env = patched(tmp_path, "from vlserve.http import connections; connections.STALL_SECONDS = 1")
    with Server(tiny("llama"), runner=FAKE, env=env) as server:
        address = server.http.base_url.host, server.http.base_url.port
        with (
            socket.create_connection(address, 30) as silent,
            socket.create_connection(address, 30) as half,
        ):
            half.sendall(b"GET /v1/models HTTP/1.1\r\nho")
            assert (silent.recv(12), half.recv(12)) == (b"", b"HTTP/1.1 408")


def test_a_container_whose_memory_is_mostly_tmpfs_is_told_that_there_is_too_little(tmp_path):
    limit, taken = 8 << 30, (8 << 30) - (100 << 20)
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(str(limit))
    (tmp_path / "memory.stat").write_text(f"anon 0\nfile {taken}\nshmem {taken}\n")
    code = f"""
from vlserve import resources
root = resources.Path({str(tmp_path)!r})
resources.available_memory.__defaults__ = root, root / "own"
"""
    with Server(tiny("llama"), env=patched(tmp_path, code), wait=False) as server:
        wait_for(lambda: server.process.poll() is not None or "ready at" in server.log(), 300)
        assert "not enough memory: 100.0 MiB is free" in server.log()
        assert server.process.returncode == 2


def test_a_whole_reply_counts_towards_the_limit_on_bytes(tmp_path):
    # Unread tokens have a bound of their own, which they pass if the engine outruns the server.
    env = patched(tmp_path, "from vlserve.supervisor import backlog; backlog.SHARE = 0.01")
    with Server(tiny("qwen2_vl"), *ROOMY, runner=FAKE, env=env) as server:
        fits = server.http.post(CHAT, json=HEAVY | {"n": 16, "max_tokens": 200})
        assert len(fits.content) > 3 << 20
        assert [len(c["logprobs"]["content"]) for c in fits.json()["choices"]] == [200] * 16
        too_large = server.http.post(CHAT, json=HEAVY | {"n": 16, "max_tokens": 3000})
        assert error_of(too_large, 400)["code"] == "reply_too_large"
        wait_for(lambda: server.metric("vllm:num_requests_running") == 0)
        assert server.http.post(CHAT, json={"messages": say("Hi")}).status_code == 200


def test_tokens_do_not_pile_up_behind_a_stream_that_is_not_read(roomy):
    def wide_steps():
        name = "vllm:iteration_tokens_total"
        return roomy.metric(f"{name}_count") - roomy.metric(f"{name}_bucket", le="50.0")

    body = HEAVY | {"n": 64, "max_tokens": 3000, "stream": True}
    steps, failed = wide_steps(), roomy.metric("vlserve:requests_failed_total")
    # Steps are slow until the stream has begun, or it might fail before it has its status.
    with raw_post(roomy.url, {"messages": user("[[slow:0.1]]")}):
        wait_for(lambda: roomy.metric("vllm:num_requests_running") == 1)
        unread = raw_post(roomy.url, body, receive_buffer=1024)
        unread.recv(1)
    with unread:
        wait_for(lambda: wide_steps() > steps)
        wait_for(lambda: roomy.metric("vllm:num_requests_running") == 0, 30)
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        with unread.makefile("rb") as lines:
            last = next(text for text in lines if text.startswith(b'data: {"error"'))
    assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == "request_stalled"
    assert roomy.metric("vlserve:requests_failed_total") == failed + 64
    assert wide_steps() - steps < body["max_tokens"]


def test_a_pause_of_all_processes_during_a_decode_fails_no_image(roomy):
    def ask(seed):
        body = {"messages": user(image_part(noise(64, 64, seed))), "max_tokens": 1}
        return roomy.http.post(CHAT, json=body).status_code

    assert ask(2) == 200
    front = psutil.Process(roomy.pid)
    everyone = [front, *front.children(recursive=True)]
    workers = [p for p in everyone if "vlserve.multimodal.worker" in p.cmdline()]
    for worker in workers:
        worker.suspend()
    with ThreadPoolExecutor() as pool:
        status = pool.submit(ask, 3)
        time.sleep(0.3)
        for blow, seconds in ((signal.SIGSTOP, 4.5), (signal.SIGCONT, 0)):
            for process in everyone:
                os.kill(process.pid, blow)
            time.sleep(seconds)
        assert status.result() == 200
    assert "media_" not in roomy.log()


def test_a_data_folder_that_vanishes_fails_its_batch_and_keeps_the_next(tmp_path):
    flags = (tiny("llama"), "--data-dir", tmp_path / "data")
    with Server(*flags, runner=FAKE) as server:
        lines = [line("quick", max_tokens=1), line("endless", "[[slow:0.1]]")]
        lost = submit(server.client, lines)
        wait(server.client, lost, lambda batch: batch.request_counts.completed)
        (tmp_path / "data").rename(tmp_path / "gone")  # in one step, as the server may make it anew
        shutil.rmtree(tmp_path / "gone")
        lost = wait(server.client, lost)
        assert (lost.status, lost.errors.data[0].code) == ("failed", "file_missing")
        later = submit(server.client, numbered(3))
    with Server(*flags, runner=FAKE) as server:
        assert_each_answered_once(server.client, wait(server.client, later), 3)
