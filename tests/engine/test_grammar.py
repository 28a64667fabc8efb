"""Masks, as the sampler asks for them, from a real worker."""

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher

from tests.support.checkpoints import tiny
from vlserve.checkpoint import load_checkpoint
from vlserve.engine.sampling.grammar import Grammars
from vlserve.engine.sampling.mask_worker import SAVED_SECONDS
from vlserve.engine.sequence import SequenceState
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.types import Prompt, SamplingParams

CHECKPOINT = load_checkpoint(str(tiny("llama")), None)
TOKENIZER = Tokenizer(CHECKPOINT)
CODE = "[01]{2}xyz[2-4]{3}"


@pytest.fixture(scope="module")
def grammars():
    ticks = []
    grammars = Grammars(CHECKPOINT, lambda: ticks.append(None))
    grammars.ticks = ticks
    return grammars


def ids(text):
    return [TOKENIZER.token_id(character) for character in text]


def position(regex, output="", draft=""):
    params = SamplingParams(max_tokens=99, grammar=LLMatcher.grammar_from_regex(regex))
    return SequenceState(Prompt((1,)), params, ids(output), False), len(output), ids(draft)


def allowed(masks):
    rows = np.unpackbits(masks.bits, axis=1, bitorder="little")
    return ["".join(sorted(TOKENIZER.decode(np.flatnonzero(row).tolist(), True))) for row in rows]


def test_a_draft_gets_the_masks_of_its_tokens_and_leaves_no_trace(grammars):
    state, index, draft = position(CODE, "0", "1xyz29")
    (masks,) = grammars.masks([(state, index, draft)])
    assert allowed(masks) == ["01", "x", "y", "z", "234", "234"]
    state.tokens += ids("0")
    (masks,) = grammars.masks([(state, index + 1, ())])
    assert (allowed(masks), masks.forced) == (["x"], ids("xyz"))


def test_a_mask_that_would_take_minutes_fails_its_own_sequences_alone(grammars):
    costly = "[01][01]" + "2?3?" * 40_000 + "4"
    sound = position(CODE, "01xyz")
    grammars.masks([sound])
    worker, ticks = grammars._worker, len(grammars.ticks)
    *guilty, innocent = grammars.masks([*(position(costly, "01") for _ in range(64)), sound])
    assert guilty == [None] * 64
    assert grammars._worker is worker
    assert len(grammars.ticks) > ticks + 4, "the watchdog would take the wait for a hang"
    assert allowed(innocent) == ["234"]


def test_after_one_such_grammar_the_next_ones_cost_less_however_long_their_output(grammars):
    costly = [position(f"[01]{{{n}}}" + "2?3?" * 20_000 + "4", "0" * n) for n in range(200, 205)]
    assert grammars.masks(costly[:1]) == [None]
    worker = psutil.Process(grammars._worker._process.pid)
    before = worker.cpu_times().children_user
    assert grammars.masks(costly[1:]) == [None] * 4
    assert 0 < worker.cpu_times().children_user - before < 2 * SAVED_SECONDS


@pytest.mark.parametrize("fork", [False, True])
def test_a_worker_that_is_killed_from_outside_costs_no_sequence(grammars, fork):
    sound = position(CODE, "01xyz")
    grammars.masks([sound])
    worker = psutil.Process(grammars._worker._process.pid)
    (worker.children()[0] if fork else worker).kill()
    assert allowed(*grammars.masks([sound])) == ["234"]
