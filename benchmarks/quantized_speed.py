"""Speed and memory of each weight format on a CPU: `python -m benchmarks.quantized_speed`.

It writes random checkpoints of Qwen2-VL-2B's shapes, 9 GB in all, and loads each in a process of
its own, which takes 14 GB. As in the published ones, only the decoder's layers are quantised.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.limits import seconds
from benchmarks.processes import peak_bytes, resident_bytes
from benchmarks.restart import shapes_of_2b
from tests.support import engines
from vlserve.checkpoint import describe, load_checkpoint
from vlserve.config import MIB
from vlserve.kernels.quantized import FP8
from vlserve.kernels.reference import Kernels
from vlserve.layers.weights import Weights, in_decoder_layer
from vlserve.models import build_model
from vlserve.resources import usable_cores
from vlserve.types import Prompt, SamplingParams

GROUP = 128
STORED = {
    "bfloat16": None,
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}
CASES = {
    "default": ("bfloat16", None),
    "int8": ("bfloat16", "int8"),
    "awq": ("awq", None),
    "fp8": ("fp8", None),
}
LOADED = []


class Listing(Weights):
    """Notes what a model asks for."""

    def __init__(self):
        super().__init__({}, Kernels(torch.device("meta"), torch.bfloat16))
        self.shapes = {}

    def take(self, name, *shape, part=None):
        self.shapes[name] = shape
        return torch.empty(shape, device="meta")


def repeated(pattern, *shape):
    count = math.prod(shape)
    return pattern.repeat(count // len(pattern) + 1)[:count].view(shape)


def stored_tensors(name, shape, stored):
    normal, size = torch.randn(10007), math.prod(shape[1:]) ** -0.5
    if stored == "bfloat16" or len(shape) != 2 or not in_decoder_layer(name):
        return {name: repeated((normal * size).bfloat16(), *shape)}
    (outputs, inputs), layer = shape, name.removesuffix(".weight")
    if stored == "fp8":
        scales = torch.full((outputs // GROUP, inputs // GROUP), size / 64)
        return {name: repeated((normal * 64).to(FP8), *shape), f"{name}_scale_inv": scales}
    words = torch.randint(-(2**31), 2**31, (10007,), dtype=torch.int32)
    return {
        f"{layer}.qweight": repeated(words, inputs, outputs // 8),
        f"{layer}.qzeros": repeated(words, inputs // GROUP, outputs // 8),
        f"{layer}.scales": torch.full((inputs // GROUP, outputs), size / 6).half(),
    }


def write(folder, stored, layers):
    shapes_of_2b(folder, layers, quantization_config=STORED[stored])
    listing, tensors = Listing(), {}
    build_model(describe(stored, folder), listing)
    for name, shape in listing.shapes.items():
        tensors |= stored_tensors(name, shape, stored)
    save_file(tensors, folder / "model.safetensors")


def load(folder, quantization, threads):
    """In a worker, which keeps the model."""
    began, before = time.perf_counter(), resident_bytes(os.getpid())
    runner = engines.load(
        load_checkpoint(str(folder)),
        dtype="auto",
        quantization=quantization,
        threads=threads,
        kv_cache_memory_bytes=64 * MIB,
        enable_prefix_caching=False,
        speculative_decoding=False,
    )
    LOADED.append(runner)
    kept, peak = ((read(os.getpid()) - before) / 1e9 for read in (resident_bytes, peak_bytes))
    return f"{kept:.2f} GB, peak {peak:.2f} GB, loaded in {time.perf_counter() - began:.0f} s"


def tokens_a_second(prompt_tokens, answer_tokens):
    request = Prompt(tuple(range(prompt_tokens))), SamplingParams(max_tokens=answer_tokens)
    taken = seconds(lambda: engines.Driver(LOADED[0]).run(request))
    return max(prompt_tokens, answer_tokens) / taken


def compare(workers):
    """The formats take turns, so that a slow spell of the machine falls on them all."""
    for name, sizes, rounds in (("one stream", (1, 12), 9), ("a prompt", (256, 1), 3)):
        rates = {case: [] for case in workers}
        for _ in range(rounds):
            for case, worker in workers.items():
                rates[case].append(worker.submit(tokens_a_second, *sizes).result())
        for case, own in rates.items():
            spread = f"{min(own):.1f} to {max(own):.1f}"
            print(f"{case:8} {name}: {statistics.median(own):.1f} tokens/s ({spread})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=list(CASES))
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints, to use them again")
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    workers, spawn = {}, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        for case in options.cases:
            stored, quantization = CASES[case]
            folder = (options.keep or Path(scratch)) / f"{stored}-{options.layers}"
            if not folder.exists():
                write(folder, stored, options.layers)
            workers[case] = worker = stack.enter_context(ProcessPoolExecutor(1, spawn))
            memory = worker.submit(load, folder, quantization, options.threads).result()
            print(f"{case:8} {memory}", flush=True)
        compare(workers)


if __name__ == "__main__":
    main()
