"""The GPU back ends against the reference: on the GPU if there is one, else interpreted."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from tests.support.gpu import NARROW_DTYPES, ON_GPU, back_end
from vlserve.kernels.interface import LayerCache
from vlserve.kernels.samples import Inputs, Shapes
from vlserve.kernels.selfcheck import Check, attend, attend_runs, checks

SMALL = Shapes(hidden=40, heads=2, kv_heads=1, head_dim=16, vision_heads=1)
HALF = NARROW_DTYPES[0]


def matches(kernels, shapes, run, **arguments):
    """Raises `Mismatch` past the start-up check's tolerance."""
    Check("", (), partial(run, **arguments)).compare(kernels, shapes)


def attention_back_ends(shapes, dtype):
    found = [back_end("triton", shapes, dtype, fixed) for fixed in (False, True)]
    if dtype == HALF and shapes.head_dim == 128:  # any other is one more build of minutes
        found.append(back_end("flashinfer", shapes, dtype))
    return [kernels for kernels in found if kernels is not None]


def test_paged_attention_takes_any_group_head_size_and_page_size():
    """Unused slots hold NaN. Contexts end just before, at and just after a page's edge."""
    for heads, kv_heads, head_dim, page, dtype in [
        (7, 1, 128, 16, HALF),
        (2, 2, 64, 128, NARROW_DTYPES[-1]),
        (6, 2, 24, 32, "float32"),
        (34, 1, 16, 64, "float32"),
    ]:
        shapes = Shapes(32, heads, kv_heads, head_dim, page, qk_norm=head_dim == 24)
        spans = [(0, 2), (page - 2, 1), (page - 3, 3), (page, 1), (page - 1, 2)]
        for kernels in attention_back_ends(shapes, dtype):
            matches(kernels, shapes, attend, spans=spans)


def test_a_prefill_may_span_tiles_of_queries_and_of_keys():
    shapes = Shapes(32, 7, 1, 128)
    spans = [(50, 19), (0, 18), (127, 2), *([(900, 700), (0, 1300)] if ON_GPU else [])]
    for kernels in attention_back_ends(shapes, HALF):
        matches(kernels, shapes, attend, spans=spans)


def test_a_long_decode_is_split_and_joined():
    shapes = Shapes(32, 2, 1, 128)
    for kernels in attention_back_ends(shapes, HALF):
        if kernels.deterministic:
            continue
        kernels.multiprocessors = 132  # so the most splits: 32, of which these use 1, 1, 2 and 22
        matches(kernels, shapes, attend, spans=[(0, 1), (127, 1), (128, 1), (4200, 1)])


def test_a_token_has_the_same_bits_in_any_chunk_when_deterministic():
    shapes = Shapes(32, 3, 1, 16)
    kernels = back_end("triton", shapes, HALF, deterministic=True)
    inputs = Inputs(kernels, shapes, kernels.dtype)
    _, cache, batch = inputs.step([(149, 1)])
    q, tables = inputs.values(149, 3, 16), batch.host.block_tables

    def chunk(start, stop):
        batch = inputs.batch([(start, stop - start)], tables)
        return kernels.paged_attention(q[start:stop], cache, batch)

    pieces = [chunk(0, 1), chunk(1, 63), chunk(63, 64), chunk(64, 65), chunk(65, 149)]
    assert torch.equal(torch.cat(pieces), chunk(0, 149))


def test_only_the_given_slots_are_written():
    kernels = back_end("triton", SMALL, HALF)
    inputs = Inputs(kernels, SMALL, kernels.dtype)
    heads, _, batch = inputs.step([(0, 4)])
    # The cache is a view, so that a write at slot -1 would show.
    whole = kernels.allocate_cache(4, 16, 1, 16)
    cache = LayerCache(whole.keys.zero_()[1:], whole.values.zero_()[1:], 16)
    batch = replace(batch, slots=kernels.upload(np.array([47, -1, 0, -1], np.int32)))
    kernels.rotate_and_cache(inputs.qkv(4, heads), heads, cache, batch)
    for tensor in (whole.keys, whole.values):
        assert tensor.view(64, -1).any(1).nonzero().flatten().tolist() == [16, 63]


def test_nan_in_a_context_reaches_that_sequence_and_no_other():
    shapes = Shapes(32, 2, 1, 128)
    for kernels in attention_back_ends(shapes, HALF):
        inputs = Inputs(kernels, shapes, kernels.dtype)
        heads, cache, batch = inputs.step([(140, 1), (5, 1), (5, 2), (5, 2)])
        for seq in (0, 2):
            cache.keys[int(batch.host.block_tables[seq, 0]), 3] = torch.nan
        kernels.prepare(batch, heads, cache)
        q = kernels.rotate_and_cache(inputs.qkv(6, heads), heads, cache, batch)
        finite = kernels.paged_attention(q, cache, batch).isfinite().all(1)
        assert finite.tolist() == [False, True, False, False, True, True]


def test_a_cache_may_hold_more_elements_than_32_bits_count():
    """Only the last block is touched, so on a CPU the rest takes no memory."""
    kernels = back_end("triton", SMALL, HALF)
    inputs = Inputs(kernels, SMALL, kernels.dtype)
    heads, small, batch = inputs.step([(0, 1), (0, 3)])
    blocks = (1 << 31) // (16 * 16) + 3
    qkv = inputs.qkv(4, heads)
    large = kernels.allocate_cache(blocks, 16, 1, 16)
    far = inputs.batch([(0, 1), (0, 3)], batch.host.block_tables + np.int32(blocks - 3))
    results = [
        kernels.paged_attention(kernels.rotate_and_cache(qkv, heads, cache, step), cache, step)
        for cache, step in [(small, batch), (large, replace(far, rotation=batch.rotation))]
    ]
    assert torch.equal(*results)
    written = ~small.values.isnan()
    assert torch.equal(large.values[-3:][written], small.values[written])


def test_vision_attention_stays_within_ragged_runs():
    for head_dim, dtype in [(64, HALF), (72, HALF), (80, NARROW_DTYPES[-1]), (40, "float32")]:
        kernels = back_end("triton", SMALL, dtype)
        starts = (0, 1, 130) if head_dim == 72 else (0, 3, 36)
        matches(kernels, SMALL, attend_runs, head_dim=head_dim, starts=starts)


def test_a_tile_finds_its_run_among_more_than_one_search_takes():
    kernels = back_end("triton", SMALL, HALF)
    searched = 256 if ON_GPU else 2  # the interpreter would take too long over hundreds
    starts = np.cumsum([0, *([2, 1] * searched), 3]).tolist()
    from triton.language import constexpr

    with mock.patch("vlserve.kernels.gpu.attention.SEARCHED", constexpr(searched)):
        matches(kernels, SMALL, attend_runs, head_dim=16, starts=starts)


def test_norms_and_activations_take_any_width_and_format():
    shapes = replace(SMALL, hidden=108, activations=("gelu", "gelu_tanh", "quick_gelu"))

    def wide(inputs):
        linear = inputs.linear(16, 2 * 1030, gated=True)
        return inputs.kernels.linear(inputs.values(2, 16), linear, "silu")

    for dtype in ("float32", *NARROW_DTYPES):
        kernels = back_end("triton", shapes, dtype)
        matches(kernels, shapes, wide)
        for check in checks(kernels, shapes):
            if "paged_attention" not in check.suspects:
                check.compare(kernels, shapes)


def test_the_deterministic_product_covers_ragged_tiles_and_bands():
    def run(inputs, tokens):
        return inputs.kernels.linear(inputs.values(tokens, 70), inputs.linear(70, 67))

    matches(back_end("triton", SMALL, HALF, deterministic=True), SMALL, run, tokens=17 * 64 + 5)
    matches(back_end("triton", SMALL, "float32", deterministic=True), SMALL, run, tokens=33)


def test_an_uploaded_array_may_be_changed_at_once():
    kernels = back_end("triton", SMALL, HALF)
    array, uploads = np.zeros(1 << 16, np.int32), []
    for value in range(50):
        array[:] = value
        uploads.append(kernels.upload(array))
    assert [upload.unique().tolist() for upload in uploads] == [[value] for value in range(50)]
