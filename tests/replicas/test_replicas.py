"""Two replicas on a real local Ray."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from replay.sources import read_capture
from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.load import Stream, noise_url
from tests.support.server import FAKE, Server, environment, wait_for
from tests.support.upstreams import free_port
from vlserve.children import has_exited
from vlserve.config import Settings
from vlserve.errors import UsageError

pytest.importorskip("ray.serve")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    capture = tmp_path_factory.mktemp("capture")
    flags = ("--replicas", 2, "--record", capture, "--api-key", "secret")
    brake = Brake(tmp_path_factory.mktemp("brake"), FAKE)
    with Server(tiny("qwen2_vl"), *flags, env=brake.env) as server:
        server.capture, server.brake = capture, brake
        yield server


def by_replica(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {s.labels["replica"]: s.value for f in families for s in f.samples if s.name == name}


def ask(server, content, **more):
    messages = [{"role": "user", "content": content}]
    return server.client.chat.completions.create(model="any", messages=messages, **more)


def test_health_lists_both_replicas_and_errors_keep_their_shape(server):
    health = server.health()
    assert [replica["status"] for replica in health["replicas"]] == ["ok", "ok"]
    assert len({replica["pid"] for replica in health["replicas"]}) == 2
    assert ask(server, "[[say:hello]]").choices[0].message.content == "hello"
    refused = server.http.post("/v1/chat/completions", content=b"{")
    assert refused.status_code == 400 and "JSON" in refused.json()["error"]["message"]
    assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401


def test_engines_run_at_the_servers_priority(server):
    engines = [psutil.Process(replica["engine_pid"]) for replica in server.health()["replicas"]]
    assert [engine.nice() for engine in engines] == [psutil.Process(server.pid).nice()] * 2


def test_many_streams_run_at_once_on_both_and_stop_when_their_clients_leave(server):
    streams = [ask(server, f"[[slow:0.05]] {i}", stream=True, max_tokens=2000) for i in range(24)]
    wait_for(lambda: server.metric("vllm:num_requests_running") == 24)
    assert min(by_replica(server, "vllm:num_requests_running").values()) > 5
    for stream in streams:
        stream.close()
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0, 20)


def test_later_turns_go_to_the_replica_that_has_the_image(server):
    for image in range(4):
        part = {"type": "image_url", "image_url": {"url": noise_url(image, (200, 200))}}
        usages = [
            ask(server, [part, {"type": "text", "text": f"turn {turn}"}], max_tokens=1).usage
            for turn in range(4)
        ]
        assert all(usage.prompt_tokens_details.cached_tokens >= 48 for usage in usages[1:])


def test_a_batch_is_spread_over_both(server):
    before = by_replica(server, "vllm:generation_tokens_total")
    lines = [
        {
            "custom_id": str(i),
            "method": "POST",
            "url": "/v1/completions",
            "body": {"prompt": f"[[slow:0.02]] {i}", "max_tokens": 5},
        }
        for i in range(40)
    ]
    client = server.client
    content = "\n".join(map(json.dumps, lines)).encode()
    file = client.files.create(file=("lines.jsonl", content), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_for(lambda: client.batches.retrieve(batch.id).status == "completed")
    assert client.batches.retrieve(batch.id).request_counts.completed == 40
    after = by_replica(server, "vllm:generation_tokens_total")
    assert all(after[replica] > before[replica] for replica in before)


def test_one_capture_has_both_replicas_requests_and_an_engines_fault(server):
    def recorded():
        return read_capture("capture", sorted(server.capture.glob("*.jsonl")))

    before, tokens = recorded(), by_replica(server, "vllm:generation_tokens_total")
    with server.brake.slowing():  # a fault reaches the capture only along with an open request
        streams = [Stream(server, f"[[slow:0.05]] record {i}", max_tokens=30) for i in range(8)]
        wait_for(lambda: all(stream.tokens for stream in streams))
        os.kill(server.health()["replicas"][0]["engine_pid"], signal.SIGKILL)
    assert [stream.wait().finish_reason for stream in streams] == ["length"] * 8
    after = by_replica(server, "vllm:generation_tokens_total")
    assert all(after[replica] > tokens[replica] for replica in tokens)
    assert len(recorded().requests) == len(before.requests) + 8
    assert [incident.kind for incident in wait_for(lambda: recorded().incidents, 10)] == ["death"]


def test_a_frozen_replica_hides_nothing_of_the_other(server):
    frozen, other = (replica["pid"] for replica in server.health()["replicas"])
    os.kill(frozen, signal.SIGSTOP)
    try:
        wait_for(lambda: [r["pid"] for r in server.health()["replicas"]] == [other], 15)
        wait_for(lambda: len(by_replica(server, "vllm:generation_tokens_total")) == 1, 10)
    finally:
        os.kill(frozen, signal.SIGCONT)
    wait_for(lambda: len(server.health()["replicas"]) == 2)


def test_killing_a_replica_fails_only_its_open_streams_and_ray_replaces_it(server):
    with ThreadPoolExecutor(8) as threads:
        with server.brake.slowing():
            streams = [Stream(server, f"[[slow:0.03]] kill {i}", max_tokens=150) for i in range(8)]
            wait_for(lambda: all(stream.tokens for stream in streams))
            wholes = [threads.submit(ask, server, f"whole {i}", max_tokens=150) for i in range(8)]
            wait_for(lambda: server.metric("vllm:num_requests_running") == 16)
            victim = server.health()["replicas"][0]
            os.kill(victim["pid"], signal.SIGKILL)
        assert [whole.result().usage.completion_tokens for whole in wholes] == [150] * 8
    endings = {stream.wait().finish_reason or stream.error.code for stream in streams}
    assert endings == {"length", "unavailable"}
    assert server.http.get("/health").status_code == 200
    wait_for(lambda: len(server.health()["replicas"]) == 2, 120)
    assert victim["pid"] not in [replica["pid"] for replica in server.health()["replicas"]]


def test_sigterm_to_rays_daemons_too_drains_and_leaves_no_process(server):
    children = psutil.Process(server.pid).children(recursive=True)
    stream = Stream(server, "[[slow:0.03]]", max_tokens=40)
    wait_for(lambda: stream.tokens)
    for child in psutil.Process(server.pid).children():  # as a signal to the group does
        child.terminate()
    server.process.terminate()
    assert stream.wait().finish_reason == "length"
    assert server.process.wait(60) == 0
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_a_flag_that_only_a_replica_can_refuse_is_named_with_no_traceback(tmp_path):
    flags = ("--replicas", 1, "--chat-template", tmp_path / "missing.jinja")
    with Server(tiny("llama"), *flags, runner=FAKE, wait=False) as server:
        assert server.process.wait(300) == 2
        assert server.log().splitlines()[-1].startswith("Error: --chat-template")
        assert "Traceback" not in server.log()


def test_a_replica_of_two_ranks_answers_and_all_ends_when_its_own_ray_dies():
    with Server(tiny("llama"), "--replicas", 1, "-tp", 2, "--device", "cpu") as server:
        assert ask(server, "Hello", max_tokens=3).usage.completion_tokens == 3
        leader = psutil.Process(server.health()["replicas"][0]["engine_pid"])
        (follower,) = leader.children()
        next(c for c in psutil.Process(server.pid).children() if c.name() == "raylet").kill()
        assert server.process.wait(120) == 1
        assert "gives up" in server.log()
        wait_for(lambda: has_exited(leader) and has_exited(follower))


HOST_A_RAY = """
import sys
from vlserve.replicas import local
local.configure()
print("address", local.start(2), flush=True)
sys.stdin.read()
"""


def test_a_serve_config_file_and_the_command_both_join_a_running_ray(tmp_path):
    from vlserve.replicas.local import PRIVATE

    env = environment(FAKE, **PRIVATE, RAY_AUTH_TOKEN="a" * 64)
    port = free_port()
    arguments = {"model": str(tiny("llama")), "data_dir": str(tmp_path), "api_key": "secret\n"}
    application = {"import_path": "vlserve.replicas.application:build", "args": arguments}
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    (tmp_path / "serve.yaml").write_text(json.dumps(config))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOST_A_RAY], env=env, **pipes) as ray:
        env["RAY_ADDRESS"] = next(x for x in ray.stdout if x.startswith("address")).split()[1]
        serve = Path(sys.executable).with_name("serve")
        subprocess.run(
            [serve, "run", "--non-blocking", tmp_path / "serve.yaml"], env=env, check=True
        )

        def post(key):
            body = {"prompt": "[[say:hi]]", "stream": True}
            url = f"http://127.0.0.1:{port}/v1/completions"
            headers = {"authorization": f"Bearer {key}"}
            return httpx.post(url, json=body, headers=headers, trust_env=False, timeout=60)

        def answer():
            try:
                return (reply := post("secret")).status_code == 200 and reply.text
            except httpx.TransportError:
                return None

        assert wait_for(answer, 120).endswith("data: [DONE]\n\n")
        assert post("wrong").status_code == 401
        with Server(tiny("llama"), "--replicas", 1, "--threads", 1, env=env) as joined:
            assert ask(joined, "[[say:joined]]").choices[0].message.content == "joined"
            assert env["RAY_ADDRESS"] in joined.log()


def test_a_replica_takes_a_gpu_for_each_rank_or_else_its_share_of_the_cores():
    from vlserve.replicas.cluster import share

    gpus, settings = [{"CPU": 16, "GPU": 6}], Settings(replicas=3, tensor_parallel_size=2)
    assert share(settings, gpus, may_grow=False) == (1, 2)
    assert share(settings, [{"CPU": 16}, {"CPU": 5}], may_grow=False) == (5, 0)
    settings = Settings(replicas=2, tensor_parallel_size=4)
    assert share(settings, gpus, may_grow=True) == (1, 4)
    with pytest.raises(UsageError, match="needs 8 GPUs, and there are 6: use --replicas 1"):
        share(settings, gpus, may_grow=False)
