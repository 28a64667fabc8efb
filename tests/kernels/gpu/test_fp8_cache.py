"""`--kv-cache-dtype fp8`, against torch's own 8-bit floats: on the GPU, or else interpreted."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.engines import Driver, load, mixed_requests, tiny_checkpoint
from tests.support.gpu import NARROW_DTYPES, back_end
from vlserve.kernels.interface import Rotation
from vlserve.kernels.quantized import FP8
from vlserve.kernels.samples import Inputs, Shapes
from vlserve.kernels.selfcheck import checks

WIDE = Shapes(32, 1, 1, 128)
EVERY = torch.arange(256, dtype=torch.uint8).view(FP8).float()


def same(actual, expected):
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def test_every_value_and_tie_is_stored_as_torch_rounds_it_and_nothing_overflows():
    exact = EVERY[:127]
    ties = (exact[1:] + exact[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (0.0, 999.0)]
    values = torch.cat([exact, ties, *beside, torch.tensor([1e-30, 449, 464, 480, 1e4, 3e38, 0])])
    values = torch.cat([values, -values, torch.full([128], torch.nan)]).view(9, 128)
    for name in ("torch", "triton"):
        kernels = back_end(name, WIDE, "float32", kv_cache_dtype="fp8")
        heads, cache, batch = Inputs(kernels, WIDE, kernels.dtype).step([(0, 9)])
        still = Rotation(*(kernels.upload(np.full((9, 64), x, np.float32)) for x in (1, 0)))
        qkv = kernels.place(values.repeat(1, 3))
        kernels.rotate_and_cache(qkv, heads, cache, replace(batch, rotation=still))
        for kept in (cache.keys, cache.values):
            same(kept[1, :9, 0], values.clamp(-448, 448).to(FP8).float())


def test_every_value_is_read_exactly():
    """Attention to a single token gives its value."""
    kernels = back_end("triton", WIDE, NARROW_DTYPES[0], kv_cache_dtype="fp8")
    inputs = Inputs(kernels, WIDE, kernels.dtype)
    _, cache, batch = inputs.step([(0, 1), (0, 1)])
    for (block,), row in zip(batch.host.block_tables.tolist(), EVERY.view(2, 128), strict=True):
        cache.keys[block, 0], cache.values[block, 0] = 0, row
    same(kernels.paged_attention(inputs.values(2, 1, 128), cache, batch).flatten(), EVERY)


def test_attention_passes_the_self_check():
    shapes = Shapes(32, 7, 1, 128, qk_norm=True)
    for name in ("triton", "flashinfer"):
        if kernels := back_end(name, shapes, NARROW_DTYPES[0], kv_cache_dtype="fp8"):
            paged = [c for c in checks(kernels, shapes) if "paged_attention" in c.suspects]
            assert len([check.compare(kernels, shapes) for check in paged]) == 2


def test_the_same_memory_holds_twice_the_tokens_and_answers_stay_close():
    settings = {"attention_backend": "torch", "dtype": "float16", "kv_cache_memory_bytes": 1 << 18}
    plain, narrow = (
        load(tiny_checkpoint("qwen2_vl"), kv_cache_dtype=kind, **settings)
        for kind in ("auto", "fp8")
    )
    assert narrow.capacity.num_blocks == 2 * plain.capacity.num_blocks
    assert sum(c.keys.nbytes + c.values.nbytes for c in narrow.model.caches) == 1 << 18
    requests = mixed_requests("qwen2_vl", max_tokens=1)
    for (got,), (wanted,) in zip(*(Driver(r).run(*requests) for r in (narrow, plain)), strict=True):
        assert 0 < abs(dict(got.top)[wanted.token] - wanted.logprob) < 0.5
