"""Reasoning in each protocol, with a template that opens it."""

import pytest

from tests.support.chats import CHAT, events, say, user
from tests.support.server import FAKE, Server
from tests.support.thinking import FREE, thinker

THOUGHT = "Two and two.\n</think>\n\n4"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = thinker(tmp_path_factory.mktemp("thinker"))
    with Server(folder, "--reasoning-parser", "qwen3", runner=FAKE) as running:
        yield running


def parts(server, text, **fields):
    """The reasoning and the content, checked to be the same whole and streamed."""
    body = {"messages": say(text), **fields}
    message = server.http.post(CHAT, json=body).json()["choices"][0]["message"]
    chunks = events(server.http.post(CHAT, json=body | {"stream": True}).text)
    keys = ("reasoning", "reasoning_content", "content")
    whole = [message.get(key) or "" for key in keys]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert ["".join(delta.get(key) or "" for delta in deltas) for key in keys] == whole
    assert whole[0] == whole[1]
    return tuple(whole[1:])


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (THOUGHT, {}, ("Two and two.", "4")),
        (f"<think>\n{THOUGHT}", FREE, ("Two and two.", "4")),
        ("4", FREE, ("", "4")),
        ("4", {"reasoning_effort": "none"}, ("", "4")),
        ("QZ</think>4", {"max_tokens": 1}, ("Q", "")),
        (THOUGHT, {"include_reasoning": False}, ("", "4")),
        (THOUGHT, {"separate_reasoning": False}, ("", THOUGHT)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_chat_has_its_reasoning_apart(server, text, fields, expected):
    assert parts(server, text, **fields) == expected


def test_a_call_in_the_reasoning_is_not_made(server):
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    body = {"messages": say(f"{call}</think>{call}"), "tools": [{"function": {"name": "f"}}]}
    message = server.http.post(CHAT, json=body).json()["choices"][0]["message"]
    assert (message["reasoning"], len(message["tool_calls"])) == (call, 1)


def test_a_response_has_a_reasoning_item_that_can_be_sent_back(server):
    responses, asked = server.strict_client.responses, say("QZ</think>4")
    with responses.stream(model="any", input=asked) as stream:
        said = [e.delta for e in stream if e.type == "response.reasoning_text.delta"]
        first = stream.get_final_response()
    assert ("".join(said), first.output[0].content[0].text, first.output_text) == ("QZ", "QZ", "4")
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    turn = {"role": "assistant", "content": "4", "reasoning_content": "QZ"}
    expected = server.http.post("/tokenize", json={"messages": [*asked, turn, *user("So?")]})
    counted = responses.input_tokens.count(input=[*asked, *first.output, *user("So?")])
    assert counted.input_tokens == expected.json()["count"]


def test_a_message_has_a_thinking_block_unless_thinking_is_disabled(server):
    def blocks(text, thinking):
        request = {"model": "any", "messages": say(text), "max_tokens": 99, "thinking": thinking}
        with server.anthropic.messages.stream(**request) as stream:
            content = stream.get_final_message().content
        return [(block.type, getattr(block, block.type)) for block in content]

    enabled = blocks(THOUGHT, {"type": "enabled", "budget_tokens": 50})
    assert enabled == [("thinking", "Two and two."), ("text", "4")]
    assert blocks("4", {"type": "disabled"}) == [("text", "4")]
