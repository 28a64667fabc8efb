"""The CPU kernels as a share of the machine's limits: `python -m benchmarks.cpu_kernels`.

The shapes are SmolVLM-256M's and the weights are random. A share is the least time that the
work's arithmetic or its reading could take, over the time that it took. Limits are measured
again beside each repeat, since a shared machine's speed drifts.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from benchmarks.limits import Limits, seconds
from vlserve.kernels import cpu
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.interface import FusedLayer, Heads, Linear, Norm
from vlserve.kernels.samples import Inputs, Shapes

LAYERS, VOCABULARY, PATCHES, HEAD = 30, 49280, 1024, 64
# The instructions behind products and behind attention.
ARITHMETIC = {
    "avx512:auto": ("int16", "int16"),
    "avx512:int8": ("int8", "int16"),
    "avx512:bfloat16": ("bfloat16", "int16"),
    "avx512:float32": ("float32", "float32"),
    "avx2:auto": ("int16", "int16"),
    "avx2:int8": ("int8", "int16"),
    "avx2:bfloat16": ("float32", "int16"),
    "avx2:float32": ("float32", "float32"),
}
# Sequences, tokens that each has cached, and new tokens in each.
STEPS = {
    "prompt of 1,000": (1, 0, 1000),
    "1 stream at 100": (1, 100, 1),
    "1 stream at 1,000": (1, 1000, 1),
    "10 streams at 100": (10, 100, 1),
    "10 streams at 1,000": (10, 1000, 1),
    "100 streams at 100": (100, 100, 1),
}


@dataclass
class Work:
    name: str
    run: Callable[[], object]
    products: float  # operations
    attention: float
    nbytes: float


@cache
def weight(outputs: int, inputs: int) -> torch.Tensor:
    return (torch.randn(outputs, inputs) * 0.02).bfloat16()


def dense_layer(
    kernels: CpuKernels, heads: int, kv_heads: int, inner: int, vision: bool
) -> FusedLayer:
    width = heads * HEAD
    norm = Norm(torch.ones(width), torch.zeros(width) if vision else None, 1e-6)
    qkv, out, down = (
        kernels.pack(weight(*shape))
        for shape in [(width + 2 * kv_heads * HEAD, width), (width, width), (width, inner)]
    )
    up = kernels.pack(weight(inner if vision else 2 * inner, width), gated=not vision)
    activation = "gelu_tanh" if vision else "silu"
    return FusedLayer(norm, qkv, Heads(heads, kv_heads, HEAD), out, norm, up, activation, down)


def linears(layers: list[FusedLayer]) -> list[Linear]:
    return [linear for b in layers for linear in (b.qkv, b.out, b.up, b.down)]


def operations(weights: list[Linear]) -> int:
    """For one token."""
    return sum(2 * w.parameters for w in weights)


def vision(kernels: CpuKernels) -> Work:
    layer, hidden = dense_layer(kernels, 12, 12, 3072, vision=True), torch.randn(PATCHES, 12 * HEAD)
    return Work(
        "vision layer",
        lambda: kernels.fuse_vision(layer)(hidden, [0, PATCHES], None),
        products=PATCHES * operations(linears([layer])),
        attention=4 * PATCHES * hidden.numel(),
        nbytes=0,
    )


def steps(kernels: CpuKernels) -> Iterator[Work]:
    layers = [dense_layer(kernels, 9, 3, 1536, vision=False) for _ in range(LAYERS)]
    head = kernels.pack(weight(VOCABULARY, 9 * HEAD))
    caches = [kernels.allocate_cache(700, 16, 3, HEAD) for _ in layers]
    for pages in caches:
        pages.keys.zero_()
        pages.values.zero_()
    decode = kernels.fuse_decoder(layers, caches)
    inputs = Inputs(kernels, Shapes(9 * HEAD, 9, 3, HEAD), torch.float32)
    weights = sum(len(linear.weight.memory) for linear in [*linears(layers), head])

    def step(name: str, seqs: int, cached: int, new: int) -> Work:
        tables = np.arange(seqs * -(-(cached + new) // 16), dtype=np.int32).reshape(seqs, -1)
        batch = inputs.batch([(cached, new)] * seqs, tables)
        hidden = torch.randn(seqs * new, 9 * HEAD)
        return Work(
            name,
            lambda: kernels.logits(decode(hidden, batch, 0, LAYERS)[:seqs], head),
            products=seqs * (new * operations(linears(layers)) + operations([head])),
            attention=4 * LAYERS * hidden.numel() * (cached + (new + 1) / 2),
            nbytes=weights + LAYERS * seqs * cached * kernels.cache_bytes(3, HEAD),
        )

    return (step(name, *shape) for name, shape in STEPS.items())


def measure(work: Work, mode: str, limits: Limits, budget: float) -> str:
    products, attention = ARITHMETIC[mode]
    name = mode.partition(":")[0]
    work.run()
    times, shares, bound = [], [], ""
    while len(times) < 3 or sum(times) < budget:
        least = {
            "arithmetic": work.products / limits.arithmetic(name, products)
            + work.attention / limits.arithmetic(name, attention),
            "bandwidth": work.nbytes / limits.bandwidth() if work.nbytes else 0,
        }
        times.append(seconds(work.run))
        bound = max(least, key=least.__getitem__)
        shares.append(least[bound] / times[-1])
    took, share = statistics.median(times), statistics.median(shares)
    return f"{mode:16}{work.name:21}{took * 1e3:8.1f} ms {share:5.0%} of {bound}"


def main() -> None:
    usable = [mode for mode in ARITHMETIC if mode.partition(":")[0] in cpu.instruction_sets()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", action="append", choices=usable, help="default: all")
    parser.add_argument("--only", default="", help="run the work whose name contains this")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    options = parser.parse_args()
    limits = Limits()
    for mode in options.mode or usable:
        kernels = CpuKernels(*mode.split(":"))
        for work in [vision(kernels), *steps(kernels)]:
            if options.only in work.name:
                print(measure(work, mode, limits, options.seconds), flush=True)


if __name__ == "__main__":
    main()
