"""The Messages API, through the `anthropic` client with every reply checked against its types."""

import anthropic
import pytest

from tests.support.chats import plain_image, say, user

MESSAGES = "/v1/messages"
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("look", "zoom")]
CALLS = (
    'Wait.\n<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "zoom", "arguments": {}}\n</tool_call>'
)
DATA = plain_image()["image_url"]["url"].partition(",")[2]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": DATA}}


def blocks(message):
    kept = {"type", "text", "thinking", "name", "input"}
    return [block.model_dump(include=kept) for block in message.content]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def whole_and_streamed(server, messages, **fields):
    request = {"model": "any", "messages": messages, "max_tokens": 300, **fields}
    whole = server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert blocks(streamed) == blocks(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def chat_tokens(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["count"]


def test_a_system_prompt_and_an_image_make_the_prompt_of_the_same_chat(server):
    messages, system = user(IMAGE, "[[say:Teal.]]"), [{"type": "text", "text": "Be brief."}]
    message = whole_and_streamed(server, messages, system=system)
    assert (message.content[0].text, message.stop_reason) == ("Teal.", "end_turn")
    chat = [{"role": "system", "content": "Be brief."}, *user(plain_image(), "[[say:Teal.]]")]
    counted = server.anthropic.messages.count_tokens(model="any", messages=messages, system=system)
    assert prompt_tokens(message) == counted.input_tokens == chat_tokens(server, chat)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"max_tokens": 2}, ("AB", "max_tokens", None)),
        ({"stop_sequences": ["X", "CD"]}, ("AB", "stop_sequence", "CD")),
        ({"stop_sequences": ["A"]}, ("", "stop_sequence", "A")),
    ],
)
def test_an_answer_says_why_it_stopped(server, fields, ending):
    message = whole_and_streamed(server, say("ABCDE"), **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_final_assistant_message_is_continued(server):
    started = [*say("rest"), {"role": "assistant", "content": "ABC"}]
    expected = chat_tokens(server, started, continue_final_message=True)
    assert prompt_tokens(whole_and_streamed(server, started)) == expected


def test_calls_come_as_blocks_and_their_results_go_back(server):
    first = whole_and_streamed(server, say(CALLS), tools=TOOLS)
    assert first.stop_reason == "tool_use"
    assert blocks(first) == [
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "name": "look", "input": {"at": "é"}},
        {"type": "tool_use", "name": "zoom", "input": {}},
    ]
    look, zoom = ({"type": "tool_result", "tool_use_id": call.id} for call in first.content[1:])
    results = [look | {"content": [IMAGE]}, zoom | {"content": "[[say:Seen.]]", "is_error": True}]
    messages = [*say(CALLS), {"role": "assistant", "content": first.content}, *user(*results)]
    second = whole_and_streamed(server, messages, tools=TOOLS)
    assert second.content[0].text == "Seen."
    assert prompt_tokens(second) > prompt_tokens(first) + first.usage.output_tokens


def test_one_call_at_a_time(server):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = whole_and_streamed(server, say(CALLS), tools=TOOLS, tool_choice=choice)
    assert [block.type for block in message.content] == ["text", "tool_use"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user("a", {"type": "audio"})}, "messages[0].content[1].type"),
        ({"messages": user({"type": "image"})}, "messages[0].content[0].source"),
        (
            {
                "messages": user({**IMAGE, "source": {"type": "base64", "data": "AAAA"}}),
                "system": "x",
            },
            "messages[0].content[0].source",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"stop_sequences": ["x" * 257]}, "stop_sequences"),
        ({"temperature": -1}, "temperature"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_has_anthropics_shape_and_points_into_the_clients_body(server, fields, param):
    response = server.http.post(MESSAGES, json={"messages": user("Hi"), **fields})
    assert response.status_code == 400
    assert anthropic.types.ErrorResponse(**response.json()).error.type == "invalid_request_error"
    assert response.json()["error"]["param"] == param


def test_errors_from_before_the_route_have_anthropics_shape_too(server):
    missing = server.http.get(f"{MESSAGES}/batches")
    foreign = server.http.post(MESSAGES, headers={"origin": "http://other.example"})
    kinds = [anthropic.types.ErrorResponse(**r.json()).error.type for r in (missing, foreign)]
    assert kinds == ["not_found_error", "permission_error"]


def test_a_fault_in_mid_stream_is_raised(server):
    with pytest.raises(anthropic.APIStatusError, match="non-finite"):
        request = {"model": "any", "messages": user("[[fault:nan@3]]"), "max_tokens": 9}
        list(server.anthropic.messages.create(**request, stream=True))
