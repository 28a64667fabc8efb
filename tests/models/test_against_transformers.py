"""Every family's log-probabilities, through the real scheduler, beside transformers' in float32."""

import functools
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import FAMILIES, TINY, VISION_FAMILIES, tiny
from tests.support.engines import load, mixed_requests, tiny_checkpoint
from tests.support.scenarios import SCENARIOS, batched
from vlserve.checkpoint import load_checkpoint
from vlserve.engine import sequence
from vlserve.multimodal.positions import positions

TOLERANCE = 1e-3


@functools.cache
def runner(family, backend):
    return load(tiny_checkpoint(family), attention_backend=backend)


@functools.cache
def oracle(family):
    vision = family in VISION_FAMILIES
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(tiny(family), output_loading_info=True)
    assert not any(report.values())
    return model


EXPECTED = {}


def expected_logprobs(family, prompt, output):
    tokens = (*prompt.token_ids, *output[:-1])
    if (family, tokens) not in EXPECTED:
        inputs = {}
        if prompt.spans:
            inputs = TINY[family].oracle_inputs(tiny(family), prompt, len(tokens))
        with torch.inference_mode():
            logits = oracle(family)(input_ids=torch.tensor([tokens]), **inputs).logits[0]
        EXPECTED[family, tokens] = logits[-len(output) :].log_softmax(1).numpy()
    return EXPECTED[family, tokens]


def largest_error(family, requests, results):
    errors = []
    for (prompt, params), samples in zip(requests, results, strict=True):
        assert len(samples) == params.max_tokens
        expected = expected_logprobs(family, prompt, [sample.token for sample in samples])
        for row, sample in zip(expected, samples, strict=True):
            assert len(sample.top) == params.logprobs
            errors.append(abs(sample.top[0][1] - row.max()))
            errors += [
                abs(row[t] - value) for t, value in ((sample.token, sample.logprob), *sample.top)
            ]
    return np.max(errors)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match(family, backend, scenario):
    requests = mixed_requests(family)
    assert largest_error(family, requests, scenario(runner(family, backend), requests)) < TOLERANCE


@pytest.mark.parametrize("family", [family for family in FAMILIES if TINY[family].mrope])
def test_the_comparison_fails_when_height_and_width_are_swapped(family, monkeypatch):
    monkeypatch.setattr(sequence, "positions", lambda prompt: positions(prompt)[[0, 2, 1]])
    for request in mixed_requests(family)[2:]:
        results = batched(runner(family, "torch"), [request])
        assert largest_error(family, [request], results) > 20 * TOLERANCE


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_long_work_gives_the_same_result_in_slabs(family, monkeypatch):
    model = runner(family, "torch")
    monkeypatch.setattr(model.kernels, "slab_rows", 11)
    requests = mixed_requests(family)
    assert largest_error(family, requests, batched(model, requests)) < TOLERANCE


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_loads_as_transformers_saves_it(family, original_names, tmp_path):
    own = shutil.ignore_patterns("config.json", "*.safetensors")
    shutil.copytree(tiny(family), tmp_path, ignore=own, dirs_exist_ok=True)
    oracle(family).save_pretrained(
        tmp_path, max_shard_size="200KB", save_original_format=original_names
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    saved, published = load_checkpoint(str(tmp_path)), tiny_checkpoint(family)
    assert (saved.text, saved.vision) == (published.text, published.vision)
    requests = mixed_requests(family)[-1:]
    assert largest_error(family, requests, batched(load(saved), requests)) < TOLERANCE
