from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlserve.serving.events import Answer, Delta
from vlserve.serving.request import Function, Tools
from vlserve.serving.tools.hermes import Hermes


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def new_parser(limit=None):
    return Hermes(Tools(functions=[Function("f"), Function("g")], parallel=limit is None))


def parse(pieces, limit=None, parser=None):
    parser, whole = parser or new_parser(limit), Answer()
    for text, calls in [*map(parser.feed, pieces), parser.finish("")]:
        whole.add(Delta(0, text, calls=calls))
    return whole.text.getvalue(), [(each.name, each.arguments) for each in whole.calls]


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
    ('<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>', "", [("f", '{"a": 1}')]),
    ('<tool_call>{"parameters": {"a": 1}, "name": "f"}</tool_call>', "", [("f", '{"a":1}')]),
    (call("f", '{}, "id": "</tool_call>}", "o": {}') + "after", "after", [("f", "{}")]),
    ('<tool_call>{"name": "f", "arguments": {}, "id": 1</tool_call>', "", [("f", "{}")]),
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
    parser = new_parser()
    assert parser.feed('<tool_call>{"name": "f", "arguments": {"a')[1][0].arguments == '{"a'
    assert parser.feed('": 1')[1][0].arguments == '": 1'


def test_nothing_follows_the_limit():
    assert parse([call("f", "{}") + call("g", "{}") + "more"], limit=1) == ("", [("f", "{}")])


@pytest.mark.parametrize(
    ("text", "called"),
    [
        (call("f", '{"a": {"b": 1}}') + call("g", "{}"), True),
        ('<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>', False),
        (call("f", '{"a": }'), False),
        (call("f", '"not an object"'), False),
        (call("f", "{}") + '<tool_call>{"name": "g", "arguments": {"a": [', False),
    ],
)
def test_arguments_that_are_not_an_object_make_no_finished_call(text, called):
    parser = new_parser()
    assert parse(text, parser=parser)[0] == ""
    assert parser.called == called
