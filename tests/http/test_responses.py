"""The Responses API, through the `openai` client with every reply checked against its types."""

import json
import stat

import openai
import pytest

from tests.support.chats import CHAT, error_of, named_events, plain_image, user
from tests.support.server import wait_for

RESPONSES = "/v1/responses"
TOOLS = [
    {"type": "function", "name": name, "parameters": {"type": "object"}, "strict": False}
    for name in ("look", "zoom")
]
CALLS = (
    '[[say:Wait.\n<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "zoom", "arguments": {}}\n</tool_call>]]'
)
IMAGE = {"type": "input_image", "image_url": plain_image()["image_url"]["url"], "detail": "auto"}


@pytest.fixture
def responses(server):
    return server.strict_client.responses


def without_ids(response):
    kept = {"type", "status", "name", "arguments", "content"}
    items = [item.model_dump(include=kept, exclude_none=True) for item in response.output]
    return items, response.status, response.usage.total_tokens


def whole_and_streamed(responses, given, **fields):
    whole = responses.create(model="any", input=given, **fields)
    events = list(responses.create(model="any", input=given, **fields, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert without_ids(events[-1].response) == without_ids(whole)
    said = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(said) == whole.output_text
    return whole


def prompt_tokens(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["count"]


def test_a_stream_has_the_events_of_the_api_in_order(responses):
    with responses.stream(model="any", input="[[say:é語]]") as stream:
        kinds = [event.type.removeprefix("response.") for event in stream]
        assert stream.get_final_response().output_text == "é語"
    assert kinds == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]


def test_instructions_and_an_image_make_the_prompt_of_the_same_chat(server, responses):
    given = [{"role": "user", "content": [IMAGE, {"type": "input_text", "text": "[[say:Teal.]]"}]}]
    response = whole_and_streamed(responses, given, instructions="Be brief.")
    chat = [{"role": "system", "content": "Be brief."}, *user(plain_image(), "[[say:Teal.]]")]
    assert response.output_text == "Teal."
    assert response.usage.input_tokens == prompt_tokens(server, chat)
    counted = responses.input_tokens.count(input=given, instructions="Be brief.")
    assert counted.input_tokens == response.usage.input_tokens


def test_an_answer_that_is_cut_short_is_incomplete(responses):
    response = whole_and_streamed(responses, "[[say:ABCD]]", max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert (response.output_text, response.incomplete_details.reason) == ("AB", "max_output_tokens")


def test_calls_come_as_items_and_go_back_whole_by_reference_or_by_the_responses_id(responses):
    first = whole_and_streamed(responses, CALLS, tools=TOOLS)
    message, *calls = first.output
    assert message.content[0].text == "Wait."
    assert [(c.name, c.arguments) for c in calls] == [("look", '{"at": "é"}'), ("zoom", "{}")]
    output = [IMAGE, {"type": "input_text", "text": "[[say:Seen.]]"}]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call in calls
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        responses.create(model="any", tools=TOOLS, **fields)
        for fields in (
            {"input": [*user(CALLS), *first.output, *results]},
            {"input": [*user(CALLS), *references, *results]},
            {"input": results, "previous_response_id": first.id},
        )
    ]
    assert len({(second.output_text, second.usage.input_tokens) for second in seconds}) == 1
    assert seconds[0].output_text == "Seen."


def test_a_conversation_goes_on_without_its_earlier_instructions(server, responses):
    previous, chat = openai.omit, []
    for text in "ABC":
        fields = {"instructions": f"Say {text}.", "previous_response_id": previous}
        response = responses.create(model="any", input=f"[[say:{text}]]", **fields)
        chat += user(f"[[say:{text}]]")
        system = {"role": "system", "content": f"Say {text}."}
        assert response.usage.input_tokens == prompt_tokens(server, [system, *chat])
        chat.append({"role": "assistant", "content": text})
        previous = response.id


def test_a_response_is_kept_for_its_owner_until_it_is_deleted(server, responses):
    response = responses.create(model="any", input="[[say:Kept.]]", metadata={"a": "b"})
    assert responses.retrieve(response.id) == response
    (path,) = server.data_dir.rglob(f"{response.id}*")
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]
    responses.delete(response.id)
    assert not path.exists()
    for method in ("GET", "DELETE"):
        error_of(server.http.request(method, f"{RESPONSES}/{response.id}"), 404)


def test_with_store_false_nothing_is_kept(server, responses):
    before = set(server.data_dir.rglob("resp*"))
    response = responses.create(model="any", input="[[say:Gone.]]", store=False)
    assert set(server.data_dir.rglob("resp*")) == before
    again = server.http.post(RESPONSES, json={"input": "x", "previous_response_id": response.id})
    assert error_of(again, 400)["code"] == "previous_response_not_found"


def test_logprobs_cover_the_text(responses):
    response = whole_and_streamed(responses, "[[say:é!]]", top_logprobs=2)
    scores = response.output[0].content[0].logprobs
    assert bytes(byte for score in scores for byte in score.bytes).decode() == "é!"
    assert {len(score.top_logprobs) for score in scores} == {2}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": "Q" * 5000}, "input"),
        ({"input": [{"role": "boss", "content": "x"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        (
            {"input": user(IMAGE | {"image_url": "data:,x"}), "instructions": "x"},
            "input[0].content[0]",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"background": True}, "background"),
        ({"previous_response_id": "../store"}, "previous_response_id"),
        ({"n": 2}, "n"),
        ({"use_beam_search": True}, "use_beam_search"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_points_into_the_clients_body(server, fields, param):
    body = {"input": "Hi", "stream": True, **fields}
    assert error_of(server.http.post(RESPONSES, json=body), 400)["param"] == param


def test_a_fault_in_mid_stream_fails_the_response(server, responses):
    body = {"input": "[[fault:nan@3]]", "stream": True}
    *_, failed, error = named_events(server.http.post(RESPONSES, json=body).text)
    assert (failed["response"]["status"], error["code"]) == ("failed", "engine_fault")
    with pytest.raises(openai.APIError, match="non-finite"):
        list(responses.create(model="any", **body))


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [(RESPONSES, {"input": "[[say:AB]]"}), ("/v1/messages", {"messages": user("[[say:AB]]")})],
)
def test_a_batch_takes_it_and_adds_up_its_usage(server, endpoint, body):
    client = server.client
    line = json.dumps({"custom_id": "a", "method": "POST", "url": endpoint, "body": body})
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")
    wait_for(lambda: client.batches.retrieve(batch.id).status == "completed")
    batch = client.batches.retrieve(batch.id)
    assert '"text":"AB"' in client.files.content(batch.output_file_id).text
    expected = server.http.post(CHAT, json={"messages": user("[[say:AB]]")}).json()["usage"]
    assert batch.usage.total_tokens == expected["total_tokens"]
