"""Any draft, right or wrong, gives the tokens and log-probabilities of no draft."""

import random

import numpy as np
import pytest
from llguidance import LLMatcher
from msgspec import structs

from tests.support.checkpoints import FAMILIES
from tests.support.engines import Driver, PromptMaker, edited, load, tiny_checkpoint
from tests.support.gpu import gpu_runner
from vlserve.engine.scheduler.drafter import Drafter
from vlserve.types import NoRepeat, Prompt, RepetitionDetection, SamplingParams, ThinkingBudget

FAMILY = "qwen2_vl"
STOPS = tiny_checkpoint(FAMILY).stop_token_ids
FORM = LLMatcher.grammar_from_regex("([0-9]{2} is the answer[a-c]{1,4}){3}")
OPTIONS = [
    {"temperature": 0.9},
    {"temperature": 1.2, "top_p": 0.8, "top_k": 40, "min_p": 0.01},
    {"repetition_penalty": 1.4, "presence_penalty": 0.6, "frequency_penalty": 0.7},
    {"logit_bias": ((7, 4.0), (9, -5.0)), "min_tokens": 9, "stop_token_ids": (7,)},
    {"allowed_token_ids": (*range(4, 12),), "bad_words": ((5, 6), (8, 8), (10, 4, 11))},
    {"no_repeat": NoRepeat(2, 9), "allowed_token_ids": (*range(4, 12),)},
    {"repetition_detection": RepetitionDetection(1, 4, 4)},
    {"thinking_budget": ThinkingBudget(6, (4,), (10, 11), opened=True)},
]


@pytest.fixture(scope="module")
def plain():
    return load(tiny_checkpoint(FAMILY), speculative_decoding=False)


@pytest.fixture(scope="module")
def runner():
    """Its cache is so small that sequences are preempted."""
    return load(tiny_checkpoint(FAMILY), kv_cache_memory_bytes=5 << 13)


def random_request(rng):
    maker = PromptMaker(FAMILY, rng.randrange(99)).text(rng.randint(1, 9))
    settings = {"max_tokens": rng.randint(10, 40), "seed": rng.randrange(99), "logprobs": 2}
    if rng.random() < 0.3:
        settings |= {"grammar": FORM, "stop_token_ids": STOPS}
    for option in rng.sample(OPTIONS[:3] if "grammar" in settings else OPTIONS, 2):
        settings |= option
    return maker.image(2, 3).text(1).prompt(), SamplingParams(**settings)


def with_draft(rng, request, samples):
    """The answer with some tokens changed, dropped or added, as one source or the other."""
    (prompt, params), errors = request, rng.choice([0, 0.1, 0.3])
    text = []
    for sample in samples:
        wrong = rng.random() < errors
        text += rng.choices(range(340), k=rng.randrange(3)) if wrong else [sample.token]
    text += [4] * 5
    if rng.random() < 0.5:
        return structs.replace(prompt, text_layer=tuple(text)), params
    return prompt, structs.replace(params, prediction=tuple(text))


def told(answers):
    return [[(s.token, s.logprob, s.top, s.error) for s in samples] for samples in answers]


def cases(plain, count):
    for rng in map(random.Random, range(count)):
        requests = [random_request(rng) for _ in range(rng.randint(1, 3))]
        expected = Driver(plain).run(*requests)
        yield [with_draft(rng, *pair) for pair in zip(requests, expected, strict=True)], expected


def test_drafts_change_no_bit_on_the_native_kernels(runner, plain):
    loads = []
    for requests, expected in cases(plain, 24):
        driver = Driver(runner)
        assert told(driver.run(*requests)) == told(expected)
        loads.append(driver.load)
    accepted = sum(load.drafts_accepted for load in loads)
    assert accepted > 200 and sum(load.drafted for load in loads) > accepted + 100
    assert sum(load.preemptions for load in loads) > 0


def test_drafts_run_in_a_gpus_graphs_behind_a_step_in_flight(plain, monkeypatch):
    gpu = gpu_runner(tiny_checkpoint(FAMILY), speculative_decoding=True, max_num_batched_tokens=24)
    replay, replayed = gpu.graphs.replay, []
    monkeypatch.setattr(gpu.graphs, "replay", lambda *a: (replayed.append(a[0]), replay(*a))[1])
    for requests, expected in cases(plain, 4):
        driver = Driver(gpu)
        replayed.clear()
        for got, wanted in zip(driver.run(*requests), expected, strict=True):
            assert [s.token for s in got] == [s.token for s in wanted]
            assert [s.logprob for s in got] == pytest.approx([s.logprob for s in wanted], abs=1e-3)
        drafted = [inputs for inputs in replayed if len(inputs.slots) > len(requests)]
        assert drafted[0].unknown and driver.load.drafts_accepted


def answer(runner, prediction=(), **settings):
    params = SamplingParams(max_tokens=60, temperature=1.0, prediction=prediction, **settings)
    driver = Driver(runner)
    return driver.run((Prompt((1, 2, 3)), params))[0], driver


def test_a_right_prediction_takes_few_steps_and_is_counted(runner, plain):
    tokens = [sample.token for sample in answer(plain)[0]]
    samples, driver = answer(runner, (*tokens[:40], 0, *tokens[41:]))
    assert len(driver.steps) < 18
    assert sum(sample.accepted for sample in samples) == driver.load.drafts_accepted > 40
    assert samples[40].rejected and not any(sample.rejected for sample in samples[:40])
    assert (
        sum(sample.rejected for sample in samples)
        == driver.load.drafted - driver.load.drafts_accepted
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_a_prediction_and_a_recurrent_one_runs_no_draft(family):
    runner = load(tiny_checkpoint(family))
    expected, _ = answer(runner, logprobs=1)
    tokens = [sample.token for sample in expected]
    samples, driver = answer(runner, (*tokens[:20], 0, *tokens[21:]), logprobs=1)
    assert told([samples]) == told([expected])
    recurrent = tiny_checkpoint(family).text.recurrent is not None
    assert driver.load.drafted == 0 if recurrent else driver.load.drafts_accepted > 40


def test_a_full_batch_runs_no_draft_and_looks_for_none(runner, monkeypatch):
    monkeypatch.setattr(runner, "capacity", structs.replace(runner.capacity, draft_rows=2))
    monkeypatch.setattr(Drafter, "draft", None)
    request = Prompt((1, 2)), SamplingParams(max_tokens=9, allowed_token_ids=(5,))
    assert [len(samples) for samples in Driver(runner).run(request, request)] == [9, 9]


def test_a_resumed_answer_finds_its_place_in_the_prediction(runner, plain):
    expected, _ = answer(plain, presence_penalty=1.0)
    tokens = tuple(sample.token for sample in expected)
    params = SamplingParams(max_tokens=60, temperature=1.0, presence_penalty=1.0, prediction=tokens)
    driver = Driver(runner)
    assert told(driver.run((Prompt((1, 2, 3)), params, tokens[:30]))) == told([expected[30:]])
    assert len(driver.steps) < 8


def test_a_useless_prediction_is_soon_left_alone(runner):
    _, driver = answer(runner, tuple(random.Random(0).choices(range(340), k=500)))
    assert driver.load.drafted < 60 / 8


def test_what_a_grammar_forces_is_drafted(runner):
    grammar = LLMatcher.grammar_from_regex("[0-9] quick brown foxes jump")
    samples, driver = answer(runner, grammar=grammar, stop_token_ids=STOPS)
    assert len(samples) > 10 and len(driver.steps) <= 4
    assert not any(sample.accepted for sample in samples)


def test_a_drafted_token_that_is_not_finite_harms_nothing(tmp_path):
    def weights(tensors):
        tensors["model.embed_tokens.weight"][400, 3] = np.nan

    runner = load(edited(FAMILY, tmp_path, weights=weights))
    expected, _ = answer(runner, bad_words=((400,),))
    tokens = [sample.token for sample in expected]
    samples, driver = answer(runner, (*tokens[:30], 400, *tokens[31:]), bad_words=((400,),))
    assert any(400 in step.chunks[0].draft for step in driver.steps)
    assert told([samples]) == told([expected])
