"""The same greedy work on random weights, by the engine and by transformers."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.gpu.parts import Row
from benchmarks.gpu.work import Work, gpu_limits, least_seconds, seconds
from vlserve.checkpoint import checkpoint_for
from vlserve.config import Settings
from vlserve.engine.core import Engine
from vlserve.engine.runner.loader import load
from vlserve.kernels.select import choose_device
from vlserve.messages import FromEngine, Stepped, Submit
from vlserve.spec import Checkpoint
from vlserve.types import Grid, ImageSpan, Pixels, Prompt, SamplingParams


def time_engine(settings: Settings, works: list[Work]) -> Iterator[Row]:
    """The scheduler and the runner, as the engine process drives them. Images start as pixels."""
    checkpoint = checkpoint_for(settings)
    runner = load(settings, checkpoint, lambda: None)
    yield runner.capacity.details
    messages: list[FromEngine] = []
    engine, ids = Engine(runner, messages.append), itertools.count()

    def run(work: Work, prompts: list[Prompt]) -> None:
        messages.clear()
        for prompt in prompts:
            engine.handle(Submit(next(ids), prompt, SamplingParams(max_tokens=work.output)))
        while engine.step():
            pass
        samples = [s for m in messages if isinstance(m, Stepped) for s in m.samples if not s.error]
        assert len(samples) == work.requests * work.output, "a request failed"

    def prepare(work: Work) -> Callable[[], None]:
        return partial(run, work, [random_prompt(work, checkpoint) for _ in range(work.requests)])

    for work in works:
        yield _row(work, seconds(partial(prepare, work), runner.kernels.device))


def time_transformers(settings: Settings, works: list[Work]) -> Iterator[Row]:
    """`generate` on one request at a time, as its own server would, and on all as one batch.

    Images start as patches on the device.
    """
    from transformers import AutoConfig, AutoModelForImageTextToText

    checkpoint = checkpoint_for(settings)
    device, dtype = choose_device(settings.device), getattr(torch, checkpoint.dtype)
    with device:
        config = AutoConfig.from_pretrained(checkpoint.folder)
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    vision = checkpoint.vision
    assert vision is not None

    def run(work: Work, inputs: dict[str, torch.Tensor]) -> None:
        lengths = {"min_new_tokens": work.output, "max_new_tokens": work.output}
        tokens = model.generate(**inputs, **lengths, do_sample=False)
        assert tokens.shape[1] == inputs["input_ids"].shape[1] + work.output

    def prepare(work: Work) -> Callable[[], None]:
        ids = torch.tensor(
            [work.token_ids(checkpoint.text.vocab_size) for _ in range(work.requests)]
        )
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if work.image_tokens:
            rows, columns = (side * vision.merge_size for side in work.image)
            features = 3 * vision.temporal_patch_size * vision.patch_size**2
            inputs["pixel_values"] = torch.randn(len(ids) * rows * columns, features, dtype=dtype)
            inputs["image_grid_thw"] = torch.tensor([[1, rows, columns]] * len(ids))
            inputs["mm_token_type_ids"] = (ids == config.image_token_id).int()
        return partial(run, work, {name: value.to(device) for name, value in inputs.items()})

    for work in works:
        alone = seconds(partial(prepare, work._replace(requests=1)), device)
        yield _row(work, work.requests * alone) | {"way": "in_turn"}
        if work.requests > 1:
            yield _row(work, seconds(partial(prepare, work), device)) | {"way": "batched"}


def compare(
    settings: Settings, works: list[Work], ours: dict[str, list[Row]], peers: list[Row]
) -> Iterator[Row]:
    checkpoint = checkpoint_for(settings)
    limits = gpu_limits(checkpoint)
    yield limits._asdict()
    least = {item.name: least_seconds(item, checkpoint, limits) for item in works}
    for name, rows in ours.items():
        for row in (row for row in rows if "work" in row):
            ratios = {
                f"times_transformers_{peer['way']}": peer["seconds"] / row["seconds"]
                for peer in peers
                if peer["work"] == row["work"]
            }
            which = {key: row[key] for key in ("work", "sampling") if key in row}
            yield {"by": name, **which, "of_limit": least[row["work"]] / row["seconds"], **ratios}


def _row(work: Work, spent: float) -> Row:
    return {"work": work.name, "seconds": spent, "tokens_per_second": work.counted / spent}


def random_prompt(work: Work, checkpoint: Checkpoint) -> Prompt:
    token_ids = tuple(work.token_ids(checkpoint.text.vocab_size))
    if not work.image_tokens:
        return Prompt(token_ids)
    assert checkpoint.vision is not None
    side = checkpoint.vision.patch_size * checkpoint.vision.merge_size
    grid = Grid(1, *work.image)
    height, width = grid.h * side, grid.w * side
    pixels = Pixels(1, height, width, np.random.default_rng().bytes(3 * height * width))
    digest = pixels.digest(grid)
    return Prompt(token_ids, (ImageSpan(1, grid.tokens, grid, digest),), {digest: pixels})
