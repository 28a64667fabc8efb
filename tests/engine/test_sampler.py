import json
import re

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from tests.support.checkpoints import tiny
from tests.support.engines import Driver, PromptMaker, edited, load, tiny_checkpoint
from tests.support.sampling import new_sampler, sample, turn
from vlserve.engine.sampling.grammar import Grammars
from vlserve.engine.sampling.sampler import uniform
from vlserve.engine.sampling.turn import Turn
from vlserve.types import SamplingParams

CHECKPOINT = tiny_checkpoint("qwen2")
PROMPT = PromptMaker("qwen2", 0).text(9).prompt()
DIGITS = LLMatcher.grammar_from_regex("[0-9]{12}")


def test_repetition_counts_the_prompt_and_the_output_once_each():
    rows = turn(), turn((0, 0, 1), (1, 2, 2), repetition_penalty=2.0)
    samples, logits = sample([[4, -4, 6, 3.5]] * 2, *rows)
    assert logits == [[4, -4, 6, 3.5], [2, -8, 3, 3.5]]
    assert [s.token for s in samples] == [2, 3]


def test_presence_and_frequency_count_only_the_output():
    penalised = turn((0,), (1, 2, 2, 2), presence_penalty=0.5, frequency_penalty=0.25)
    assert sample([[1, 1, 1, 1]] * 2, turn(), penalised)[1] == [[1] * 4, [1, 0.25, -0.25, 1]]


def test_tokens_that_a_replay_knows_in_advance_are_not_penalised():
    early = turn((0,), (1, 2, 3), index=1, presence_penalty=1.0, repetition_penalty=2.0)
    assert sample([[4, 4, 4, 4]], early)[1] == [[2, 1, 4, 4]]


def test_a_bias_adds_to_the_penalties():
    biased = turn(output=(1,), logit_bias=((1, 3.0), (2, -100.0)), presence_penalty=1.0)
    assert sample([[0, 0, 50]], biased)[1] == [[0, 2, -50]]


@pytest.mark.parametrize(("output", "token"), [((), 0), ((0,), 0), ((0, 0), 1)])
def test_stop_tokens_wait_for_min_tokens_whatever_their_bias(output, token):
    waiting = turn(output=output, min_tokens=2, stop_token_ids=(1,), logit_bias=((1, 100.0),))
    assert sample([[0, 9]], waiting)[0][0].token == token


@pytest.mark.parametrize(("penalty", "token"), [(1e-300, 0), (1e300, 2)])
def test_extreme_penalties_do_not_overflow(penalty, token):
    extreme = turn((0, 1), repetition_penalty=penalty, temperature=1e-5)
    assert sample([[30, -30, 1]], extreme)[0][0].token == token


def test_logprobs_are_the_models_own_and_as_many_as_each_row_asked_for():
    chances = [0.1, 0.3, 0.3, 0.25, 0.05]
    forced = turn(logprobs=3, logit_bias=((4, 100.0),), temperature=0.5)
    (plain, three, none), _ = sample(
        [np.log(chances).tolist()] * 3, turn(), forced, turn(logprobs=0)
    )
    assert (plain.logprob, plain.top) == (None, ())
    assert (three.token, three.logprob) == (4, pytest.approx(np.log(0.05)))
    assert [token for token, _ in three.top] == [1, 2, 3]
    assert [value for _, value in three.top] == pytest.approx(np.log([0.3, 0.3, 0.25]))
    assert (none.token, none.logprob, none.top) == (1, pytest.approx(np.log(0.3)), ())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_fails_its_own_row(value):
    rows = [turn(logprobs=1, temperature=1.0, top_p=0.5) for _ in range(3)]
    samples, _ = sample([[0, 9, 0], [0, 1, value], [9, 0, 0]], *rows)
    assert [s.error for s in samples] == [None, "non_finite", None]
    assert [samples[0].top[0][0], samples[2].top[0][0]] == [1, 0]


@pytest.fixture(scope="module")
def runner():
    return load(CHECKPOINT)


def constrained(grammar, seed=0):
    stops = CHECKPOINT.stop_token_ids
    return PROMPT, SamplingParams(
        max_tokens=200, seed=seed, temperature=1.0, grammar=grammar, stop_token_ids=stops
    )


def text_of(samples):
    assert samples[-1].token in CHECKPOINT.stop_token_ids
    tokenizer = Tokenizer.from_file(str(tiny("qwen2") / "tokenizer.json"))
    assert all(sample.token < tokenizer.get_vocab_size() for sample in samples)
    return tokenizer.decode([sample.token for sample in samples])


def test_constrained_and_free_requests_share_a_step(runner):
    fields = {"colour": {"enum": ["red", "猫"]}, "true": {"type": "boolean"}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema(
        schema | {"type": "object"}, {"whitespace_flexible": False}
    )
    free = PROMPT, SamplingParams(max_tokens=30, temperature=1.0)
    driver = Driver(runner)
    beside, digits, *objects = driver.run(
        free, constrained(DIGITS), *(constrained(grammar, seed) for seed in range(6))
    )
    assert len(driver.steps[1].chunks) == 8
    assert beside == Driver(runner).run(free)[0]
    assert re.fullmatch("[0-9]{12}", text_of(digits))
    values = [json.loads(text_of(samples)) for samples in objects]
    assert all(list(value) == list(fields) for value in values)
    assert {value["colour"] for value in values} == {"red", "猫"}


def test_a_grammar_resumes_from_the_tokens_already_delivered(runner):
    (whole,) = Driver(runner).run(constrained(DIGITS))
    (rest,) = Driver(runner).run((*constrained(DIGITS), tuple(s.token for s in whole[:5])))
    assert rest == whole[5:]


@pytest.mark.parametrize(("grammar", "output"), [("not a grammar", ()), (DIGITS, (70,))])
def test_a_grammar_that_cannot_go_on_fails_its_own_row(runner, grammar, output):
    broken, sound = Driver(runner).run((*constrained(grammar), output), constrained(DIGITS))
    assert [sample.error for sample in broken] == ["grammar"]
    assert len(text_of(sound)) == 12


def test_a_grammar_works_without_a_tokenizer_json(tmp_path):
    checkpoint = edited("qwen2", tmp_path)
    Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (samples,) = Driver(load(checkpoint)).run(constrained(DIGITS))
    assert re.fullmatch("[0-9]{12}", text_of(samples))


def test_a_wide_grammar_allows_no_spare_row_of_logits_and_no_control_token():
    state = turn(grammar=LLMatcher.grammar_from_regex("(?s:.){1,9}")).state
    (masks,) = Grammars(CHECKPOINT).masks([(state, 0, ())])
    allowed = np.unpackbits(masks.bits[0], bitorder="little")
    assert allowed[:344].sum() > 200 and not allowed[344:].any()


def test_the_seed_alone_decides_the_answer(runner):
    requests = [(PROMPT, SamplingParams(max_tokens=12, temperature=1.0, seed=s)) for s in (1, 2, 1)]
    first, other, again = ([s.token for s in one] for one in Driver(runner).run(*requests))
    assert first == again != other


def test_the_numbers_are_uniform_and_unrelated_across_seeds_and_indices():
    table = np.array([[uniform(seed, index) for index in range(100)] for seed in range(100)])
    counts = np.histogram(table, bins=20, range=(0, 1))[0]
    assert ((counts - 500) ** 2 / 500).sum() < 44  # chi-squared, 19 degrees of freedom, p = 0.001
    for a, b in ((table[1:], table[:-1]), (table[:, 1:], table[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.04
    assert len(set(table.ravel())) == table.size


def test_the_numbers_never_change_since_recordings_depend_on_them():
    assert [uniform(0, 0), uniform(2**64 - 1, 7)] == [0.3989128188003649, 0.697714490015982]


def test_counts_follow_a_sequence_through_steps_and_the_loss_of_its_slot():
    """Three sequences take turns in two slots, and are checked against counting afresh."""
    rng, sampler = np.random.default_rng(0), new_sampler(vocabulary=12, seqs=2)
    settings = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    states = [turn(tuple(rng.integers(12, size=3).tolist()), **settings).state for _ in range(3)]
    for _ in range(60):
        turns = []
        for state in rng.choice(states, rng.integers(1, 3), replace=False):
            state.tokens += rng.integers(12, size=rng.integers(3)).tolist()
            draft = tuple(rng.integers(12, size=rng.integers(3)).tolist())
            turns.append(Turn(0, state, len(state.tokens) - 3, 0, 0, draft))
        expected = []
        for one in turns:
            for depth in range(1 + len(one.draft)):
                uses = np.bincount([*one.state.tokens[3:], *one.draft[:depth]], minlength=12)
                seen = (uses > 0) | np.isin(range(12), one.state.tokens[:3])
                expected.append((np.where(seen, 4, 6) - 0.5 * (uses > 0) - 0.25 * uses).tolist())
        assert sample([[6] * 12] * len(expected), *turns, sampler=sampler)[1] == expected


def test_a_grammar_that_fails_leaves_the_shared_prefix_in_the_cache(runner):
    prompt, driver = PromptMaker("qwen2", 1).text(40).prompt(), Driver(runner)
    (failed,) = driver.run((prompt, constrained(DIGITS)[1], (70,)))
    assert failed[-1].error == "grammar"
    driver.run((prompt, SamplingParams(max_tokens=1)))
    assert driver.load.prefix_hits == 32
