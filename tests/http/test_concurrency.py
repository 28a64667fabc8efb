"""Three ways in which servers of this kind have failed to run requests together."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai.resources  # left to first use, this import can deadlock between threads
import requests
import sseclient

from tests.support.chats import CHAT, COMPLETIONS, events, user
from tests.support.checkpoints import tiny
from tests.support.server import Server
from tests.support.step_log import LOGGED, LOGGED_FAKE, StepLog

ANSWER = "It depends on the weather, and on who is asking. " * 8


def in_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_five_chats_from_a_plain_client_run_together_and_reuse_their_turns(tmp_path):
    def converse(number):
        messages = []
        for turn in range(3):
            messages += user(f"{number}: question {turn} [[say:{ANSWER}]]")
            body = {
                "model": "not-the-served-one",
                "messages": messages,
                "max_tokens": "2048",
                "stop": ["<|im_end|>", "<|endoftext|>"],
                "stream": True,
            }
            headers = {"Accept": "application/json"}
            response = requests.post(url, data=json.dumps(body), headers=headers, stream=True)
            assert "Content-Type" not in response.request.headers
            *data, done = [event.data for event in sseclient.SSEClient(response).events()]
            choices = [json.loads(each)["choices"][0] for each in data]
            assert (done, choices[-1]["finish_reason"]) == ("[DONE]", "stop")
            answer = "".join(choice["delta"]["content"] for choice in choices)
            assert answer == ANSWER
            messages.append({"role": "assistant", "content": answer})

    steps = StepLog(tmp_path, together=5)
    with Server(tiny("qwen2_vl"), runner=LOGGED_FAKE, env=steps.env) as server:
        url = server.url + CHAT
        in_threads(5, converse)
        assert steps.largest()[0] == 5
        turns = re.findall(r"(\d+) tokens in \((\d+) cached", server.log())
        later = sorted((int(prompt), int(cached)) for prompt, cached in turns)[5:]
        assert len(later) == 10
        assert all(cached > prompt / 2 for prompt, cached in later)


def test_ten_requests_with_no_limit_run_together_in_a_cache_of_one_context(tmp_path):
    def ask(number):
        model = clients[number].models.list().data[0].id if number % 2 else ""
        return clients[number].chat.completions.create(model=model, messages=question(number))

    def question(number):
        return user(f"{number}? [[say:{'A' * 150}]]")

    steps = StepLog(tmp_path, together=10)
    # With drafts, an answer takes so few steps that it may end before the last client has asked.
    flags = ["--kv-cache-memory-bytes", 64 * 4096, "--no-speculative-decoding"]
    with Server(tiny("qwen2_vl"), *flags, runner=LOGGED_FAKE, env=steps.env) as server:
        assert "cache 4,096 tokens, context 4,096" in server.log()
        clients = [openai.OpenAI(base_url=f"{server.url}/v1", api_key="EMPTY") for _ in range(10)]
        replies = in_threads(10, ask)
        assert steps.largest()[0] == 10
        for number, reply in enumerate(replies):
            prompt = server.http.post("/tokenize", json={"messages": question(number)}).json()
            usage = reply.usage
            assert (usage.prompt_tokens, usage.completion_tokens) == (prompt["count"], 151)
            assert usage.total_tokens == prompt["count"] + 151


def test_twenty_long_prompts_finish_in_bounded_steps_with_no_flag_tuned(tmp_path):
    def stream(number):
        body = {
            "prompt": [(number + 1) * (i + 7) % 331 for i in range(1000)],
            "max_tokens": 1024,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return events(server.http.post(COMPLETIONS, json=body).text)[-1]["usage"]

    steps = StepLog(tmp_path, together=20)
    with Server(tiny("qwen2_vl"), runner=LOGGED, env=steps.env) as server:
        assert server.health()["status"] == "ok"
        usages = in_threads(20, stream)
        assert {(u["prompt_tokens"], u["completion_tokens"]) for u in usages} == {(1000, 1024)}
        sequences, tokens = steps.largest()
        assert sequences == 20
        assert tokens <= 2048
        assert server.health()["restarts"] == 0
