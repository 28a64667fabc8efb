"""Masks, as the sampler asks for them, from a real worker."""

import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher

from tests.support.checkpoints import tiny
from vlserve.checkpoint import load_checkpoint
from vlserve.engine.sampling import grammar, mask_client
from vlserve.engine.sampling.grammar import POOL_SECONDS, POOL_SHARE, SAVED_SECONDS, Grammars
from vlserve.engine.sequence import SequenceState
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.types import Prompt, SamplingParams

CHECKPOINT = load_checkpoint(str(tiny("llama")), None)
TOKENIZER = Tokenizer(CHECKPOINT)
CODE = "[01]{2}xyz[2-4]{3}"


@pytest.fixture
def grammars():
    """In an engine that also runs a request with no grammar."""
    ticks, running = [], [SequenceState(Prompt((1,)), SamplingParams(max_tokens=9), (), False)]
    grammars = Grammars(CHECKPOINT, lambda: ticks.append(None), running)
    grammars.ticks, grammars.running = ticks, running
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


def worker_of(grammars):
    return psutil.Process(grammars._worker._process.pid)


def costly(lead, options=20_000):
    """Its next mask takes minutes."""
    return position(f"[01]{{{lead}}}" + "2?3?" * options + "4", "0" * lead)


def test_a_mask_that_would_take_minutes_fails_its_own_sequences_alone(grammars):
    sound = position(CODE, "01xyz")
    grammars.masks([sound])
    forks, ticks = worker_of(grammars).children(), len(grammars.ticks)
    *guilty, innocent = grammars.masks([*(costly(2) for _ in range(8)), sound])
    assert guilty == ["grammar"] * 8
    assert len(grammars.ticks) > ticks + 4, "the watchdog would take the wait for a hang"
    assert allowed(innocent) == ["234"]
    assert worker_of(grammars).children() == forks, "the sound grammar had to begin again"


def test_a_run_of_costly_grammars_gets_one_pool_and_a_new_sound_one_needs_none(
    grammars, monkeypatch
):
    now = time.monotonic()  # The pool does not refill, however long these take.
    monkeypatch.setattr(grammar, "time", SimpleNamespace(monotonic=lambda: now))
    errors = [grammars.masks([costly(0, 20_000 + number)]) for number in range(5)]
    assert errors == [["grammar"]] + [["grammar_busy"]] * 4
    used = sum(worker_of(grammars).cpu_times()[2:4])  # by the forks that have ended
    assert POOL_SECONDS < used < POOL_SECONDS + 5 * 2 * SAVED_SECONDS
    assert allowed(*grammars.masks([position(CODE)])) == ["01"]


def test_a_schema_that_is_slow_to_compile_waits_for_a_drained_pool_and_spends_none(
    grammars, monkeypatch
):
    ask, tries, clock = mask_client.GrammarProcess.ask, [], [0.0]

    def slowly(process, asks, seconds):
        """Compiling takes 0.6 s, on any machine."""
        tries.append(seconds)
        if seconds <= 0.6:
            os.kill(process._pid, signal.SIGPROF)
        return mask_client.Reply(ask(process, asks, 60).answers, 0.6)

    monkeypatch.setattr(mask_client.GrammarProcess, "ask", slowly)
    monkeypatch.setattr(grammar, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    grammars._pool = grammar._Pool()
    first, second, third = (position(f"{digit}x") for digit in "123")
    *served, error = grammars.masks([first, second, third])
    assert ([allowed(masks) for masks in served], error) == ([["1"], ["2"]], "grammar_busy")
    for clock[0] in range(1, 10):
        assert grammars.masks([third]) == ["grammar_busy"]
    assert len(tries) == 3
    clock[0] = POOL_SECONDS / POOL_SHARE + 1
    assert allowed(*grammars.masks([third])) == ["3"]


@pytest.mark.parametrize("alone", [False, True])
def test_a_grammar_that_is_slow_at_every_token_fails_only_if_others_wait(
    grammars, monkeypatch, alone
):
    ask = mask_client.GrammarProcess.ask

    def slowly(process, asks, seconds):
        """Every mask takes 40 ms, on any machine."""
        if seconds <= 0.04:
            os.kill(process._pid, signal.SIGPROF)
        return mask_client.Reply(ask(process, asks, 60).answers, 0.04)

    monkeypatch.setattr(mask_client.GrammarProcess, "ask", slowly)
    monkeypatch.setattr(grammar, "POOL_SHARE", 0)
    state, _, _ = position("0*", "0" * 90)
    if alone:
        grammars.running[:] = [state]
    served = sum(grammars.masks([(state, index, ())]) != ["grammar"] for index in range(90))
    assert served == 90 if alone else 20 < served < 40


def test_past_the_bound_on_memory_the_largest_grammar_ends(grammars, monkeypatch):
    monkeypatch.setattr(grammar, "MEMORY", 8 << 20)
    monkeypatch.setattr(mask_client, "WEIGH_SECONDS", 0)
    large = position("|".join(f"x{n * 7919}y" for n in range(40_000)))
    sound = position(CODE)
    assert "grammar" not in grammars.masks([large, sound])
    assert [masks == "grammar" for masks in grammars.masks([large, sound])] == [True, False]


def test_only_so_many_grammars_stay_compiled_beside_those_in_use(grammars, monkeypatch):
    monkeypatch.setattr(grammar, "IDLE_GRAMMARS", 2)
    in_use = position(CODE)
    grammars.masks([in_use])
    (kept,) = worker_of(grammars).children()
    for number in range(8):
        assert allowed(*grammars.masks([position(str(number))])) == [str(number)]
    forks = worker_of(grammars).children()
    assert kept in forks and len(forks) == 4


@pytest.mark.parametrize("fork", [False, True])
def test_a_worker_that_is_killed_from_outside_costs_no_sequence(grammars, fork):
    sound = [position(CODE, "01xyz"), position("ab", "a")]
    grammars.masks(sound)
    worker = worker_of(grammars)
    for process in worker.children() if fork else [*worker.children(), worker]:
        process.kill()
    assert list(map(allowed, grammars.masks(sound))) == [["234"], ["b"]]
