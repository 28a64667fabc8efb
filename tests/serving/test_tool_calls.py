from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlserve.serving.choice import Piece, join
from vlserve.serving.tool_calls import ToolCallParser


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(pieces, limit=None):
    parser = ToolCallParser(["f", "g"], limit)
    results = [*map(parser.feed, pieces), parser.finish("")]
    whole = join([Piece(text, calls, [], []) for text, calls in results])
    return whole.text, [(each.name, each.arguments) for each in whole.calls]


AWKWARD = r'{"s": "} </tool_call> \" \\", "o": {"a": []}}'
CASES = [
    ("plain < text <tool \n", "plain < text <tool \n", []),
    (call("f", "{}"), "", [("f", "{}")]),
    (f"Look.\n{call('f', AWKWARD)}\n{call('g', '{}')}\n", "Look.", [("f", AWKWARD), ("g", "{}")]),
    ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', "", [("g", '{"a":1}')]),
    ('<tool_call>{"name": "g"}', "", [("g", "{}")]),
    (call("f", r'"{\"a\": 1}"'), "", [("f", '{"a": 1}')]),
    (call("unknown", "{}"), call("unknown", "{}"), []),
    ("a <tool_call>not json</tool_call> b", "a <tool_call>not json</tool_call> b", []),
    ('<tool_call>{"name": "f", "argum', '<tool_call>{"name": "f", "argum', []),
    ('<tool_call>{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
    ('<tool_call>{"name": "f", "arguments": {}</tool_call>after', "after", [("f", "{}")]),
]


@pytest.mark.parametrize(("text", "content", "calls"), CASES)
def test_calls_are_found_and_all_else_stays_text(text, content, calls):
    assert parse([text]) == parse(text) == (content, calls)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from([case[0] for case in CASES]), max_size=3).map("".join),
    st.sets(st.integers(0, 400), max_size=60),
    st.sampled_from([None, 1]),
)
def test_any_cut_gives_the_same_calls(text, cuts, limit):
    pieces = [text[a:b] for a, b in pairwise(sorted({0, len(text)} | cuts))]
    assert parse(pieces, limit) == parse([text], limit)


def test_arguments_stream_before_the_call_is_whole():
    parser = ToolCallParser(["f"])
    assert parser.feed('<tool_call>{"name": "f", "arguments": {"a')[1][0].arguments == '{"a'
    assert parser.feed('": 1')[1][0].arguments == '": 1'


def test_nothing_follows_the_limit():
    assert parse([call("f", "{}") + call("g", "{}") + "more"], limit=1) == ("", [("f", "{}")])
