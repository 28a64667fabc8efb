"""How `vlserve serve` starts and ends."""

import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.chats import CHAT, error_of, events, say, user
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, Server, wait_for
from vlserve.config import Settings
from vlserve.http import host

ENDLESS = {"messages": user("[[slow:0.1]]"), "stream": True}


def refusal(model, *flags):
    with Server(model, *flags, runner=FAKE, wait=False) as server:
        assert server.process.wait(120) == 2
        assert "Traceback" not in server.log()
        return server.log().splitlines()


def test_a_taken_port_is_one_line_before_anything_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (line,) = refusal("/no/such/model", "--port", taken.getsockname()[1])
    assert "the port is in use" in line


def test_a_wrong_model_is_one_line():
    _loading, line = refusal("/no/such/model")
    assert line == "Error: cannot load /no/such/model: there is no such folder"


def test_a_bundle_folder_that_cannot_be_made_is_warned_of_at_the_start():
    warning, *_ = refusal("/no/such/model", "--crash-dump-folder", f"{__file__}/crashes")
    assert "WARNING Crash bundles cannot be written" in warning


def test_probes_answer_while_the_model_downloads_and_a_signal_ends_that(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        env = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_ETAG_TIMEOUT": "600", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        with Server("acme/eye", runner=FAKE, env=env, wait=False) as server:
            server.url = wait_for(lambda: re.search(r"answer on (\S+)\.", server.log()))[1]
            health = server.http.get("/health")
            assert (health.status_code, health.json()["status"]) == (503, "starting")
            assert server.http.get("/live").status_code == 200
            response = server.http.post(CHAT, json={"messages": say("Hi")})
            assert error_of(response, 503)["code"] == "unavailable"
            assert response.headers["retry-after"]
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 0


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones():
    with Server(tiny("qwen2_vl"), runner=FAKE) as server:
        children = psutil.Process(server.pid).children(recursive=True)
        engine = psutil.Process(server.health()["engine_pid"])
        body = {"messages": user(f"[[slow:0.05]][[say:{'A' * 40}]]"), "stream": True}
        with server.http.stream("POST", CHAT, json=body) as stream:
            engine.suspend()  # the request stays open for as long as the checks take
            server.process.terminate()
            wait_for(lambda: server.health()["status"] == "draining")
            assert server.http.get("/health").status_code == 503
            assert server.http.get("/live").status_code == 200
            assert error_of(server.http.post(CHAT, json=body), 503)["code"] == "unavailable"
            engine.resume()
            choices = [event["choices"][0] for event in events(stream.read().decode())]
        assert "".join(choice["delta"]["content"] for choice in choices) == "A" * 40
        assert server.process.wait(60) == 0
        assert psutil.wait_procs(children, 30)[1] == []
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("seconds", [0.3, 600], ids=["the deadline", "a second signal"])
def test_a_drain_that_is_cut_short_tells_the_open_requests(seconds):
    with (
        Server(tiny("llama"), "--drain-timeout", seconds, runner=FAKE) as server,
        server.http.stream("POST", CHAT, json=ENDLESS) as stream,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(server.http.post, CHAT, json={**ENDLESS, "stream": False})
        wait_for(lambda: server.metric("vllm:num_requests_running") == 2)
        server.process.send_signal(signal.SIGINT)
        if seconds > 1:
            wait_for(lambda: server.health()["status"] == "draining")
            server.process.send_signal(signal.SIGINT)
        assert events(stream.read().decode())[-1]["error"]["code"] == "unavailable"
        assert error_of(whole.result(), 503)["code"] == "unavailable"
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("address", "key", "warned"),
    [
        ("0.0.0.0", None, True),
        ("0.0.0.0", "k", False),
        ("::1", None, False),
        ("localhost", None, False),
    ],
)
def test_listening_beyond_loopback_with_no_key_is_warned_of(address, key, warned, caplog):
    host.warn_if_open(Settings(host=address, api_key=key))
    assert ("no --api-key" in caplog.text) == warned
