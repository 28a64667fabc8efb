import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch

from tests.support.cpu_cases import (
    ATTENTION_ERROR,
    HEAD_DIMS,
    assert_close,
    both,
    inputs,
    random_shapes,
    random_spans,
    spoiled_cache,
    vision_heads,
)
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.interface import Rotation
from vlserve.kernels.samples import Shapes
from vlserve.kernels.selfcheck import attend


@pytest.fixture(params=["float32", "auto"])
def kernels(request, instruction_set):
    """The other formats attend as `auto` does."""
    return CpuKernels(instruction_set, request.param)


@pytest.mark.parametrize("seed", range(18))
def test_paged_attention_matches_the_reference(kernels, seed):
    """Every slot that is not in use holds NaN."""
    results = both(kernels, random_shapes(seed), lambda source: attend(source, random_spans(seed)))
    assert_close(kernels, *results, ATTENTION_ERROR)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_vision_attention_matches_the_reference(kernels, head_dim):
    draw = random.Random(head_dim)
    lengths = [draw.choice([1, 4, 16, 24, 64, 97]) for _ in range(4)] + [draw.randint(250, 530)]
    draw.shuffle(lengths)
    starts = [0, *itertools.accumulate(lengths)]

    def run(source):
        heads = vision_heads(source)
        qkv = source.qkv(starts[-1], heads)
        rotations = [None, source.rotation(starts[-1], head_dim)]
        return torch.cat(
            [source.kernels.vision_attention(qkv, heads, starts, r) for r in rotations]
        )

    assert_close(kernels, *both(kernels, Shapes(32, 2, 2, head_dim), run), ATTENTION_ERROR)


def test_a_dominant_score_in_any_span_takes_all_the_weight(kernels):
    heads = vision_heads(inputs(kernels, Shapes(32, 1, 1, 16)))
    for winner in (0, 300, 599):
        qkv = torch.zeros(600, 3, 16)
        qkv[:, 0], qkv[:, 1], qkv[winner, 1], qkv[winner, 2] = 64, -64, 64, 3
        result = kernels.vision_attention(qkv.flatten(1), heads, [0, 600], None)
        torch.testing.assert_close(result, torch.full((600, 16), 3.0))


def in_chunks(kernels, shapes, ends, poison=None):
    """One sequence's attention, with its tokens fed up to each of `ends` in turn."""
    source = inputs(kernels, shapes)
    heads, tokens = source.heads(), ends[-1]
    qkv, angles = source.qkv(tokens, heads), source.rotation(tokens, shapes.head_dim)
    if poison is not None:
        qkv[poison] = torch.nan
    blocks = -(-tokens // shapes.block_size)
    cache = spoiled_cache(kernels, shapes, blocks)
    table = np.random.default_rng(len(ends)).permutation(blocks).astype(np.int32)[None]
    results = []
    for start, stop in itertools.pairwise([0, *ends]):
        rotation = Rotation(angles.cos[start:stop], angles.sin[start:stop])
        batch = dataclasses.replace(source.batch([(start, stop - start)], table), rotation=rotation)
        q = kernels.rotate_and_cache(qkv[start:stop], heads, cache, batch)
        results.append(kernels.paged_attention(q, cache, batch))
    return torch.cat(results)


@pytest.mark.parametrize("seed", range(4))
def test_prefill_chunks_and_decode_give_the_same_bits(kernels, threads, seed):
    shapes = dataclasses.replace(random_shapes(seed), heads=3 + seed, kv_heads=1)
    whole = in_chunks(kernels, shapes, [530])
    ends = sorted({*random.Random(seed).sample(range(1, 530), 9), *range(253, 259), 511, 513, 530})
    for count, block_size in [(1, 16), (4, 128)]:
        threads(count)
        pieces = in_chunks(kernels, dataclasses.replace(shapes, block_size=block_size), ends)
        assert torch.equal(pieces, whole)


@pytest.mark.parametrize("part", [16, 32], ids=["key", "value"])
def test_a_nan_in_the_cache_reaches_every_later_token(kernels, part):
    result = in_chunks(kernels, Shapes(32, 1, 1, 16), [21, 299, 300], poison=(21, part))
    assert result[:21].isfinite().all()
    assert result[21:].isnan().any(1).all()


def test_a_nan_stays_within_its_window(kernels):
    source = inputs(kernels, Shapes(32, 2, 2, 72))
    heads = vision_heads(source)
    qkv, starts = source.qkv(30, heads), [0, 7, 12, 30]
    clean = kernels.vision_attention(qkv, heads, starts, None)
    qkv[7:12] = torch.nan
    result = kernels.vision_attention(qkv, heads, starts, None)
    assert result[7:12].isnan().all()
    assert torch.equal(result[:7], clean[:7]) and torch.equal(result[12:], clean[12:])


def test_padding_rows_write_nothing_and_give_zeros(kernels):
    source = inputs(kernels, Shapes(32, 2, 1, 16))
    heads, cache = source.heads(), spoiled_cache(kernels, source.shapes, 1)
    batch = source.batch([(0, 3)], np.zeros((1, 1), np.int32))
    batch.slots[:], batch.lengths[0], batch.query_starts[1] = -1, 0, 1
    q = kernels.rotate_and_cache(source.qkv(3, heads), heads, cache, batch)
    assert cache.keys.isnan().all() and cache.values.isnan().all()
    assert not kernels.paged_attention(q, cache, batch).any()
