"""Seeded, ragged work for the CPU kernels, built the same for them and for the reference."""

import dataclasses
import random

import torch

from vlserve.kernels.interface import FusedLayer
from vlserve.kernels.reference import Kernels
from vlserve.kernels.samples import Inputs, Shapes

REFERENCE = Kernels(torch.device("cpu"), torch.float32)
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "quick_gelu"]
HEAD_DIMS = [64, 72, 80, 128, 2, 10, 16, 24, 256]
# The error of a whole result, relative to its length: about twice what rounding explains.
PRODUCT_ERROR = {"float32": 5e-6, "int16": 1.5e-3, "bfloat16": 6e-3, "int8": 3e-2}
ATTENTION_ERROR = {"float32": 5e-6, "int16": 3e-3, "bfloat16": 3e-3, "int8": 3e-3}


def assert_close(kernels, actual, expected, *limits):
    """Within the sum of `limits` as a whole, and within ten times that at every element."""
    limit = sum(table[kernels.describe()["dtype"]] for table in limits)
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= limit * expected.norm()
    assert (actual - expected).abs().max() <= 10 * limit * expected.abs().max()


def inputs(kernels, shapes=None):
    """Every value is exactly a bfloat16, as in a checkpoint."""
    return Inputs(kernels, shapes or Shapes(32, 1, 1, 16), torch.bfloat16)


def both(kernels, shapes, run):
    return run(inputs(kernels, shapes)), run(inputs(REFERENCE, shapes))


def random_shapes(seed):
    draw = random.Random(seed)
    kv_heads, group = draw.choice([1, 2, 3]), draw.choice([1, 2, 3, 6, 7, 17])
    return Shapes(
        hidden=draw.randint(20, 100),
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=HEAD_DIMS[seed % len(HEAD_DIMS)],
        block_size=draw.choice([16, 32, 64, 128]),
        qk_norm=draw.random() < 0.5,
    )


def random_spans(seed):
    """(cached, new) for each sequence of a step, around the edges of pages and spans."""
    draw = random.Random(seed)
    cached = [0, 1, 15, 16, 31, 250, 255, 256, 511, 530]
    count = draw.randint(1, 4)
    return [(draw.choice(cached), draw.choice([1, 1, 2, 7, 13, 35])) for _ in range(count)]


def dense_layer(source, *, vision=False, gated=True, activation="silu"):
    width, inner = source.shapes.hidden, 2 * source.shapes.hidden + 5
    heads = vision_heads(source) if vision else source.heads()
    return FusedLayer(
        source.norm(width, bias=vision),
        source.linear(width, heads.qkv_width),
        heads,
        source.linear(heads.queries * heads.dim, width),
        source.norm(width, bias=vision),
        source.linear(width, inner * (1 + gated), gated),
        activation,
        source.linear(inner, width),
    )


def vision_heads(source):
    return dataclasses.replace(source.heads(), kv=source.shapes.heads)


def spoiled_cache(kernels, shapes, blocks):
    cache = kernels.allocate_cache(blocks, shapes.block_size, shapes.kv_heads, shapes.head_dim)
    torch.empty(0).set_(cache.keys.untyped_storage()).fill_(torch.nan)  # whole shelves
    return cache
