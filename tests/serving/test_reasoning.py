from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.test_prepare import call, draws, fits, tool
from tests.support.checkpoints import tiny
from tests.support.thinking import FREE, TEMPLATE, thinker
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.serving.prepare import Preparer
from vlserve.serving.reasoning import ReasoningParser

YES = {"structured_outputs": {"choice": ["yes"]}}


def split(pieces, opened):
    parser = ReasoningParser(opened)
    return tuple(map("".join, zip(*map(parser.feed, pieces), parser.finish(""), strict=True)))


@pytest.mark.parametrize(
    ("opened", "text", "parts"),
    [
        (True, "a\n\nb\n</think>\n\nc\n", ("a\n\nb", "c\n")),
        (True, "cut </thi", ("cut </thi", "")),
        (True, "</think> c </think>", ("", " c </think>")),
        (False, "\n<think>\na\n</think>\n\nc", ("a", "c")),
        (False, "\nc <think>a</think>", ("", "\nc <think>a</think>")),
        (False, " <thi", ("", " <thi")),
    ],
)
def test_reasoning_is_what_stands_between_the_tags_at_the_start(opened, text, parts):
    assert split([text], opened) == split(text, opened) == parts


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "\n", " ", "a", "<", "</th"])).map("".join),
    st.sets(st.integers(0, 60)),
    st.booleans(),
)
def test_any_cut_gives_the_same_parts(text, cuts, opened):
    pieces = [text[a:b] for a, b in pairwise(sorted({0, len(text)} | cuts))]
    assert split(pieces, opened) == split([text], opened)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return load_checkpoint(str(thinker(tmp_path_factory.mktemp("thinker"))))


@pytest.fixture
def preparer(checkpoint):
    return Preparer(Settings(reasoning_parser="qwen3"), checkpoint)


async def test_a_format_binds_only_after_the_reasoning(preparer):
    opened = await fits(preparer, **YES)
    assert opened("no {\n</think>\n\nyes") and not opened("yes") and not opened("a</think>no")
    free = await fits(preparer, **YES, **FREE)
    assert free("<think>no</think>yes") and free("yes") and not free("no</think>yes")
    closed = await fits(preparer, **YES, reasoning_effort="none")
    assert closed("yes") and not closed("<think>a</think>yes")
    required = await fits(preparer, tools=[tool("f")], tool_choice="required")
    assert required("a</think>\n\n" + call("f")) and not required("a</think>b")
    schema = await fits(preparer, response_format={"type": "json_object"})
    assert schema('a</think>\n\n{"a": 1}') and not schema("a</think>[]")


async def test_a_format_waits_for_tags_that_are_several_tokens():
    settings = Settings(reasoning_parser="qwen3", chat_template=TEMPLATE)
    check = await fits(Preparer(settings, load_checkpoint(str(tiny("qwen2")))), **YES)
    assert check("no</think>\n\nyes") and not check("yes") and not check("a</think>b</think>yes")


async def test_with_a_parser_a_format_waits_even_if_the_reasoning_stays_in_the_text(preparer):
    check = await fits(preparer, **YES, separate_reasoning=False)
    assert check("a</think>yes") and not check("yes")


async def test_a_request_wins_over_the_servers_template_variables(checkpoint):
    defaults = {"enable_thinking": False}
    settings = Settings(reasoning_parser="qwen3", default_chat_template_kwargs=defaults)
    preparer = Preparer(settings, checkpoint)
    assert (await fits(preparer, **YES))("yes")
    assert (await fits(preparer, **YES, reasoning_effort="high"))("a</think>yes")


async def test_with_no_parser_a_format_binds_all_of_the_content(checkpoint):
    check = await fits(Preparer(Settings(), checkpoint), **YES)
    assert check("yes") and not check("a</think>yes")


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, None),
        ({"thinking_token_budget": 5, "reasoning_effort": "low"}, 5),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ({"reasoning": {"max_tokens": 9}}, 9),
        ({"reasoning_effort": "low"}, 1024),
        ({"reasoning": {"effort": "high"}}, None),
        ({"thinking": {"type": "disabled"}}, None),  # the template has closed it
        ({"reasoning_effort": "none", "chat_template_kwargs": {"always": 1}}, 0),
    ],
    ids=str,
)
async def test_every_spelling_of_a_budget_reaches_the_engine(preparer, fields, tokens):
    budget = (await draws(preparer, **fields))[0].thinking_budget
    assert (budget and budget.tokens) == tokens
    if budget:
        assert budget.opened and budget.end == (preparer.tokenizer.token_id("</think>"),)
