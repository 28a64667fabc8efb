"""Constraints and sampling fields through a real engine. Random weights try whatever is allowed."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.chats import CHAT, error_of, events, plain_image, user
from tests.support.checkpoints import tiny
from tests.support.server import Server


class Crop(BaseModel):
    corner: Literal["top", "bottom"]
    sharpen: bool


class Rotate(BaseModel):
    degrees: Literal[90, 180]


CLOSED = {"additionalProperties": False}
TOOLS = [openai.pydantic_function_tool(Crop), openai.pydantic_function_tool(Rotate)]


@pytest.fixture(scope="module")
def real():
    with Server(tiny("qwen3_vl"), "--deterministic") as running:
        yield running


def ask(server, **fields):
    body = {"messages": user("Go."), "temperature": 1, "seed": 1, "max_tokens": 600, **fields}
    response = server.http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def texts(choices):
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Crop"}}])
def test_a_required_or_named_call_fits_its_schema(real, choice):
    with real.client.chat.completions.stream(
        model="any",
        messages=user(plain_image(), "Go."),
        tools=TOOLS,
        tool_choice=choice,
        parallel_tool_calls=False,
        n=8,
        seed=1,
        temperature=5,
    ) as stream:
        choices = stream.get_final_completion().choices
    assert {(c.finish_reason, len(c.message.tool_calls)) for c in choices} == {("tool_calls", 1)}
    kinds = {type(c.message.tool_calls[0].function.parsed_arguments) for c in choices}
    assert kinds == ({Crop, Rotate} if choice == "required" else {Crop})


def test_constrained_and_free_requests_run_side_by_side_as_they_do_alone(real):
    requests = [
        {"structured_outputs": {"regex": r"[a-f]{20}-\d\d"}},
        {"structured_outputs": {"choice": ["yes", "nö"]}},
        {"structured_outputs": {"json": json.dumps(Crop.model_json_schema() | CLOSED)}},
        {"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}},
        {"max_tokens": 30, "ignore_eos": True},
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        together = list(pool.map(lambda fields: texts(ask(real, **fields))[0], requests))
    assert together == [texts(ask(real, **fields))[0] for fields in requests]
    assert re.fullmatch(r"[a-f]{20}-\d\d", together[0])
    assert together[1] in ("yes", "nö")
    Crop.model_validate_json(together[2])
    assert re.fullmatch(r"\(*x\)*", together[3])


def test_bias_and_penalties_reach_the_sampler(real):
    a, b = real.http.post("/tokenize", json={"prompt": "QZ"}).json()["tokens"]
    fields = {"temperature": 0, "max_tokens": 60, "ignore_eos": True, "return_token_ids": True}
    assert texts(ask(real, **fields, logit_bias={a: 100, b: 50})) == ["Q" * 60]
    (penalised,) = texts(ask(real, **fields, logit_bias={a: 100, b: 50}, frequency_penalty=2))
    assert set(penalised) == {"Q", "Z"}


def test_choices_share_one_prefill(real):
    before = real.metric("vllm:prefix_cache_hits_total")
    assert len(set(texts(ask(real, messages=user("J" * 640), n=4, max_tokens=8)))) == 4
    assert real.metric("vllm:prefix_cache_hits_total") - before >= 3 * 624


def test_a_grammar_that_fails_in_mid_answer_leaves_its_prefix_to_others(real):
    shared = {"messages": user("K" * 640), "max_tokens": 9}
    dead_end = {"structured_outputs": {"regex": "[01]{3}x"}, "bad_words": ["x"]}
    assert "constraint" in error_of(real.http.post(CHAT, json=shared | dead_end), 400)["message"]
    usage = real.http.post(CHAT, json=shared).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 640


def test_constrained_choices_resume_unchanged_after_the_engine_is_killed(real):
    fields = {"structured_outputs": {"regex": "([a-c]{9}[0-9]){40}"}, "n": 2, "presence_penalty": 1}
    calm = texts(ask(real, **fields))
    body = {"messages": user("Go."), "temperature": 1, "seed": 1, "stream": True, **fields}
    engine = real.health()["engine_pid"]
    with real.http.stream("POST", CHAT, json=body) as response:
        os.kill(engine, signal.SIGKILL)
        choices = [event["choices"][0] for event in events(response.read().decode())]
    streamed = ["".join(c["delta"]["content"] for c in choices if c["index"] == i) for i in (0, 1)]
    assert streamed == calm
    assert re.fullmatch(fields["structured_outputs"]["regex"], calm[0])


@pytest.mark.parametrize("lead", [2, 100], ids=["before the engine", "in mid-answer"])
def test_a_grammar_whose_masks_take_minutes_fails_alone_with_no_restart(real, lead):
    regex = f"[01]{{{lead}}}" + "2?3?" * 20_000 + "4"
    sound = {"structured_outputs": {"regex": "([a-c]{9}[0-9]){40}"}}
    calm, restarts = texts(ask(real, **sound)), real.health()["restarts"]
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(ask, real, **sound)
        body = {"messages": user("Go."), "structured_outputs": {"regex": regex}, "n": 4}
        error = error_of(real.http.post(CHAT, json=body), 400)
    assert error["code"] == ("invalid_schema" if lead == 2 else "invalid_value")
    assert texts(beside.result()) == calm
    assert real.health()["restarts"] == restarts
