"""SmolVLM and SmolLM2 in float32: the same prompt ids and greedy tokens as transformers."""

import base64
import io

import pytest
import torch
import transformers
from PIL import Image
from skimage import data

from tests.support.engines import Driver, load
from vlserve.checkpoint import load_checkpoint
from vlserve.config import DEFAULT_MODEL, GIB, Settings
from vlserve.prompt.builder import PromptBuilder
from vlserve.types import SamplingParams

TOKENS = 12


async def build(checkpoint, messages, **options):
    builder = PromptBuilder(Settings(), checkpoint)
    try:
        built = await builder.chat(messages, max_tokens=4096, max_span_tokens=4096, **options)
    finally:
        await builder.close()
    return built.prompt


def compare(runner, checkpoint, prompt, oracle, inputs):
    """transformers reads our tokens in one pass: each must be the one that it would draw."""
    assert list(prompt.token_ids) == inputs["input_ids"][0].tolist()
    params = SamplingParams(max_tokens=TOKENS, logprobs=0, stop_token_ids=checkpoint.stop_token_ids)
    (samples,) = Driver(runner).run((prompt, params))
    tokens = [sample.token for sample in samples]
    ids = torch.tensor([[*prompt.token_ids, *tokens[:-1]]])
    with torch.inference_mode():
        logits = oracle(input_ids=ids, pixel_values=inputs.get("pixel_values")).logits[0]
    best = logits[-len(tokens) :].log_softmax(1).max(1)
    assert tokens == best.indices.tolist()
    assert [sample.logprob for sample in samples] == pytest.approx(best.values.tolist(), abs=1e-3)
    return tokens


@pytest.fixture(scope="module")
def smolvlm():
    checkpoint = load_checkpoint(DEFAULT_MODEL)
    kind = transformers.AutoModelForImageTextToText
    return checkpoint, load(checkpoint), kind.from_pretrained(checkpoint.folder, dtype="float32")


@pytest.mark.parametrize(
    ("options", "tiles"),
    [({"do_image_splitting": False}, 1), ({"size": {"longest_edge": 1024}}, 3)],
)
async def test_smolvlm_describes_a_photograph(smolvlm, options, tiles):
    checkpoint, runner, oracle = smolvlm
    photo, file = Image.fromarray(data.chelsea()[40:260]), io.BytesIO()
    photo.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    question = {"type": "text", "text": "What animal is this?"}
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}
    ]
    prompt = await build(checkpoint, messages, processor_kwargs=options)
    assert len(prompt.spans) == tiles

    processor = transformers.AutoProcessor.from_pretrained(checkpoint.folder)
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(
        checkpoint.folder, **options
    )
    turn = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(turn, add_generation_prompt=True)
    inputs = processor(text=text, images=[photo], return_tensors="pt")
    assert "cat" in processor.decode(compare(runner, checkpoint, prompt, oracle, inputs)).lower()


def test_a_step_of_smolvlm_is_about_one_tile(smolvlm):
    runner = smolvlm[1]
    capacity = runner.capacity
    assert (capacity.encoder_stages, capacity.encoder_budget) == (12, 12 * 64)
    assert capacity.max_num_batched_tokens == 1024
    assert capacity.num_blocks * capacity.block_size * runner.model.keeps.token_bytes <= GIB


async def test_smollm2_answers_a_question():
    checkpoint = load_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype="float32")
    prompt = await build(checkpoint, messages)
    assert "Paris" in tokenizer.decode(
        compare(load(checkpoint), checkpoint, prompt, oracle, inputs)
    )
