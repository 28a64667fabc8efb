import json
from itertools import pairwise
from types import SimpleNamespace

import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.test_tool_calls import parse
from tests.support.checkpoints import tiny
from vlserve.errors import ApiError
from vlserve.serving.grammar import for_tools
from vlserve.serving.request import Function, Tools
from vlserve.serving.tools.function_tags import FunctionTags

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Anything."},
        "count": {"type": "integer", "minimum": 0},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/Unit"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "more": {"type": "array", "items": {"$ref": "#"}},
    },
    "required": ["text"],
    "$defs": {"Unit": {"enum": ["1", "2"]}},
}


def call(name="f", **arguments):
    written = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


def tools(schema=SCHEMA, **more):
    return Tools(functions=[Function("f", parameters=schema), Function("g")], **more)


def read(pieces, **more):
    text, calls = parse(pieces, parser=FunctionTags(tools(**more)))
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


AWKWARD = '\n  "quoted" \\ <b>é</b>\n</tool_call>\n'
CASES = [
    ("plain <function=f> text", "plain <function=f> text", []),
    (f"Look.\n\n{call(text=AWKWARD)}\n{call('g')}", "Look.", [("f", {"text": AWKWARD}), ("g", {})]),
    (
        call(text=12, count=12, unit=1, code=12),
        "",
        [("f", {"text": "12", "count": 12, "unit": "1", "code": "12"})],
    ),
    (
        call(flag=True, note=None, code='"12"'),
        "",
        [("f", {"flag": True, "note": None, "code": "12"})],
    ),
    (
        call(note=5, count="many", more='[{"text": ""}]'),
        "",
        [("f", {"note": "5", "count": "many", "more": [{"text": ""}]})],
    ),
    (call("g", a="[1]", b="word", c="NaN"), "", [("g", {"a": [1], "b": "word", "c": "NaN"})]),
    (call(text="") + " after", " after", [("f", {"text": ""})]),
    (call("unknown", a=1), call("unknown", a=1), []),
    (
        "<tool_call><function=f><parameter=text>a</parameter></tool_call>",
        "",
        [("f", {"text": "a"})],
    ),
    (call(text="a", count=1).replace("</parameter>\n", ""), "", [("f", {"text": "a", "count": 1})]),
]


@pytest.mark.parametrize(("text", "content", "calls"), CASES)
def test_values_take_the_types_of_their_schema_and_all_else_stays_text(text, content, calls):
    assert read([text]) == read(text) == (content, calls)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.sampled_from([case[0] for case in CASES]), max_size=3).map("".join),
    st.sets(st.integers(0, 400), max_size=60),
    st.booleans(),
)
def test_any_cut_gives_the_same_calls(text, cuts, parallel):
    pieces = [text[a:b] for a, b in pairwise(sorted({0, len(text)} | cuts))]
    assert read(pieces, parallel=parallel) == read([text], parallel=parallel)


def test_a_string_streams_and_a_call_that_is_cut_short_is_not_finished():
    parser = FunctionTags(tools())
    _, calls = parser.feed("<tool_call>\n<function=f>\n<parameter=text>\nso far\n")
    assert calls[0].arguments == '{"text": "so far'
    assert parser.finish("") == ("", []) and not parser.called


def allowed(text, schema=SCHEMA):
    path = tiny("qwen3_5") / "tokenizer.json"
    vocabulary = llguidance.LLTokenizer(path.read_text(), eos_token=0)
    tokenizer = SimpleNamespace(token_id=lambda tag: None)  # so the tags are spelled out
    grammar = for_tools(tools(schema, required=True), FunctionTags, tokenizer, None)
    matcher = llguidance.LLMatcher(vocabulary, grammar.source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = [token for char in text for token in vocabulary.tokenize_str(char)]
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        (call(text=AWKWARD, count=3, flag="true", note="a", unit=2, code='"12"'), True),
        (call(text="", more='[{"text": "a", "unit": "1"}]') + "\n" + call("g"), True),
        (call(text="", more='[{"text": "a", "unit": "3"}]'), False),
        (call(count=3), False),
        (call(text="a", count=-1), False),
        (call(text="a", unit=3), False),
        (call(text="a", code='"123"'), False),
        (call(text="a", invented=1), False),
        (call(text="a</parameter>b"), False),
        (call(text="<parameter=count>"), False),
        (call("g", a=1), False),
    ],
)
def test_the_grammar_allows_just_the_calls_that_fit_their_schema(text, fits):
    assert allowed(text) == fits


def test_the_grammar_lets_in_other_parameters_if_the_schema_does():
    schema = {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    assert allowed(call(a="x", b=1, ab=2), schema)
    assert not allowed(call(b="x"), schema)
    assert not allowed(call(b=1, a=1), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf of f's parameters"),
        ({"properties": {"a>b": {}}}, "cannot write the parameter 'a>b'"),
        ({"properties": []}, "not a JSON schema"),
        ({"properties": {f"p{i}": {"$ref": "#"} for i in range(2000)}}, "over 1048576 bytes"),
    ],
)
def test_a_schema_that_cannot_be_kept_to_is_refused(schema, cause):
    with pytest.raises(ApiError) as refusal:
        allowed("", schema)
    assert cause in refusal.value.message
