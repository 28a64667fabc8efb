"""Clients that leave, stall or come in crowds."""

import asyncio
import contextlib
import select
import socket
import time

import httpx
import pytest

from tests.support.chats import CHAT, error_of, events, raw_post, say, user
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, Server, environment, wait_for
from vlserve import server as whole_server
from vlserve.config import Settings
from vlserve.http import connections, host
from vlserve.serving.engine import EngineBackend

ENDLESS = user("[[slow:0.05]]")


@pytest.fixture(scope="module")
def small():
    flags = ["--max-num-seqs", 1, "--max-queued-requests", 1, "--max-num-batched-tokens", 16]
    flags += ["--max-request-bytes", "1M", "--max-queued-bytes", "1M"]
    flags += ["--allowed-media-domains", "127.0.0.1"]
    with Server(tiny("qwen2_vl"), *flags, runner=FAKE) as running:
        yield running


def wait_for_load(server, running, waiting=0):
    def load():
        return [server.metric(f"vllm:num_requests_{kind}") for kind in ("running", "waiting")]

    wait_for(lambda: load() == [running, waiting], what=f"{running} running, {waiting} waiting")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["", "Q" * 3500], ids=["decoding", "prefilling"])
def test_the_work_stops_when_the_client_leaves(small, prompt, stream):
    cancelled = small.metric("vlserve:requests_cancelled_total")
    with raw_post(small.url, {"messages": user(f"[[slow:0.1]]{prompt}"), "stream": stream}):
        wait_for_load(small, 1)
    wait_for_load(small, 0)
    assert small.metric("vlserve:requests_cancelled_total") == cancelled + 1
    assert small.metric("vllm:kv_cache_usage_perc") == 0


def test_a_full_queue_answers_429_until_a_waiting_client_leaves(small):
    with raw_post(small.url, {"messages": ENDLESS}):
        wait_for_load(small, 1)
        with raw_post(small.url, {"messages": ENDLESS, "stream": True}):
            wait_for_load(small, 1, 1)
            response = small.http.post(CHAT, json={"messages": say("No."), "stream": True})
            assert error_of(response, 429)["code"] == "overloaded"
            assert response.headers["retry-after"]
            assert small.http.get("/health").status_code == 200
        wait_for_load(small, 1, 0)
    wait_for_load(small, 0)
    assert small.http.post(CHAT, json={"messages": say("Yes.")}).is_success


def test_a_fetch_is_dropped_when_the_client_leaves(small):
    with socket.create_server(("127.0.0.1", 0)) as origin:
        origin.settimeout(60)
        url = f"http://127.0.0.1:{origin.getsockname()[1]}/never.png"
        part = {"type": "image_url", "image_url": {"url": url}}
        with raw_post(small.url, {"messages": user(part)}):
            fetch, _ = origin.accept()
        fetch.settimeout(20)  # under --media-timeout, which would end it too
        with fetch:
            while fetch.recv(4096):
                pass


def test_bytes_count_as_they_are_read_and_twelve_trickling_bodies_lose_them_first(small):
    def status():
        return small.http.post(CHAT, json={"messages": say("Hi"), "pad": " " * 300_000}).status_code

    with contextlib.ExitStack() as stack:
        uploads = [
            stack.enter_context(raw_post(small.url, b"{", length=1 << 20)) for _ in range(12)
        ]
        assert status() == 200  # what is declared does not count
        for upload in uploads:
            with contextlib.suppress(ConnectionError):  # from the seventh on, bytes are short
                upload.sendall(b" " * ((1 << 20) // 12 - 1000))
        # Once half of the bytes are free again, the rest may trickle on.
        deadline = time.monotonic() + 30
        while len(dropped := select.select(uploads, [], [], 0)[0]) < 6:
            assert time.monotonic() < deadline
            for upload in set(uploads) - set(dropped):
                with contextlib.suppress(ConnectionError):
                    upload.sendall(b" ")
            time.sleep(0.1)
        assert {upload.recv(12) for upload in dropped} == {b"HTTP/1.1 408"}
        assert status() == 200


def test_a_chunked_body_over_the_limit_gets_413(small):
    response = small.http.post(CHAT, content=iter([b" " * 100_000] * 11))
    error = error_of(response, 413)
    assert error["code"] == "request_too_large"
    assert "1048576" in error["message"]


def test_the_request_timeout_ends_a_request_wherever_it_is():
    with Server(tiny("llama"), "--request-timeout", 3, runner=FAKE) as server:
        with (
            raw_post(server.url, b"{", length=100) as uploading,
            raw_post(server.url, {"messages": ENDLESS}) as whole,
        ):
            streamed = server.http.post(CHAT, json={"messages": ENDLESS, "stream": True})
            assert uploading.recv(4096).startswith(b"HTTP/1.1 504")
            assert whole.recv(4096).startswith(b"HTTP/1.1 504")
        assert events(streamed.text)[-1]["error"]["code"] == "timeout"
        wait_for_load(server, 0)


@contextlib.asynccontextmanager
async def in_this_process(monkeypatch, folder):
    for name, value in environment(FAKE).items():
        monkeypatch.setenv(name, value)
    settings = Settings(model=str(tiny("llama")), port=0, data_dir=str(folder))
    server, listener = whole_server.Server(EngineBackend(settings)), host.listen(settings)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    async with host.hosting(server.app, listener, settings):
        try:
            await server.start()
            yield server.service, host.url_of(listener)
        finally:
            await server.stop()


async def test_stalled_clients_hold_up_no_one_and_are_dropped(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(whole_server, "REPORT_SECONDS", 0.05)
    caplog.set_level("INFO", "vlserve")
    heavy = {
        "messages": user("[[slow:0.01]]"),
        "stream": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
    async with (
        in_this_process(monkeypatch, tmp_path) as (service, url),
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client,
    ):
        with (
            raw_post(url, heavy, receive_buffer=1024),
            raw_post(url, b"{", length=100) as uploading,
        ):
            assert (await client.post(CHAT, json={"messages": say("Here.")})).is_success
            await asyncio.to_thread(wait_for, lambda: caplog.text.count("client left") == 2)
            assert service.backend.metrics.generation_tokens < 4000
            assert service.backend.admission.bytes == 0
            assert (await asyncio.to_thread(uploading.recv, 4096)).startswith(b"HTTP/1.1 408")
    assert "1 running, 0 waiting" in caplog.text
