"""PaddleOCR-VL and GLM-OCR from a client's image to log-probabilities, beside transformers."""

import math
import random

import numpy as np
import pytest
import torch
import transformers

from tests.models.test_against_transformers import TOLERANCE, largest_error, oracle, runner
from tests.support.checkpoints import TINY, tiny
from tests.support.engines import Driver, edited, load, mixed_requests, tiny_checkpoint
from tests.support.media import ROOM, building, image_part, noise, turn
from tests.support.scenarios import alone
from vlserve.checkpoint import registry
from vlserve.multimodal.jobs import Header
from vlserve.multimodal.layout import Budget
from vlserve.multimodal.options import Options, Size
from vlserve.types import SamplingParams

OCR = pytest.mark.parametrize("family", ["paddleocr_vl", "glm_ocr"])


@OCR
def test_an_image_of_any_size_gets_the_processors_count(family):
    processor = getattr(transformers, f"{TINY[family].processor}ImageProcessorPil")()
    geometry, rng = registry.family(family).geometry(tiny_checkpoint(family), {}), random.Random(0)
    for scale in [5, 40] * 750:  # from thinner than a token to larger than any limit
        width, height = (round(scale * math.exp(rng.uniform(0, 5.2))) for _ in "ab")
        areas = sorted(rng.randrange(2000, 4_000_000) for _ in "ab")
        size = dict(zip(("shortest_edge", "longest_edge"), areas, strict=True))
        size = rng.choice([size, {}])
        options = Options(size=Size(**size))
        layout = geometry.image(Header(width, height), options, Budget(10**6, 0))
        asked = {"size": size} if size else {}
        assert 4 * layout.tokens == processor.get_number_of_image_patches(height, width, asked)


@OCR
@pytest.mark.parametrize("text_first", [False, True])
async def test_a_page_gets_transformers_ids_and_first_token(family, text_first):
    images, question = [noise(150, 90), noise(20, 70)], "OCR: <|IMAGE_END <sop"

    def messages(parts):
        return [turn("user", *([question, *parts] if text_first else [*parts, question]))]

    async with building(family) as builder:
        prompt = (await builder.chat(messages(map(image_part, images)), **ROOM)).prompt
    [[sample]] = Driver(runner(family, "cpu")).run(
        (prompt, SamplingParams(max_tokens=1, logprobs=0))
    )

    model, tokenizer = oracle(family), transformers.AutoTokenizer.from_pretrained(tiny(family))
    seen = TINY[family].image_processor(tiny(family))(images, return_tensors="pt")
    counts, filler = iter(seen.image_grid_thw.prod(1) // 4), model.config.image_token_id
    short = tokenizer.apply_chat_template(
        messages([{"type": "image"}] * 2), add_generation_prompt=True
    )["input_ids"]
    ids = [token for token in short for _ in range(next(counts) if token == filler else 1)]
    assert list(prompt.token_ids) == ids
    ids = torch.tensor([ids])
    with torch.inference_mode():
        logits = model(input_ids=ids, mm_token_type_ids=(ids == filler).int(), **seen).logits
    best = logits[0, -1].log_softmax(0).max(0)
    assert sample.token == best.indices
    assert sample.logprob == pytest.approx(best.values.item(), abs=TOLERANCE)


def test_glms_draft_layer_is_passed_over(tmp_path):
    draft = {"model.language_model.layers.2.eh_proj.weight": np.zeros((2, 2), np.float32)}
    requests = mixed_requests("glm_ocr")[:1]
    results = alone(load(edited("glm_ocr", tmp_path, weights=lambda t: t.update(draft))), requests)
    assert largest_error("glm_ocr", requests, results) < TOLERANCE


def test_glms_four_norms_run_in_the_fused_loop():
    assert runner("glm_ocr", "cpu").model._fused is not None
