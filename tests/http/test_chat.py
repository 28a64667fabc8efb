import json

import openai
import pytest

from tests.support.chats import CHAT, error_of, events, plain_image, say, user

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("look", "zoom")]
CALLS = (
    'Wait.\n<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "zoom", "arguments": {}}\n</tool_call>'
)


def ask(server, messages, **fields):
    response = server.http.post(CHAT, json={"messages": messages, **fields})
    assert response.status_code == 200, response.text
    return events(response.text) if fields.get("stream") else response.json()


def whole_and_streamed(server, messages, **fields):
    """The reply as the `openai` client sees it, checked to be the same either way."""
    completions = server.client.chat.completions
    request = {"model": "any", "messages": messages, "seed": 1, **fields}
    whole = completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (ours.message.content or "") == theirs.message.content
        assert (ours.finish_reason, calls_of(ours)) == (theirs.finish_reason, calls_of(theirs))
        assert ours.logprobs == theirs.logprobs
    return whole


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def test_a_reply_has_openais_shape(server):
    reply = ask(server, say("Hello."), return_token_ids=True)
    (choice,) = openai.types.chat.ChatCompletion.model_validate(reply).choices
    assert (choice.message.content, choice.finish_reason) == ("Hello.", "stop")
    count = server.http.post("/tokenize", json={"messages": say("Hello.")}).json()["count"]
    assert reply["usage"]["prompt_tokens"] == count
    assert reply["usage"]["completion_tokens"] == len(choice.token_ids)


def test_a_stream_has_openais_shape_and_whole_characters(server):
    options = {"include_usage": True}
    *chunks, last = ask(server, say("é語🙂"), stream=True, stream_options=options)
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"]["role"] == "assistant"
    assert [c["delta"]["content"] for c in choices] == ["", "é", "語", "🙂", ""]
    assert [c["finish_reason"] for c in choices] == [None] * 4 + ["stop"]
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2 + 3 + 4 + 1)


def test_the_prompts_token_ids_come_once_and_only_if_asked_for(server):
    messages = user(plain_image(), "Hi")
    ids = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    fields = {"max_tokens": 2, "n": 2}
    assert "prompt_token_ids" not in ask(server, messages, **fields)
    assert ask(server, messages, **fields, return_token_ids=True)["prompt_token_ids"] == ids
    first, *rest = ask(server, messages, **fields, return_token_ids=True, stream=True)
    assert first["prompt_token_ids"] == ids
    assert not any("prompt_token_ids" in chunk for chunk in rest)


def test_streamed_token_ids_include_those_that_add_no_text(server):
    request = {"messages": say("🙂 STOP"), "return_token_ids": True, "stop": "TO"}
    streamed = [
        t for e in ask(server, **request, stream=True) for t in e["choices"][0]["token_ids"]
    ]
    assert streamed == ask(server, **request)["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("said", "stop", "content"),
    [
        ("one END two", "END", "one "),
        ("the image", ["mag"], "the i"),
        ("almost EN", ["END", ""], "almost EN"),
        ("a🙂b", ["🙂"], "a"),
        ("abc", ["abc"], ""),
    ],
)
def test_nothing_of_a_stop_string_leaks_and_nothing_before_it_is_lost(server, said, stop, content):
    (choice,) = whole_and_streamed(server, say(said), stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (content, "stop")


def test_a_stop_string_stops_the_engine_and_counts_as_a_success(server):
    before = server.metric("vllm:request_success_total", finished_reason="stop")
    reply = ask(server, user("[[slow:0.01]] go on"), stop=list("abcdefghijklmnopqrstuvwxyz "))
    assert reply["usage"]["completion_tokens"] == 1
    assert server.metric("vllm:request_success_total", finished_reason="stop") == before + 1


def test_stop_ids_end_the_answer_and_ignore_eos_passes_the_models_own(server):
    (b,) = server.http.post("/tokenize", json={"prompt": "B"}).json()["tokens"]
    assert ask(server, say("ABC"), stop_token_ids=[b])["choices"][0]["message"]["content"] == "A"
    reply = ask(server, say("ABC"), ignore_eos=True, max_completion_tokens=9, max_tokens=1)
    assert reply["usage"]["completion_tokens"] == 9
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("limit", [{}, {"max_tokens": "2048"}, {"max_completion_tokens": 10**30}])
def test_with_no_limit_or_a_larger_one_an_answer_may_fill_the_context(server, limit):
    context = server.client.models.list().data[0].max_model_len
    reply = ask(server, user("Q" * (context - 50)), **limit)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == context
    assert reply["choices"][0]["finish_reason"] == "length"


def test_logprobs_give_each_tokens_bytes_and_alternatives(server):
    (choice,) = whole_and_streamed(server, say("é!"), logprobs=True, top_logprobs=3).choices
    *scores, _stop = choice.logprobs.content
    assert [score.token for score in scores] == ["\\xc3", "\\xa9", "!"]
    assert bytes(byte for score in scores for byte in score.bytes).decode() == "é!"
    for score in scores:
        assert len(score.top_logprobs) == 3
        assert (score.top_logprobs[0].token, score.top_logprobs[0].logprob) == (
            score.token,
            score.logprob,
        )


def test_n_choices_differ_repeat_with_the_seed_and_count_the_prompt_once(server):
    request = {"messages": user("Count."), "max_tokens": 12, "temperature": 1}
    three, one = whole_and_streamed(server, **request, n=3), whole_and_streamed(server, **request)
    texts = [choice.message.content for choice in three.choices]
    assert len(set(texts)) == 3
    assert texts[0] == one.choices[0].message.content
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (
        one.usage.prompt_tokens,
        36,
    )


def test_a_stream_opens_its_choices_in_order_before_any_text(server):
    chunks = ask(server, say("Hi"), stream=True, n=3)
    opened = [(c["choices"][0]["index"], c["choices"][0]["delta"].get("role")) for c in chunks[:3]]
    assert opened == [(0, "assistant"), (1, "assistant"), (2, "assistant")]


def test_a_second_turn_reports_cached_tokens(server):
    first = user(plain_image(), "[[say:A teal field.]]")
    tokens = ask(server, first)["usage"]["prompt_tokens"]
    second = [*first, {"role": "assistant", "content": "A teal field."}, *say("Yes.")]
    assert ask(server, second)["usage"]["prompt_tokens_details"]["cached_tokens"] >= tokens - 16


def test_a_final_assistant_message_can_be_continued(server):
    def tokens(messages, **fields):
        return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]

    started = [*say("rest"), {"role": "assistant", "content": "ABC"}]
    opened = tokens(started, continue_final_message=True)
    assert opened[:-3] == tokens(say("rest"))
    assert ask(server, started, continue_final_message=True)["usage"]["prompt_tokens"] == len(
        opened
    )


def test_tool_calls_are_the_same_streamed_and_whole(server):
    (choice,) = whole_and_streamed(server, say(CALLS), tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert calls_of(choice) == [("look", '{"at": "é"}'), ("zoom", "{}")]
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_tool_choice_none_and_one_call_at_a_time(server):
    (choice,) = whole_and_streamed(server, say(CALLS), tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.finish_reason) == (CALLS, "stop")
    (choice,) = whole_and_streamed(
        server, say(CALLS), tools=TOOLS, parallel_tool_calls=False
    ).choices
    assert (calls_of(choice), choice.finish_reason) == ([("look", '{"at": "é"}')], "tool_calls")


def test_a_call_and_a_result_with_an_image_go_back_to_the_model(server):
    messages = say(CALLS)
    message = ask(server, messages, tools=TOOLS)["choices"][0]["message"]
    content = [plain_image(), {"type": "text", "text": "[[say:Teal.]]"}]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": content}
    request = {"messages": [*messages, message, result], "tools": TOOLS}
    assert ask(server, **request)["choices"][0]["message"]["content"] == "Teal."
    (image,) = server.http.post("/tokenize", json=request).json()["images"]
    assert image["param"] == "messages[2].content[0].image_url"


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": "3", "temperature": "0.5", "n": "1", "stream": "false", "logprobs": "False"},
        {"function_call": "auto", "length_penalty": "1.0", "prompt_logprobs": False},
        {"tools": [{"type": None, "function": {"name": "f", "parameters": None}}]},
        {"max_tokens": 3.0, "seed": "7", "top_k": -1, "logit_bias": {"5": "-3"}, "model": 4},
        dict.fromkeys(["stop", "n", "stream", "tools", "tool_choice", "seed", "response_format"]),
        {"model": "", "user": "u", "metadata": {"a": "b"}, "never_heard_of": [1], "store": True},
        {"best_of": 1, "suffix": "", "modalities": ["text"], "use_beam_search": "false"},
        {"tools": [], "tool_choice": "auto", "stream_options": {"include_usage": None}},
    ],
)
def test_what_is_plainly_meant_is_accepted(server, fields):
    reply = server.http.post(CHAT, json={"messages": user("Hi"), "max_tokens": 3, **fields}).json()
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("kind", [None, "text/plain", "application/x-www-form-urlencoded"])
def test_the_body_is_json_whatever_its_content_type(server, kind):
    body = json.dumps({"messages": say("Yes.")})
    reply = server.http.post(CHAT, content=body, headers={"content-type": kind} if kind else {})
    assert reply.json()["choices"][0]["message"]["content"] == "Yes."


def test_a_fault_before_the_first_token_keeps_its_status_even_for_a_stream(server):
    response = server.http.post(CHAT, json={"messages": user("[[fault:nan]]"), "stream": True})
    assert error_of(response, 500)["code"] == "engine_fault"
    assert response.headers["x-should-retry"] == "false"


def test_a_fault_in_mid_stream_is_the_last_event_and_ends_every_choice(server):
    *chunks, last = ask(server, user("[[fault:nan@3]]"), stream=True, n=2)
    assert chunks
    assert last["error"]["code"] == "engine_fault"


@pytest.mark.parametrize(
    ("choice", "arguments", "reason"),
    [("required", '{"a": "END"}', "tool_calls"), ("auto", '{"a": "', "stop")],
)
def test_a_stop_string_spares_a_required_call_and_a_cut_one_is_not_passed_off_as_whole(
    server, choice, arguments, reason
):
    written = '<tool_call>{"name": "f", "arguments": {"a": "END"}}</tool_call>'
    tools = [{"type": "function", "function": {"name": "f"}}]
    (got,) = ask(server, say(written), tools=tools, tool_choice=choice, stop="END")["choices"]
    assert got["message"]["tool_calls"][0]["function"]["arguments"] == arguments
    assert got["finish_reason"] == reason
