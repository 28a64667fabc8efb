"""The runner's contract, and what it does when a step goes wrong."""

import numpy as np
import pytest
import torch
from msgspec import structs

from tests.support.engines import Driver, PromptMaker, edited, load, mixed_requests, tiny_checkpoint
from vlserve.messages import Chunk, Encode, Step, Stepped
from vlserve.types import Grid, ImageSpan, Prompt, SamplingParams

POISON = 400
GREEDY = SamplingParams(max_tokens=8, logprobs=2)
FORMATS = [
    {"attention_backend": "torch"},
    {"attention_backend": "torch", "dtype": "bfloat16"},
    {"attention_backend": "torch", "dtype": "float16"},
    {"attention_backend": "cpu"},
    {"attention_backend": "cpu", "dtype": "auto"},
    {"attention_backend": "cpu", "dtype": "auto", "quantization": "int8"},
]


@pytest.fixture(scope="module", params=[np.nan, np.inf])
def poisoned(request, tmp_path_factory):
    def weights(tensors):
        tensors["model.embed_tokens.weight"][POISON, 3] = request.param

    return edited("qwen2_vl", tmp_path_factory.mktemp("poisoned"), weights=weights)


@pytest.mark.parametrize("settings", FORMATS, ids=str)
def test_a_non_finite_weight_fails_only_the_requests_that_reach_it(poisoned, settings, caplog):
    runner = load(poisoned, max_num_batched_tokens=32, kv_cache_memory_bytes=1 << 16, **settings)
    assert "model.embed_tokens.weight holds NaN or infinity" in caplog.text
    params = structs.replace(GREEDY, logit_bias=((POISON, -100.0),))
    innocent = Prompt((5, 6, 7)), params
    early, late = Prompt((1, POISON, *range(60))), Prompt((1, 2, POISON))
    driver = Driver(runner)
    beside, *guilty = driver.run(innocent, (early, params), (late, params))
    assert [[sample.error for sample in samples] for samples in guilty] == [["non_finite"]] * 2
    assert not any(chunk.sample for step in driver.steps for chunk in step.chunks if chunk.seq == 1)
    # These take over the blocks that hold NaN.
    after = Driver(runner).run(*[innocent] * 5)
    for samples in (beside, *after):
        assert [sample.error for sample in samples] == [None] * 8


@pytest.mark.parametrize("settings", FORMATS, ids=str)
def test_a_non_finite_image_spares_the_text_beside_it(tmp_path, settings):
    def weights(tensors):
        tensors["model.visual.blocks.0.mlp.linear_fc1.weight"][2, 2] = np.nan

    runner = load(edited("qwen3_vl", tmp_path, weights=weights), **settings)
    text, _, image, *_ = mixed_requests("qwen3_vl", max_tokens=3)
    sound, failed = Driver(runner).run(text, image)
    assert [sample.error for sample in sound + failed] == [None, None, None, "non_finite"]


def exhaust_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize("kernel", ["fuse_vision", "logits"])
def test_a_step_that_runs_out_of_memory_comes_again_smaller_and_loses_nothing(kernel, monkeypatch):
    runner = load(tiny_checkpoint("qwen3_vl"), deterministic=True)
    requests = mixed_requests("qwen3_vl", max_tokens=5)
    calm = Driver(runner).run(*requests)
    real, calls = getattr(runner.kernels, kernel), iter(range(10**6))

    def failing(*arguments):
        result = real(*arguments)
        if next(calls) in (1, 4):
            exhaust_memory()
        return result

    monkeypatch.setattr(runner.kernels, kernel, failing)
    driver = Driver(runner)
    assert driver.run(*requests) == calm
    assert sum(isinstance(m, Stepped) and m.out_of_memory for m in driver.messages) == 2


def test_other_errors_are_not_taken_for_a_lack_of_memory(monkeypatch):
    runner = load(tiny_checkpoint("llama"))
    monkeypatch.setattr(runner.kernels, "logits", lambda x, head: x @ x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Driver(runner).run((Prompt((1, 2)), GREEDY))


def run(runner, **work):
    runner.launch(Step(0, **work))
    return runner.collect()


def test_known_tokens_are_forced_and_the_draw_is_still_reported():
    runner = load(tiny_checkpoint("llama"), deterministic=True)
    runner.add(0, Prompt((1, 2)), GREEDY, [7])
    runner.add(1, Prompt((1, 2, 7)), GREEDY, [])
    (drawn,) = run(runner, chunks=(Chunk(0, 0, 2, (0,), True),))
    assert drawn.token != 7
    forced, whole = run(runner, chunks=(Chunk(0, 2, 1, (0,), True), Chunk(1, 0, 3, (1,), True)))
    assert forced.top == whole.top


def test_a_step_may_only_encode_and_evicted_embeddings_are_gone():
    runner = load(tiny_checkpoint("qwen2_vl"))
    prompt = PromptMaker("qwen2_vl", 0).image(2, 2).text(1).prompt()
    (digest,), chunks = prompt.pixels, (Chunk(0, 0, 5, (0,), True),)
    runner.add(0, prompt, GREEDY, [])
    assert run(runner, encodes=(Encode(0, digest, 0, runner.capacity.encoder_stages),)) == []
    assert len(run(runner, chunks=chunks)) == 1
    with pytest.raises(KeyError, match=digest):
        run(runner, evict=("unknown", digest), chunks=chunks)


def test_pixels_that_do_not_match_their_grid_are_an_error():
    right = PromptMaker("qwen2_vl", 0).image(2, 3).prompt()
    turned = ImageSpan(0, 6, Grid(1, 3, 2), right.spans[0].digest)
    with pytest.raises(ValueError, match="does not match"):
        Driver(load(tiny_checkpoint("qwen2_vl"))).run(
            (Prompt(right.token_ids, (turned,), right.pixels), GREEDY)
        )


def test_placeholder_tokens_outside_a_span_are_text():
    runner = load(tiny_checkpoint("qwen2_vl"))
    placeholders = PromptMaker("qwen2_vl", 0).image(2, 3).prompt().token_ids
    driver = Driver(runner)
    (samples,) = driver.run((Prompt((0, *placeholders)), GREEDY))
    assert [sample.error for sample in samples] == [None] * 8
    assert not any(step.encodes for step in driver.steps)


def test_loading_and_each_layer_tick():
    ticks = []
    checkpoint = tiny_checkpoint("qwen2_vl")
    runner = load(checkpoint, lambda: ticks.append(1), attention_backend="torch")
    assert len(ticks) > 50  # one for each tensor
    ticks.clear()
    prompt = PromptMaker("qwen2_vl", 0).image(2, 2).prompt()
    Driver(runner).run((prompt, SamplingParams(max_tokens=1)))
    assert len(ticks) >= checkpoint.text.layers + checkpoint.vision.layers
