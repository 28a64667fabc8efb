"""A real model behind the real scheduler, in this process, and prompts to give it."""

import functools
import itertools
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import HIDDEN, TINY, tiny
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.engine.core import Engine
from vlserve.engine.runner import loader as runner
from vlserve.messages import Step, Stepped, Submit
from vlserve.types import ImageSpan, Pixels, Prompt, SamplingParams

PLAIN_TOKENS = 340  # in every tiny tokenizer, the ids below this are ordinary text


@functools.cache
def tiny_checkpoint(family):
    return load_checkpoint(str(tiny(family)))


def tiny_config(family):
    return json.loads(Path(tiny(family), "config.json").read_text())


def edited(family, folder, *, weights=None, **files):
    """A copy of a tiny checkpoint. Each function changes a file's contents in place."""
    shutil.copytree(tiny(family), folder, dirs_exist_ok=True)
    if weights is not None:
        tensors = load_file(folder / "model.safetensors")
        weights(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, change in files.items():
        path = folder / f"{name}.json"
        value = json.loads(path.read_text())
        change(value)
        path.write_text(json.dumps(value))
    return load_checkpoint(str(folder))


def load(checkpoint, tick=lambda: None, **settings):
    # A second thread only slows a tiny model down.
    settings.setdefault("threads", 1 if checkpoint.text.hidden_size == HIDDEN else None)
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8} | settings
    return runner.load(Settings(**settings), checkpoint, tick)


class Driver:
    """`steps` and `load` say what the scheduler did, so a test can check that it did it."""

    def __init__(self, model_runner):
        self.messages = []
        self.engine = Engine(model_runner, self.messages.append)
        self._ids = itertools.count()

    def run(self, *requests):
        """Each is (prompt, params) or (prompt, params, output). Returns each one's samples."""
        samples = {next(self._ids): [] for _ in requests}
        for seq, request in zip(samples, requests, strict=True):
            self.engine.handle(Submit(seq, *request))
        first = len(self.messages)
        while self.engine.step():
            pass
        for message in self.messages[first:]:
            for sample in message.samples if isinstance(message, Stepped) else ():
                samples[sample.seq].append(sample)
        return list(samples.values())

    @property
    def steps(self):
        return [message for message in self.messages if isinstance(message, Step)]

    @property
    def load(self):
        return self.engine.scheduler.load()


@dataclass
class PromptMaker:
    """Builds a prompt for a tiny checkpoint out of random text, images and video."""

    family: str
    seed: int
    tokens: list = field(default_factory=list)
    spans: list = field(default_factory=list)
    pixels: dict = field(default_factory=dict)

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)

    def text(self, count):
        self.tokens += self.random.integers(0, PLAIN_TOKENS, count).tolist()
        return self

    def image(self, height, width):
        """The sides are in tokens."""
        TINY[self.family].add_image(self, height, width)
        return self

    def video(self, pairs, height, width):
        TINY[self.family].add_video(self, pairs, height, width)
        return self

    def prompt(self):
        return Prompt(tuple(self.tokens), tuple(self.spans), dict(self.pixels))

    def span(self, grid, frames, time_step=1.0):
        vision, config = tiny_checkpoint(self.family).vision, tiny_config(self.family)
        height, width = (side * vision.patch_size * vision.merge_size for side in (grid.h, grid.w))
        data = self.random.bytes(frames * height * width * 3)
        pixels = Pixels(frames, height, width, data)
        digest = pixels.digest(grid)
        self.pixels[digest] = pixels
        self.spans.append(ImageSpan(len(self.tokens), grid.tokens, grid, digest, time_step))
        self.tokens += [config["image_token_id" if frames == 1 else "video_token_id"]] * grid.tokens
        return self


def mixed_requests(family, **sampling):
    """Text, one image, several images, and video where the family takes it."""
    prompts = [PromptMaker(family, 0).text(70), PromptMaker(family, 1).text(1)]
    if tiny_checkpoint(family).vision is None:
        prompts += [PromptMaker(family, 2).text(45), PromptMaker(family, 3).text(62)]
    else:
        # 5 x 7 tokens is larger than Qwen2.5-VL's window, and not a multiple of it.
        prompts.append(PromptMaker(family, 2).text(5).image(5, 7).text(6))
        prompts.append(PromptMaker(family, 3).text(3).image(2, 5).text(4).image(6, 3).text(2))
        if "video" in TINY[family].takes:
            prompts.append(
                PromptMaker(family, 4).text(2).video(4, 2, 5).text(3).image(1, 2).text(9)
            )
    # transformers finds images by their placeholders, so the model must not emit one.
    config = tiny_config(family)
    banned = [
        (config[key], -100.0) for key in ("image_token_id", "video_token_id") if key in config
    ]
    sampling = {"max_tokens": 20, "logprobs": 20, "logit_bias": tuple(banned)} | sampling
    return [
        (maker.prompt(), SamplingParams(seed=seed, **sampling))
        for seed, maker in enumerate(prompts)
    ]
