"""What recurrent layers and experts add to the comparison with transformers."""

import numpy as np
import pytest
from msgspec import structs

from tests.models.test_against_transformers import TOLERANCE, largest_error, runner
from tests.support.engines import Driver, PromptMaker, edited, load, mixed_requests
from tests.support.scenarios import after_a_cache_hit, alone, chunked
from vlserve.engine.scheduler.states import States
from vlserve.errors import UsageError
from vlserve.messages import StateSlots

BACKENDS = pytest.mark.parametrize("backend", ["torch", "cpu"])


def run_out_of_memory_after_the_layers(model, monkeypatch, steps):
    """By then, every state of the step has advanced."""
    forward, count = model.forward, iter(range(10**6))

    def failing(*arguments):
        output = forward(*arguments)
        if next(count) in steps:
            raise MemoryError
        return output

    monkeypatch.setattr(model, "forward", failing)


@BACKENDS
def test_an_undone_step_does_not_advance_a_state_twice(backend, monkeypatch):
    model, requests = runner("qwen3_5", backend), mixed_requests("qwen3_5")
    run_out_of_memory_after_the_layers(model.model, monkeypatch, {1, 12})
    driver = Driver(model)
    assert largest_error("qwen3_5", requests, driver.run(*requests)) < TOLERANCE
    assert sum(getattr(message, "out_of_memory", 0) for message in driver.messages) == 2


def test_the_comparison_fails_when_a_state_is_advanced_twice(monkeypatch):
    model, requests = runner("qwen3_5", "cpu"), mixed_requests("qwen3_5")
    run_out_of_memory_after_the_layers(model.model, monkeypatch, {12})
    monkeypatch.setattr(States, "spoilt_by", lambda self, chunk: False)
    assert largest_error("qwen3_5", requests, Driver(model).run(*requests)) > 20 * TOLERANCE


@pytest.mark.parametrize("scenario", [chunked, after_a_cache_hit])
def test_the_comparison_fails_when_a_state_is_stale(scenario, monkeypatch):
    """A chunk that should read a snapshot reads what its own slot last held."""
    plan = States.plan

    def stale(self, seq, stop):
        stop, slots = plan(self, seq, stop)
        skipped = 0 <= slots.source < self.snapshots.size
        return stop, StateSlots(slots.target, slots.target) if skipped else slots

    monkeypatch.setattr(States, "plan", stale)
    requests = mixed_requests("qwen3_5")
    results = scenario(runner("qwen3_5", "cpu"), requests)
    assert largest_error("qwen3_5", requests, results) > 20 * TOLERANCE


@BACKENDS
def test_a_next_turn_and_other_choices_start_at_the_snapshot(backend):
    turn = PromptMaker("qwen3_5", 5).text(5).image(5, 7).text(9).prompt()
    params = structs.replace(mixed_requests("qwen3_5")[0][1], max_tokens=4, temperature=1.0)
    first = structs.replace(turn, token_ids=(*turn.token_ids, 1, 2, 3, 2))
    second = structs.replace(turn, token_ids=(*turn.token_ids, *range(10, 20)))
    choices = [(first, structs.replace(params, seed=seed)) for seed in range(3)]
    driver = Driver(runner("qwen3_5", backend))
    results = driver.run(*choices) + driver.run((second, params))
    assert largest_error("qwen3_5", [*choices, (second, params)], results) < TOLERANCE
    hits = {chunk.seq: chunk.cached for s in driver.steps for chunk in s.chunks if chunk.cached}
    assert hits == {1: 32, 2: 32, 3: 32}


def test_experts_load_one_by_one_and_a_draft_layer_is_passed_over(tmp_path):
    def unstack(tensors):
        tensors["mtp.fc.weight"] = np.zeros((2, 2), np.float32)
        for name in [name for name in tensors if name.endswith("experts.down_proj")]:
            root = name.removesuffix(".down_proj")
            gates, ups = np.split(tensors.pop(f"{root}.gate_up_proj"), 2, axis=1)
            for part, stack in {"gate": gates, "up": ups, "down": tensors.pop(name)}.items():
                tensors |= {f"{root}.{i}.{part}_proj.weight": x.copy() for i, x in enumerate(stack)}

    requests = mixed_requests("qwen3_5_moe")[:1]
    results = alone(load(edited("qwen3_5_moe", tmp_path, weights=unstack)), requests)
    assert largest_error("qwen3_5_moe", requests, results) < TOLERANCE


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["linear_attention"] * 3}, "no layer of full attention"),
        ({"layer_types": ["sliding_attention", *["full_attention"] * 2]}, "sliding-window"),
        ({"linear_num_key_heads": 3}, "must divide"),
        ({"num_experts_per_tok": 7}, "more than num_experts"),
        ({"hidden_size": 72}, "multiple of 32"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(change, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        edited("qwen3_5_moe", tmp_path, config=lambda config: config["text_config"].update(change))
