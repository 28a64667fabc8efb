"""Other servers' fields are applied or refused."""

import json

import pytest

from tests.http.test_chat import CALLS, TOOLS, ask
from tests.support.chats import CHAT, error_of, say, user


def content(server, messages, **fields):
    return ask(server, messages, **fields)["choices"][0]["message"]["content"]


def test_another_name_for_a_field_is_applied(server):
    assert content(server, say("a END b"), stop="END", no_stop_trim=True) == "a END"


def test_a_prefix_message_is_continued(server):
    def count(**fields):
        return server.http.post("/tokenize", json=fields).json()["tokens"]

    started = {"role": "assistant", "content": "It is"}
    marked = count(messages=[*user("Sky?"), started | {"prefix": True}])
    assert marked == count(messages=[*user("Sky?"), started], continue_final_message=True)


def test_only_allowed_tools_are_called(server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    message = ask(server, say(CALLS), tools=TOOLS, tool_choice=choice)["choices"][0]["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["zoom"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input_ids": [1, 2, 3]}, "input_ids"),
        ({"logprob_token_ids": [1, 2]}, "logprob_token_ids"),
        ({"custom_logit_processor": "x"}, "custom_logit_processor"),
        ({"watermarking": {"key": 1}}, "watermarking"),
        ({"vllm_xargs": {"other": 1}}, "vllm_xargs"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ],
    ids=str,
)
def test_a_field_that_would_change_the_answer_is_refused(server, fields, param):
    error = error_of(server.http.post(CHAT, json={"messages": user("hi"), **fields}), 400)
    assert (error["param"], error["code"]) == (param, "unsupported_parameter")


@pytest.mark.parametrize("half", ["\ud83d", "\ude00", "\ude00\ud83d"])
def test_half_of_a_character_is_a_replacement_character(server, half):
    text = f"\\ud83d 🙂{half}\\{half}"
    reply = server.http.post(CHAT, content=json.dumps({"messages": say(text)})).json()
    mark = "\ufffd" * len(half)
    assert reply["choices"][0]["message"]["content"] == f"\\ud83d 🙂{mark}\\{mark}"
