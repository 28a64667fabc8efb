"""A request that is at fault gets a 400 that names the part, and never reaches the engine."""

import gzip

import pytest

from tests.support.chats import CHAT, COMPLETIONS, error_of, raw_post, user

TOOL = {"type": "function", "function": {"name": "f"}}
BROKEN_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(autouse=True)
def the_engine_sees_nothing(server):
    before = server.metric("vllm:prefix_cache_queries_total")
    yield
    assert server.metric("vllm:prefix_cache_queries_total") == before


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "empty"),
        (b'{"messages": [', "truncated"),
        (b"[]", "object"),
        (b'{"temperature": NaN}', "NaN and Infinity"),
        (b'{"temperature": -Infinity}', "NaN and Infinity"),
        (b'{"temperature": 1e999}', "out of range"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "out of range"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"a": "\\ud83d', "truncated"),
        (b'{"a":' + b"[" * 100_000, "64 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_is_not_usable_json(server, body, words):
    assert words in error_of(server.http.post(CHAT, content=body), 400)["message"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "length"),
        ({"messages": ["hi"]}, "messages[0]", "object"),
        ({"messages": user("a", BROKEN_IMAGE)}, "messages[0].content[1].image_url", ""),
        ({"messages": user("Q" * 5000)}, "messages", ""),
        ({"max_tokens": 0}, "max_tokens", ">= 1"),
        ({"max_tokens": "many"}, "max_tokens", "int"),
        ({"min_tokens": 4096}, "min_tokens", "context length is 4096"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "at most 2"),
        ({"temperature": "nan"}, "temperature", ""),
        ({"temperature": -1}, "temperature", ">= 0"),
        ({"top_p": 1.5}, "top_p", "<= 1"),
        ({"repetition_penalty": "inf"}, "repetition_penalty", "<= 100"),
        ({"frequency_penalty": 3}, "frequency_penalty", "<= 2"),
        ({"seed": 2**64}, "seed", "64 bits"),
        ({"n": 129}, "n", "128"),
        ({"stop": ["x"] * 65}, "stop", "64"),
        ({"stop": ["x" * 257]}, "stop[0]", "256"),
        ({"stop_token_ids": [-1]}, "stop_token_ids", "0 to 511"),
        ({"logit_bias": {"512": 1}}, "logit_bias", "0 to 511"),
        ({"logit_bias": {"word": 1}}, "logit_bias", "int"),
        ({"logit_bias": {"1": 1e9}}, "logit_bias", "100"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"functions": [{"name": "f"}]}, "functions", "use tools"),
        ({"guided_regex": "a", "regex": "a"}, "guided_regex", "not both"),
        ({"guided_regex": "(?=a)"}, "guided_regex", "look-around"),
        ({"allowed_token_ids": [512]}, "allowed_token_ids", "0 to 511"),
        ({"allowed_token_ids": []}, "allowed_token_ids", ">= 1"),
        ({"bad_words": [" "]}, "bad_words[0]", ""),
        ({"repetition_detection": {"max_pattern_size": 2}}, "repetition_detection", "min_count"),
        ({"reasoning_effort": "huge"}, "reasoning_effort", "huge"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", "cannot be streamed"),
        ({"modalities": ["audio"]}, "modalities", "not supported"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name", "required"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name", ""),
        ({"tools": [TOOL, TOOL]}, "tools[1].function.name", "Two tools"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice", "named g"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "xml"),
        (schema(None), "response_format.json_schema.schema", "required"),
        (schema({"type": "text"}), "response_format", "Invalid type: text"),
        (schema({"propertyNames": {"maxLength": 2}}), "response_format", "propertyNames"),
        (schema({"$ref": "#"}), "response_format", "no answer can fit"),
        (schema({"description": "x" * 2**20}), "response_format", "1048576"),
        (schema({}) | {"ignore_eos": True}, "ignore_eos", "format"),
        ({"structured_outputs": {}}, "structured_outputs", "exactly one"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs.regex", "look-around"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_field_of_a_chat(server, fields, param, words):
    body = {"messages": user("Hi"), "stream": True, **fields}
    error = error_of(server.http.post(CHAT, json=body), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": ["a"] * 3, "n": 100}, "prompt"),
        ({"prompt": "a", "suffix": "z"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ],
    ids=str,
)
def test_a_wrong_field_of_a_completion(server, body, param):
    assert error_of(server.http.post(COMPLETIONS, json=body), 400)["param"] == param


def test_a_declared_length_over_the_limit_is_refused_unread(server):
    with raw_post(server.url, b"{", length=1 << 40) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_compressed_body_is_told_so(server):
    headers = {"content-encoding": "gzip"}
    response = server.http.post(CHAT, content=gzip.compress(b"{}"), headers=headers)
    assert "compression" in error_of(response, 415)["message"]
