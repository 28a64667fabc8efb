"""What each number format costs in quality: `python -m benchmarks.quality`.

The model answers questions about photographs in float32. Every format then reads the same prompts
and answers, and its next-token distributions over the answers are compared with those of
transformers in float32. transformers in bfloat16 is the yardstick.
"""

import argparse
import asyncio
import dataclasses
import os

import numpy as np
import skimage.data
import torch
from msgspec import structs
from PIL import Image
from transformers import AutoModelForImageTextToText

from tests.support import engines
from tests.support.media import image_part, turn
from vlserve.checkpoint import load_checkpoint
from vlserve.config import DEFAULT_MODEL, Settings
from vlserve.kernels import cpu
from vlserve.prompt.builder import PromptBuilder
from vlserve.types import SamplingParams

QUESTIONS = {
    "astronaut": "Describe this image in detail.",
    "chelsea": "What animal is this, and what does it look like?",
    "coffee": "Write a short story about this picture.",
    "rocket": "What is happening here? Explain in detail.",
    "page": "Transcribe the text.",
    "camera": "Describe the person and the background.",
    "coins": "What are these objects? Describe each row.",
    "hubble_deep_field": "Describe this image for someone who cannot see it.",
}
FORMATS = {
    "float32": {"dtype": "float32"},
    "auto": {"dtype": "auto"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "auto", "quantization": "int8"},
}


def message(photo: np.ndarray, question: str, detail: str = "auto") -> dict:
    return turn("user", image_part(Image.fromarray(photo), detail=detail), question)


async def build_prompts(checkpoint, detail):
    builder = PromptBuilder(Settings(), checkpoint)
    await builder.start()
    try:
        chats = ([message(getattr(skimage.data, n)(), q, detail)] for n, q in QUESTIONS.items())
        return [
            (await builder.chat(c, max_tokens=4096, max_span_tokens=4096)).prompt for c in chats
        ]
    finally:
        await builder.close()


def answered(checkpoint, prompts, tokens, **settings):
    """Each prompt with a sampled answer appended, and the answer's length."""
    params = SamplingParams(
        max_tokens=tokens, temperature=0.7, stop_token_ids=checkpoint.stop_token_ids
    )
    runner = engines.load(checkpoint, threads=torch.get_num_threads(), **settings)
    answers = engines.Driver(runner).run(*((prompt, params) for prompt in prompts))
    return [
        (structs.replace(p, token_ids=(*p.token_ids, *(s.token for s in answer[:-1]))), len(answer))
        for p, answer in zip(prompts, answers, strict=True)
    ]


def vlserve_logits(checkpoint, texts, settings):
    runner = engines.load(checkpoint, threads=torch.get_num_threads(), **settings)
    forward, rows, kept = runner.forward, [], []

    def keep_every_row(inputs, token_ids):
        output = forward(dataclasses.replace(inputs, first_wanted=0), token_ids)
        rows.append(runner.model.logits(output.hidden))
        return output

    runner.forward = keep_every_row
    for prompt, length in texts:
        engines.Driver(runner).run((prompt, SamplingParams(max_tokens=1)))
        kept.append(torch.cat(rows)[-length:].clone())
        rows.clear()
    return torch.cat(kept)


@torch.inference_mode()
def transformers_logits(checkpoint, texts, dtype, **options):
    model = AutoModelForImageTextToText.from_pretrained(checkpoint.folder, dtype=dtype, **options)
    vision, kept = checkpoint.vision, []
    for prompt, length in texts:
        data = bytearray().join(prompt.pixels[span.digest].data for span in prompt.spans)
        tiles = torch.frombuffer(data, dtype=torch.uint8).view(-1, *[vision.tile_size] * 2, 3)
        tiles = (tiles / 255 - torch.tensor(vision.image_mean)) / torch.tensor(vision.image_std)
        pixels = tiles.permute(0, 3, 1, 2)[None].to(dtype)
        logits = model(input_ids=torch.tensor([prompt.token_ids]), pixel_values=pixels).logits
        kept.append(logits[0, -length:].float())
    return torch.cat(kept)


def report(name, logits, reference):
    expected, actual = reference.double().log_softmax(1), logits.double().log_softmax(1)
    divergence = (expected.exp() * (expected - actual)).sum(1)
    agreement = (expected.argmax(1) == actual.argmax(1)).double().mean()
    print(
        f"{name:24} mean KL {divergence.mean():.1e}  worst {divergence.max():.1e}  "
        f"top-1 {agreement:.1%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="an Idefics3 checkpoint")
    parser.add_argument("--detail", default="low", choices=["low", "auto"])
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    options = parser.parse_args()
    checkpoint = load_checkpoint(options.model)
    prompts = asyncio.run(build_prompts(checkpoint, options.detail))
    texts = answered(checkpoint, prompts, options.tokens)
    reference = transformers_logits(checkpoint, texts, torch.float32)
    print(f"{len(reference)} tokens of {len(texts)} answers")
    report(
        "transformers bfloat16", transformers_logits(checkpoint, texts, torch.bfloat16), reference
    )
    for name in cpu.instruction_sets():
        os.environ[cpu.VARIABLE] = name
        for label, settings in FORMATS.items():
            report(f"{name} {label}", vlserve_logits(checkpoint, texts, settings), reference)


if __name__ == "__main__":
    main()
