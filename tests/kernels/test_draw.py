"""Both ways of drawing, beside a slow and obvious statement of the rule."""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.gpu import back_end
from vlserve.engine.sampling.sampler import uniform
from vlserve.kernels.reference import Kernels
from vlserve.kernels.samples import Shapes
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


def draw_with(kernels, logits, params, numbers):
    knobs = [
        (p.temperature, p.min_p, p.top_k, p.top_p, n) for p, n in zip(params, numbers, strict=True)
    ]
    return kernels.draw(kernels.upload(np.array(logits)), np.array(knobs)).tolist()


def on_host(*rows):
    return draw_with(Kernels(torch.device("cpu"), torch.float32), *rows)


def on_device(*rows):
    with mock.patch("vlserve.kernels.gpu.triton_backend.VOCABULARY_TILE", 256):
        return draw_with(back_end("triton", Shapes(32, 1, 1, 16), "float32"), *rows)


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


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_token_takes_its_share_of_the_unit_interval(settings):
    logits, params, count = some_logits(), sampling(**settings), 1000
    tokens = on_host([logits] * count, [params] * count, (np.arange(count) + 0.5) / count)
    counts, expected = np.bincount(tokens, minlength=len(logits)), distribution(logits, params)
    assert not counts[expected == 0].any()
    assert np.abs(counts.cumsum() - count * expected.cumsum()).max() <= 0.501


@both
def test_a_row_draws_the_same_beside_any_others(draw):
    params = [sampling(**settings) for settings in [{}, *SETTINGS]]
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


def test_triton_draws_the_references_tokens():
    params = [sampling(**settings) for settings in SETTINGS] * 2
    logits = [some_logits(seed).round(seed % 2) for seed in range(len(params))]
    numbers = [uniform(9, index) for index in range(len(params))]
    assert on_device(logits, params, numbers) == on_host(logits, params, numbers)


def test_a_cpus_draws_never_change_since_captures_depend_on_them():
    params, rows = [sampling(**settings) for settings in SETTINGS], range(len(SETTINGS))
    tokens = on_host([some_logits(n, 50_000) for n in rows], params, [uniform(3, n) for n in rows])
    assert tokens == [29904, 30266, 20192, 31982, 13276, 49164, 33413, 48159, 31560]
