"""The CPU kernels as a share of the machine's limits: `python -m benchmarks.cpu_kernels`.

The shapes are those of a model's dense attention layers, and the weights are random. A share is
the least time that the work's arithmetic or its reading could take, over the time that it took.
Limits are measured again beside each repeat, since a shared machine's speed drifts.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from benchmarks.limits import OPERATIONS, Limits, seconds
from tests.support.server import SMOLVLM
from vlserve.checkpoint import load_checkpoint
from vlserve.kernels import cpu
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.interface import FusedLayer, Heads, Linear, Norm
from vlserve.kernels.samples import Inputs, Shapes
from vlserve.spec import TextSpec, VisionSpec

PATCHES, BLOCK_SIZE = 1024, 16
# The instructions behind products and behind attention.
ARITHMETIC = {
    "avx512:auto": ("int16", "int16"),
    "avx512:int8": ("int8", "int16"),
    "avx512:bfloat16": ("bfloat16" if "bfloat16" in OPERATIONS["avx512"] else "float32", "int16"),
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
    "1 stream at 2,000": (1, 2000, 1),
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


def dense_layer(kernels: CpuKernels, spec: TextSpec | VisionSpec, heads: Heads) -> FusedLayer:
    width, inner, vision = spec.hidden_size, spec.intermediate_size, isinstance(spec, VisionSpec)
    activation = spec.activation if vision else "silu"
    gated = activation == "silu"
    norm = Norm(torch.ones(width), torch.zeros(width) if vision else None, 1e-6)
    qkv, out, down = (
        kernels.pack(weight(*shape))
        for shape in [(heads.qkv_width, width), (width, heads.queries * heads.dim), (width, inner)]
    )
    up = kernels.pack(weight(inner * (1 + gated), width), gated=gated)
    return FusedLayer(norm, qkv, heads, out, norm, up, activation, down)


def linears(layers: list[FusedLayer]) -> list[Linear]:
    return [linear for b in layers for linear in (b.qkv, b.out, b.up, b.down)]


def operations(weights: list[Linear]) -> int:
    """For one token."""
    return sum(2 * w.parameters for w in weights)


def vision(kernels: CpuKernels, spec: VisionSpec) -> Work:
    layer = dense_layer(
        kernels, spec, Heads(spec.heads, spec.heads, spec.hidden_size // spec.heads)
    )
    hidden = torch.randn(PATCHES, spec.hidden_size)
    return Work(
        "vision layer",
        lambda: kernels.fuse_vision(layer)(hidden, [0, PATCHES], None),
        products=PATCHES * operations(linears([layer])),
        attention=4 * PATCHES * hidden.numel(),
        nbytes=0,
    )


def steps(kernels: CpuKernels, spec: TextSpec, depth: int) -> Iterator[Work]:
    """Of `depth` layers, and as large a share of the vocabulary."""
    heads, width = Heads(spec.heads, spec.kv_heads, spec.head_dim), spec.hidden_size
    layers = [dense_layer(kernels, spec, heads) for _ in range(depth)]
    head = kernels.pack(weight(spec.vocab_size * depth // spec.layers, width))
    caches = [kernels.allocate_cache(700, BLOCK_SIZE, heads.kv, heads.dim) for _ in layers]
    for pages in caches:
        pages.keys.zero_()
        pages.values.zero_()
    decode = kernels.fuse_decoder(layers, caches)
    inputs = Inputs(kernels, Shapes(width, heads.queries, heads.kv, heads.dim), torch.float32)
    weights = sum(len(linear.weight.memory) for linear in [*linears(layers), head])

    def step(name: str, seqs: int, cached: int, new: int) -> Work:
        blocks = seqs * -(-(cached + new) // BLOCK_SIZE)
        tables = np.arange(blocks, dtype=np.int32).reshape(seqs, -1)
        batch, hidden = inputs.batch([(cached, new)] * seqs, tables), torch.randn(seqs * new, width)
        queries = depth * len(hidden) * heads.queries * heads.dim
        return Work(
            name,
            lambda: kernels.logits(decode(hidden, batch, 0, depth)[:seqs], head),
            products=seqs * (new * operations(linears(layers)) + operations([head])),
            attention=4 * queries * (cached + (new + 1) / 2),
            nbytes=weights + depth * seqs * cached * kernels.cache_bytes(heads.kv, heads.dim),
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
    parser.add_argument("--model", default=SMOLVLM, help="its weights are not needed")
    parser.add_argument("--layers", type=int, help="of the decoder; default: all")
    parser.add_argument("--mode", action="append", choices=usable, help="default: all")
    parser.add_argument("--only", default="", help="run the work whose name contains this")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    options = parser.parse_args()
    limits, model = Limits(), load_checkpoint(options.model, weights=False)
    for mode in options.mode or usable:
        kernels = CpuKernels(*mode.split(":"))
        tower = [vision(kernels, model.vision)] if model.vision else []
        for work in [*tower, *steps(kernels, model.text, options.layers or model.text.layers)]:
            if options.only in work.name:
                print(measure(work, mode, limits, options.seconds), flush=True)


if __name__ == "__main__":
    main()
