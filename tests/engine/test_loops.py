import random

import pytest

from tests.support.engines import Driver, load, tiny_checkpoint
from vlserve.engine.scheduler.loops import LoopDetector
from vlserve.messages import Stepped
from vlserve.types import NoRepeat, Prompt, RepetitionDetection, SamplingParams


@pytest.mark.parametrize("rule", [(1, 1, 2), (1, 4, 3), (2, 2, 2), (3, 7, 2), (2, 50, 4)], ids=str)
def test_a_loop_is_found_exactly_when_the_output_ends_in_enough_copies(rule):
    least, most, count = rule
    rng, detector, output = random.Random(0), LoopDetector(RepetitionDetection(*rule)), []
    found = set()
    for _ in range(150):
        for token in rng.choices(range(3), k=rng.randint(1, 5)) * rng.randint(1, 4):
            output.append(token)
            sizes = range(least, min(most, len(output) // count) + 1)
            looped = any(output[-size * count :] == output[-size:] * count for size in sizes)
            assert detector.feed(token) == looped
            found.add(looped)
    assert found == {False, True}


@pytest.fixture(scope="module")
def runner():
    return load(tiny_checkpoint("llama"))


@pytest.mark.parametrize(("output", "least", "length"), [((), 0, 6), ((), 9, 9), ((5,) * 4, 0, 2)])
def test_a_loop_ends_the_answer_but_not_before_min_tokens(runner, output, least, length):
    rule = RepetitionDetection(2, 3, 3)
    params = SamplingParams(
        max_tokens=50, allowed_token_ids=(5,), min_tokens=least, repetition_detection=rule
    )
    driver = Driver(runner)
    (samples,) = driver.run((Prompt((5,) * 20), params, output))
    assert len(samples) == length
    assert [m.finished for m in driver.messages if isinstance(m, Stepped)][-1] == (
        (0, "repetition"),
    )


def test_no_run_comes_twice_in_a_guarded_answer(runner):
    params = SamplingParams(max_tokens=40, allowed_token_ids=(*range(12),), no_repeat=NoRepeat(3))
    (samples,) = Driver(runner).run((Prompt((1, 2)), params))
    tokens = [sample.token for sample in samples]
    assert len(set(zip(tokens, tokens[1:], tokens[2:], strict=False))) == 38
