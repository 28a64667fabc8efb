"""The work to time, and the least time in which a GPU could do it."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.gpu.model import FIRST_TEXT_TOKEN, TOKEN
from vlserve.kernels.select import choose_device
from vlserve.spec import Checkpoint

WINDOW_PATCHES = 64  # of the tower's attention, in most of its layers
# After a first run that is this long, one more is timed in place of three.
LONG_SECONDS = 15
# NVIDIA's ratings by the end of the GPU's name, which leaves out a GH200 and a MIG slice: bytes/s,
# and dense bf16 FLOP/s, which is half of the figure "with sparsity".
RATINGS = {
    "H100 80GB HBM3": (3.35e12, 989e12),
    "H100 PCIe": (2.0e12, 756e12),
    "H100 NVL": (3.9e12, 835e12),
    "H200": (4.8e12, 989e12),
    "A100-SXM4-80GB": (2.039e12, 312e12),
    "A100-SXM4-40GB": (1.555e12, 312e12),
}


class Work(NamedTuple):
    """Requests that arrive together. Each is text, after one image if `image` is given."""

    name: str
    requests: int
    text: int
    output: int
    image: tuple[int, int] = (0, 0)  # rows and columns of tokens

    @property
    def image_tokens(self) -> int:
        return self.image[0] * self.image[1]

    @property
    def counted(self) -> int:
        """The tokens of its rate: those that it generates, or those of a pure prefill."""
        return self.requests * (self.output if self.output > 1 else self.text)

    def token_ids(self, vocabulary: int) -> list[int]:
        """New ones each time, so that no cache helps."""
        text = torch.randint(FIRST_TEXT_TOKEN, vocabulary, (self.text,)).tolist()
        image = ["<|vision_start|>", *["<|image_pad|>"] * self.image_tokens, "<|vision_end|>"]
        return [*(TOKEN[name] for name in image), *text] if self.image_tokens else text


class Limits(NamedTuple):
    bandwidth: float
    flops: float
    source: str


def workloads(tiny: bool) -> list[Work]:
    """The last is the one that goes through the server."""
    if tiny:
        images = [Work(name, 4, 4, 4, (3, 2)) for name in ("photos", "pages")]
        return [Work("decode", 1, 4, 8), Work("prefill", 2, 64, 1), *images]
    return [
        Work("decode", 1, 16, 256),
        Work("prefill", 4, 2048, 1),
        Work("photos", 64, 32, 128, (17, 23)),  # 640 x 480 pixels
        Work("pages", 64, 32, 800, (44, 34)),  # a letter page of 1,496 tokens
    ]


def least_seconds(work: Work, checkpoint: Checkpoint, limits: Limits) -> float:
    """Images and prompts at the peak rate of arithmetic, then decodes at the memory's."""
    text, vision = checkpoint.text, checkpoint.vision
    assert vision is not None
    queries, keys = text.heads * text.head_dim, text.kv_heads * text.head_dim
    layer = text.hidden_size * (2 * queries + 2 * keys + 3 * text.intermediate_size)
    prompt = len(work.token_ids(text.vocab_size))
    flops = text.layers * 2 * prompt * (layer + prompt * queries)  # causal: half of the scores
    patches, width = work.image_tokens * vision.merge_size**2, vision.hidden_size
    full = len(vision.full_attention_layers)
    seen = full * patches + (vision.layers - full) * min(patches, WINDOW_PATCHES)
    products = vision.layers * (4 * width + 3 * vision.intermediate_size)
    flops += 2 * patches * width * (products + 2 * seen)
    cached = work.requests * (prompt + work.output / 2) * 2 * keys
    step = text.layers * (layer + cached) + text.vocab_size * text.hidden_size
    read = (work.output - 1) * step * getattr(torch, checkpoint.dtype).itemsize
    return float(work.requests * flops / limits.flops + read / limits.bandwidth)


def gpu_limits(checkpoint: Checkpoint) -> Limits:
    """A GPU that is not listed is measured, which flatters every share."""
    device, dtype = choose_device("auto"), getattr(torch, checkpoint.dtype)
    on_gpu = device.type == "cuda"
    for name, rating in RATINGS.items():
        if on_gpu and torch.cuda.get_device_name(device).endswith(name):
            return Limits(*rating, "rated")
    side = 8192 if on_gpu else 512
    square = torch.randn(side, side, dtype=dtype, device=device)
    product = seconds(lambda: lambda: square @ square, device)
    source = torch.ones(1 << (30 if on_gpu else 26), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    copy = seconds(lambda: lambda: target.copy_(source), device)
    return Limits(2 * len(source) / copy, 2 * side**3 / product, "measured")


def seconds(prepare: Callable[[], Callable[[], object]], device: torch.device) -> float:
    """The median of three runs after one to warm up. `prepare` makes a run, and is not timed."""
    synchronize = torch.get_device_module(device).synchronize
    times: list[float] = []
    while len(times) < (2 if times and times[0] > LONG_SECONDS else 4):
        run = prepare()
        synchronize()
        began = time.perf_counter()
        run()
        synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])
