"""Both ways of drawing, beside a slow and obvious statement of the rule."""

import numpy as np
import pytest
import torch

from vlserve.engine.sampling.draw import draw_on_device, draw_on_host, uniform
from vlserve.types import SamplingParams

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.4},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.0, "top_k": 10**6},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 1.5, "top_p": 0.97},
    {"temperature": 1.0, "min_p": 0.2},
    {"temperature": 1.0, "min_p": 0.05, "top_p": 0.7},
    {"temperature": 1.3, "min_p": 0.01, "top_k": 30, "top_p": 0.8},
]


def sampling(**settings):
    return SamplingParams(max_tokens=1, **settings)


def on_host(logits, params, numbers):
    with np.errstate(all="ignore"):
        return list(map(draw_on_host, logits, params, numbers))


def on_device(logits, params, numbers):
    return draw_on_device(
        torch.tensor(np.array(logits)), params, numbers, torch.from_numpy
    ).tolist()


both = pytest.mark.parametrize("draw", [on_host, on_device])


def distribution(logits, params):
    chances = np.exp((logits.astype(float) - logits.max()) / params.temperature)
    ranked = sorted(range(len(logits)), key=lambda token: -chances[token])
    ranked = [token for token in ranked if chances[token] >= params.min_p][: params.top_k or None]
    wanted, result = params.top_p * chances[ranked].sum(), np.zeros(len(logits))
    for token in ranked:
        result[token] = chances[token]
        if result.sum() >= wanted:
            break
    return result / result.sum()


def some_logits(seed=0, size=700):
    """Rounded, so that there are ties, as there are among 16-bit logits."""
    return np.random.default_rng(seed).normal(0, 2.5, size).round(1).astype(np.float32)


@both
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_token_takes_its_share_of_the_unit_interval(draw, settings):
    logits, params, count = some_logits(), sampling(**settings), 1000
    tokens = draw([logits] * count, [params] * count, (np.arange(count) + 0.5) / count)
    counts, expected = np.bincount(tokens, minlength=len(logits)), distribution(logits, params)
    assert not counts[expected == 0].any()
    assert np.abs(counts.cumsum() - count * expected.cumsum()).max() <= 0.501


@both
def test_a_row_draws_the_same_beside_any_others(draw):
    params = [sampling(**settings) for settings in [{}, *SETTINGS]] * 3
    logits = [some_logits(seed) for seed in range(len(params))]
    numbers = [uniform(5, index) for index in range(len(params))]
    rows = zip(logits, params, numbers, strict=True)
    assert draw(logits, params, numbers) == [draw([x], [p], [n])[0] for x, p, n in rows]


@both
@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}], ids=str
)
def test_the_narrowest_settings_are_greedy_even_in_a_tie(draw, settings):
    logits = np.array([0, 3, 1, 3, 3], np.float32)
    params = sampling(**{"temperature": 1.0} | settings)
    assert draw([logits] * 3, [params] * 3, [0, 0.5, 0.999]) == [1, 1, 1]


@both
@pytest.mark.parametrize("settings", [*SETTINGS, {"temperature": 1e-5}], ids=str)
def test_a_masked_token_is_never_drawn(draw, settings):
    logits = np.full(600, -np.inf, np.float32)
    logits[[255, 300]] = 40, 40.5
    numbers = [0.0, 1e-300, 0.5, 1 - 2**-53]
    assert set(draw([logits] * 4, [sampling(**settings)] * 4, numbers)) <= {255, 300}


@both
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_still_gets_a_valid_id(draw, value):
    params = [sampling(**settings) for settings in SETTINGS]
    logits = [np.full(300, value, np.float32)] * len(params)
    assert all(0 <= token < 300 for token in draw(logits, params, [0.7] * len(params)))


def test_the_numbers_are_uniform_and_unrelated_across_seeds_and_indices():
    table = np.array([[uniform(seed, index) for index in range(100)] for seed in range(100)])
    counts = np.histogram(table, bins=20, range=(0, 1))[0]
    assert ((counts - 500) ** 2 / 500).sum() < 44  # chi-squared, 19 degrees of freedom, p = 0.001
    for a, b in ((table[1:], table[:-1]), (table[:, 1:], table[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.04
    assert len(set(table.ravel())) == table.size


def test_the_numbers_never_change_since_recordings_depend_on_them():
    assert [uniform(0, 0), uniform(2**64 - 1, 7)] == [0.3989128188003649, 0.697714490015982]
