"""Each rule beside a slow and obvious statement of it, with and without drafts."""

import random

import numpy as np
import pytest

from tests.support.sampling import sample, turn
from vlserve.engine.sampling.bans import Bans, all_tokens
from vlserve.types import NoRepeat, ThinkingBudget

TOKENS = 5


def allowed(masks):
    return [set(np.flatnonzero(np.unpackbits(mask, bitorder="little"))) for mask in masks]


def next_tokens(output, grammar=None, **settings):
    state = turn(output=output, **settings).state
    bits = grammar and np.packbits([np.isin(range(TOKENS), grammar)], 1, bitorder="little")
    return allowed(Bans(state, all_tokens(TOKENS)).masks(state, len(output), (), bits))


def without_repeats(output, rule):
    recent = output[-rule.window :] if rule.window else output
    runs = {tuple(recent[i : i + rule.size]) for i in range(len(recent) - rule.size + 1)}
    start = output[max(0, len(output) - rule.size + 1) :]
    left = {t for t in range(TOKENS) if (*start, t) not in runs or t in rule.whitelist}
    return left or set(range(TOKENS))


def without_words(output, words):
    return {
        token
        for token in range(TOKENS)
        if not any((*output, token)[-len(word) :] == word for word in words)
    }


def within_budget(output, budget):
    text, start, end = ("".join(map(str, run)) for run in (output, budget.start, budget.end))
    _, opened, thought = (start + text if budget.opened else text).partition(start)
    if not opened or end in thought or len(thought) < budget.tokens:
        return set(range(TOKENS))
    return {budget.end[len(end) > 1 and text.endswith(end[0])]}


@pytest.mark.parametrize(
    ("field", "rule", "expected"),
    [
        ("no_repeat", NoRepeat(1, 3), without_repeats),
        ("no_repeat", NoRepeat(2), without_repeats),
        ("no_repeat", NoRepeat(3), without_repeats),
        ("no_repeat", NoRepeat(3, 2), without_repeats),
        ("no_repeat", NoRepeat(2, 2), without_repeats),
        ("no_repeat", NoRepeat(3, 12, (1,)), without_repeats),
        ("bad_words", ((4,), (0, 1), (0, 2), (1, 1, 0)), without_words),
        ("thinking_budget", ThinkingBudget(3, (0,), (1,)), within_budget),
        ("thinking_budget", ThinkingBudget(0, (0,), (2,), opened=True), within_budget),
        ("thinking_budget", ThinkingBudget(4, (0, 0), (1, 2)), within_budget),
    ],
)
def test_a_rule_holds_at_every_place_of_every_draft(field, rule, expected):
    for rng in map(random.Random, range(10)):
        state, output = turn(**{field: rule}).state, []
        bans = Bans(state, all_tokens(TOKENS))
        for _ in range(20):
            draft = rng.choices(range(3), k=rng.randrange(4))
            wanted = [expected(output + draft[:depth], rule) for depth in range(1 + len(draft))]
            assert allowed(bans.masks(state, len(output), draft, None)) == wanted
            output += rng.choices(range(3), k=rng.randint(1, 3))
            state.tokens[1:] = output


def test_absolute_rules_meet():
    rules = {"allowed_token_ids": (0, 1, 2, 3), "bad_words": ((0,),), "stop_token_ids": (1,)}
    assert next_tokens((4,), [0, 1, 2, 4], min_tokens=2, **rules) == [{2}]
    assert next_tokens((4,), [0, 1, 2, 4], min_tokens=1, **rules) == [{1, 2}]


def test_guards_give_way_to_a_grammar():
    assert next_tokens((1, 2, 1), [2], no_repeat=NoRepeat(2)) == [{2}]
    assert next_tokens((1,), [2, 3], thinking_budget=ThinkingBudget(0, (1,), (4,))) == [{2, 3}]


def test_rules_that_leave_no_token_fail_their_own_row():
    stuck = turn(output=(1,), allowed_token_ids=(1,), bad_words=((1, 1),))
    samples, _ = sample([[0, 1, 2]] * 2, stuck, turn(allowed_token_ids=(0, 1)))
    assert [(s.token, s.error) for s in samples] == [(0, "grammar"), (1, None)]


def test_a_draft_ends_where_the_rules_would_leave_no_token():
    guessing = turn(output=(0,), draft=(1,), allowed_token_ids=(1,), bad_words=((1, 1),))
    samples, _ = sample([[0, 1, 2]] * 2, guessing)
    assert [(s.token, s.error) for s in samples] == [(1, None)]
