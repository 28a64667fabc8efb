"""From a body to the engine's parameters and grammar, with no server."""

import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec import structs

from tests.support.chats import CHAT, COMPLETIONS, user
from tests.support.checkpoints import tiny
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.errors import ApiError, UsageError
from vlserve.protocols.openai import read
from vlserve.serving import grammar
from vlserve.serving.prepare import Preparer
from vlserve.types import NoRepeat, RepetitionDetection

QWEN_DEFAULTS = {"temperature": 0.1, "top_p": 0.001, "top_k": 1, "repetition_penalty": 1.05}
NUMBER = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


def make(family="qwen3", **settings):
    checkpoint = load_checkpoint(str(tiny(family)))
    checkpoint = structs.replace(checkpoint, sampling_defaults=QWEN_DEFAULTS)
    return Preparer(Settings(**settings), checkpoint)


async def draws(preparer, **fields):
    prepared = await preparer.prepare(read(CHAT, {"messages": user("hi"), **fields}))
    return [choice.params for choice in prepared.choices]


async def fits(preparer, **fields):
    """Says whether a text is a whole answer under the request's grammar."""
    (params,) = await draws(preparer, **fields)
    stops = list(params.stop_token_ids)
    tokenizer = LLTokenizer(preparer.tokenizer.path.read_text(), eos_token=stops)

    def check(text):
        matcher = LLMatcher(tokenizer, params.grammar, log_level=0)
        return matcher.consume_tokens(preparer.tokenizer.encode(text)) and matcher.is_accepting()

    return check


def tool(name, **more):
    return {"type": "function", "function": {"name": name, "parameters": NUMBER, **more}}


def call(name, arguments='{"x": 1}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


async def test_the_checkpoints_sampling_defaults_hold_but_temperature_top_p_and_top_k_go_together():
    preparer = make()
    (own,) = await draws(preparer, temperature=None, min_p=0.2)
    assert (own.temperature, own.top_k, own.repetition_penalty, own.min_p) == (0.1, 1, 1.05, 0.2)
    (set_,) = await draws(preparer, temperature=0.7)
    assert (set_.temperature, set_.top_p, set_.top_k, set_.repetition_penalty) == (0.7, 1, 0, 1.05)


async def test_the_operator_may_drop_the_checkpoints_defaults_or_set_others():
    (plain,) = await draws(make(generation_config="vllm"))
    assert (plain.temperature, plain.top_k, plain.repetition_penalty) == (1, 0, 1)
    given = {"temperature": 0.6, "presence_penalty": 1.5, "max_new_tokens": 9}
    preparer = make(override_generation_config=given)
    (ours,) = await draws(preparer, max_tokens=20)
    assert (ours.temperature, ours.top_k, ours.presence_penalty, ours.max_tokens) == (
        0.6,
        0,
        1.5,
        9,
    )
    (theirs,) = await draws(preparer, temperature=0, presence_penalty=0, max_tokens=3)
    assert (theirs.temperature, theirs.presence_penalty, theirs.max_tokens) == (0, 0, 3)


@pytest.mark.parametrize("given", [{"num_beams": 2}, {"top_p": 2}, {"max_new_tokens": 0}])
def test_an_override_that_no_request_could_have_stops_the_start(given):
    with pytest.raises(UsageError, match=f"--override-generation-config.*{next(iter(given))}"):
        make(override_generation_config=given)


@pytest.mark.parametrize("fields", [{"temperature": 1e-300}, {"top_p": 0}, {"temperature": "0"}])
async def test_vanishing_temperature_or_top_p_is_greedy(fields):
    (params,) = await draws(make(), **fields)
    assert (params.temperature, params.top_p) == (0, 1)


async def test_unseeded_requests_differ_and_the_servers_seed_repeats_them():
    async def seeds(preparer):
        return [(await draws(preparer))[0].seed for _ in range(3)]

    first = await seeds(make(seed=5))
    assert len(set(first)) == 3
    assert first == await seeds(make(seed=5)) != await seeds(make())


async def test_choices_get_seeds_of_their_own_that_a_neighbouring_seed_does_not_share():
    preparer = make()
    seven, eight = [[p.seed for p in await draws(preparer, seed=s, n=3)] for s in (7, 8)]
    assert seven[0] == 7
    assert len({*seven, *eight}) == 6
    assert (await draws(preparer, seed=-2))[0].seed == 2**64 - 2


async def test_a_text_that_has_its_own_first_token_can_go_without_the_tokenizers():
    preparer = make("llama")
    added = await preparer.tokenize(read(COMPLETIONS, {"prompt": "a"}))
    body = {"prompt": "<|begin_of_text|>a", "add_special_tokens": False}
    own = await preparer.tokenize(read(COMPLETIONS, body))
    assert own["tokens"] == added["tokens"]


async def test_whitespace_in_json_is_bounded():
    check = await fits(make(), response_format={"type": "json_object"})
    assert check('{"a": [1, 2]}') and check('{\n    "a":1\n}')
    assert not any(map(check, ['{\n\n"a":1}', '{  "a":1}', "{\n" + " " * 26 + "}", "{} ", "[]"]))


async def test_a_schema_cannot_lift_the_bound_on_whitespace():
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}
    check = await fits(make(), structured_outputs={"json": schema})
    assert check("{ }") and not check("{    }")


async def test_keywords_that_constrain_nothing_pass_but_names_and_constants_are_kept():
    record = {"propertyNames": {"type": "string"}, "additionalProperties": {"$ref": "#/$defs/file"}}
    properties = {
        "files": {"anyOf": [{"type": "array", "items": record, "uniqueItems": False}]},
        "propertyNames": {"type": "string"},
        "fixed": {"const": {"format": "path"}},
        "day": {"type": "string", "format": "date"},
    }
    schema = {"properties": properties, "$defs": {"file": {"type": "string", "format": "path"}}}
    check = await fits(make(), structured_outputs={"json": schema})
    assert check('{"files": [{"a": "b"}], "fixed": {"format": "path"}, "day": "2020-01-02"}')
    wrong = ['{"files": [{"a": 1}]}', '{"propertyNames": 1}', '{"fixed": {}}', '{"day": "x"}']
    assert not any(map(check, wrong))


async def test_choices_and_patterns_are_taken_literally():
    options = ['a"b', "c|d\n", "é.*", "\\"]
    check = await fits(make(), structured_outputs={"choice": options})
    assert all(map(check, options)) and not any(map(check, ["c", "éx", ""]))
    check = await fits(make(), structured_outputs={"regex": r"\d+/\d+"})
    assert check("1/25") and not check("1/")


@pytest.mark.parametrize("family", ["qwen3", "llama"])  # with tokens for the tags, and without
async def test_each_tool_choice_allows_just_its_calls(family):
    preparer, tools = make(family), [tool("f"), tool("g")]
    two = call("f") + "\n" + call("g")
    required = await fits(preparer, tools=tools, tool_choice="required")
    assert required(call("g")) and required(two)
    assert not any(map(required, ["text", call("h"), call("f", '{"x": "1"}'), call("f", "{}")]))
    named = await fits(preparer, tools=tools, tool_choice={"function": {"name": "g"}})
    assert named(call("g")) and not named(call("f")) and not named(call("g") + "\n" + call("g"))
    strict = await fits(preparer, tools=[tool("f", strict=True)])
    assert strict("Just text.") and strict("So:\n" + call("f")) and not strict(call("f", "{}"))
    either = await fits(preparer, tools=tools, response_format={"type": "json_object"})
    assert either("{}") and either(two) and not either("text")
    assert (await draws(preparer, tools=tools))[0].grammar is None


@pytest.mark.parametrize(
    ("more", "allowed"),
    [({}, False), ({"additionalProperties": True}, True), ({"required": ["x", "y"]}, True)],
)
async def test_a_call_has_an_unlisted_argument_only_if_its_schema_asks_for_one(more, allowed):
    check = await fits(make(), tools=[tool("f", parameters=NUMBER | more)], tool_choice="required")
    assert check(call("f", '{"x": 1, "y": 2}')) == allowed


async def test_a_schema_that_overflows_the_compilers_stack_is_refused():
    links = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}, {}]} for i in range(12000)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**links, "d12000": {}}}
    with pytest.raises(ApiError) as refusal:
        await draws(make(), structured_outputs={"json": schema})
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_schema")


async def test_a_slow_schema_is_refused_at_the_deadline(monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.02)
    fields = {f"p{i}": {"type": "string", "maxLength": 50 + i} for i in range(5000)}
    with pytest.raises(ApiError, match=r"over 0\.02 s to compile"):
        await draws(make(), structured_outputs={"json": {"properties": fields}})


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "\\d+"},
        {"regex": "\\d+"},
        {"guided_choice": ["12", "3"]},
        {"guided_json": {"type": "integer"}},
        {"json_schema": '{"type": "integer"}'},
        {"guided_grammar": "start: /[0-9]+/"},
    ],
    ids=str,
)
async def test_every_spelling_of_a_format_binds(fields):
    check = await fits(make(), **fields)
    assert check("12") and not check("a")


async def test_guards_bans_and_predictions_reach_the_engine():
    preparer = make()
    encode = preparer.tokenizer.encode
    (params,) = await draws(
        preparer,
        bad_words=["QZ"],
        allowed_token_ids=[7, 5, 7],
        prediction={"type": "content", "content": [{"type": "text", "text": t} for t in "QZ"]},
        repetition_detection={"max_pattern_size": 4, "min_count": 3},
        vllm_xargs={"ngram_size": 30, "window_size": 90, "whitelist_token_ids": [5]},
    )
    assert params.bad_words == (tuple(encode("QZ")), tuple(encode(" QZ")))
    assert (params.allowed_token_ids, params.prediction) == ((7, 5), tuple(encode("QZ")))
    assert params.repetition_detection == RepetitionDetection(1, 4, 3)
    assert params.no_repeat == NoRepeat(30, 90, (5,))
