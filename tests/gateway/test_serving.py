"""All that the front end speaks, through a gateway whose engine works."""

import json
import subprocess
import sys

import httpx
import psutil
import pytest

from replay.sources import open_source
from tests.gateway.asking import CHAT, Asked, chat, directly
from tests.support.server import environment, wait_for


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_the_engines_own(calm, stream):
    asked = Asked(calm, "Hello there", stream, max_tokens=9)
    assert asked.result == directly(calm.engine.url, asked.body)


def test_fields_that_we_do_not_know_pass_both_ways(calm):
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    body = chat("Unknown fields", sound, reflect={"a": [1]}, lora_path="x", max_tokens=2)
    reply = calm.http.post(CHAT, json=body).json()
    assert calm.engine.bodies("Unknown fields") == [body]
    assert reply["reflected"] == {"a": [1]} and "stop_reason" in reply["choices"][0]
    assert '"reflected":{"a":[1]}' in calm.http.post(CHAT, json=body | {"stream": True}).text


def test_a_loose_request_is_put_right_and_a_refusal_comes_back(calm):
    reply = calm.http.post(CHAT, json=chat("Hi", model="any", max_tokens="3"))
    assert reply.json()["usage"]["completion_tokens"] == 3
    for stream in (False, True):
        reply = calm.http.post(CHAT, json=chat("word " * 9000, stream=stream))
        assert reply.status_code == 400 and "8192" in reply.json()["error"]["message"]


def test_a_route_that_we_do_not_know_passes_with_the_engines_key(calm):
    reply = calm.http.put("/v1/embeddings?a=%20b", content=b"\x01raw", headers={"x-mine": "1"})
    seen = reply.json()
    assert (reply.status_code, seen["method"], seen["body"]) == (201, "PUT", "\x01raw")
    assert seen["path"] == "/v1/embeddings?a=%20b"
    assert (seen["headers"]["x-mine"], seen["headers"]["authorization"]) == ("1", "Bearer theirs")
    assert (
        calm.http.post("/tokenize", content=b'{ "prompt":"a"}').json()["body"] == '{ "prompt":"a"}'
    )
    assert calm.http.get("/nowhere").json() == {"detail": "Not Found"}


def test_nothing_reaches_the_engine_without_our_key(calm):
    with httpx.Client(base_url=calm.url, trust_env=False) as keyless:
        assert keyless.post("/v1/embeddings").status_code == 401
        assert keyless.get("/playground/nothing.js").status_code == 404
        assert "<html" in keyless.get("/").text


def test_completions(calm):
    whole = calm.client.completions.create(model="m", prompt="Once", max_tokens=4)
    chunks = calm.client.completions.create(model="m", prompt="Once", max_tokens=4, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert len(whole.choices[0].text.split()) == whole.usage.completion_tokens == 4


def test_responses_with_reasoning_and_a_stored_turn(calm):
    words = directly(calm.engine.url, chat("Hi [[think]]", max_tokens=5))[0]
    asking = {"model": "m", "input": "Hi [[think]]", "max_output_tokens": 5}
    whole = calm.client.responses.create(**asking)
    *_, last = calm.client.responses.create(**asking, stream=True)
    for response in (whole, last.response):
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert (response.output_text, response.usage.output_tokens) == (words, 5)
    calm.client.responses.create(model="m", input="Next turn", previous_response_id=whole.id)
    (sent,) = calm.engine.bodies("Next turn")
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "user"]


def test_messages_with_a_tool_call_and_a_count(calm):
    asking = {"model": "m", "messages": [{"role": "user", "content": "Use a tool"}]}
    asking["tools"] = [{"name": "say", "input_schema": {"type": "object"}}]
    whole = calm.anthropic.messages.create(**asking, max_tokens=3)
    with calm.anthropic.messages.stream(**asking, max_tokens=3) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        (call,) = message.content
        assert (message.stop_reason, call.id, call.name) == ("tool_use", "call_7", "say")
        assert len(call.input["words"].split()) == message.usage.input_tokens == 3
    assert calm.anthropic.messages.count_tokens(**asking).input_tokens == 3


def test_a_choice_ends_once_whatever_else_the_engines_chunks_say(calm):
    before = calm.metric("vllm:request_success_total")
    asked = Asked(calm, "[[loose]]", max_tokens=5)
    assert asked.result == directly(calm.engine.url, asked.body)
    assert calm.metric("vllm:request_success_total") == before + 1
    asking = {"model": "m", "messages": [{"role": "user", "content": "[[loose]]"}], "max_tokens": 3}
    with calm.anthropic.messages.stream(**asking, tools=[{"name": "say"}]) as stream:
        assert stream.get_final_message().stop_reason == "tool_use"


@pytest.mark.parametrize("include", [True, False])
def test_reasoning_comes_under_both_names_unless_it_is_unwanted(calm, include):
    reply = calm.http.post(CHAT, json=chat("[[think]]", include_reasoning=include)).json()
    message = reply["choices"][0]["message"]
    assert message.get("reasoning") == message.get("reasoning_content")
    assert len(message.get("reasoning", "").split()) == 3 * include


def test_a_batch(calm):
    bodies = {f"line-{number}": chat(f"Line {number}") for number in range(3)}
    lines = [{"custom_id": k, "method": "POST", "url": CHAT, "body": v} for k, v in bodies.items()]
    data = "\n".join(map(json.dumps, lines)).encode()
    file = calm.client.files.create(file=("in.jsonl", data), purpose="batch")
    batch = calm.client.batches.create(
        input_file_id=file.id, endpoint=CHAT, completion_window="24h"
    )
    done = wait_for(lambda: calm.client.batches.retrieve(batch.id).output_file_id)
    for line in map(json.loads, calm.client.files.content(done).text.splitlines()):
        text = line["response"]["body"]["choices"][0]["message"]["content"]
        assert text == directly(calm.engine.url, bodies.pop(line["custom_id"]))[0]
    assert not bodies


def test_health_metrics_and_the_capture(calm):
    before = calm.metric("vllm:generation_tokens_total", model_name="stand-in")
    asked = Asked(calm, "For the record", max_tokens=6).wait()
    assert calm.metric("vllm:generation_tokens_total") == before + 6
    assert calm.metric("http_requests_total", handler=CHAT) > 0
    assert "kv_cache_usage" not in calm.http.get("/metrics").text
    upstream = {"url": calm.engine.url, "status": "ok", "pid": calm.engine.survivors()[0]}
    assert calm.health() == {"status": "ok", "restarts": 0, "upstreams": [upstream]}

    def recorded():
        with open_source(calm.folder / "capture") as source:
            keys = [key for key, request in source.requests.items() if request.id == asked.id]
            return keys and source.outcomes.get(keys[0])

    assert wait_for(recorded).choices[0].text == asked.text
    assert not any("torch" in each.path for each in psutil.Process(calm.pid).memory_maps())


def test_a_client_that_leaves_stops_the_engines_work(calm):
    with calm.http.stream("POST", CHAT, json=chat("Long", max_tokens=10**6, stream=True)) as reply:
        next(reply.iter_lines())
    headers = {"authorization": "Bearer theirs"}
    metrics = f"{calm.engine.url}/metrics"
    wait_for(lambda: "running 0" in httpx.get(metrics, headers=headers, trust_env=False).text, 10)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--launch", "a", "--launch", "b"), "more --launch commands"),
        (("--port", "0"), "wants a valid API key"),
    ],
)
def test_a_mistake_gets_one_line(calm, tmp_path, flags, words):
    command = [sys.executable, "-m", "vlserve", "gateway", "--upstream", calm.engine.url, *flags]
    env = environment(VLSERVE_DATA_DIR=str(tmp_path))
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and words in done.stderr.splitlines()[-1]
