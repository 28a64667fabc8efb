import dataclasses
import itertools

import numpy as np
import pytest
import torch

from tests.support.cpu_cases import both, dense_layer, inputs, spoiled_cache
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.samples import Shapes
from vlserve.kernels.selfcheck import decoder_layer, recur, require_close
from vlserve.spec import ExpertSpec, RecurrentSpec


def shapes_of(key_heads=2, value_heads=4, key_dim=16, value_dim=24, taps=4):
    spec = RecurrentSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        taps=taps,
    )
    experts = ExpertSpec(count=6, chosen=2, size=32, shared_size=32)
    return Shapes(64, 4, 2, 16, qk_norm=True, recurrent=spec, experts=experts)


@pytest.fixture
def exact(instruction_set):
    """The recurrence is float32 in every format."""
    return CpuKernels(instruction_set, "float32")


@pytest.mark.parametrize(
    "sizes", [(1, 2, 128, 128, 4), (2, 6, 7, 5, 2), (3, 3, 20, 70, 8), (1, 1, 256, 33, 3)]
)
def test_ragged_heads_and_chunks_match_the_reference(exact, sizes):
    """Chunks are shorter than the window, in place, and from a slot that two of them read."""
    steps = [
        [(1, -1, 2), (40, -1, 0)],
        [(2, 2, 2), (1, 0, 1), (9, 0, 3)],
        [(3, n, n) for n in range(4)],
    ]
    require_close(*both(exact, shapes_of(*sizes), lambda source: recur(source, steps)), 1e-5)


def test_a_token_has_the_same_bits_in_any_chunk_and_company(exact, threads):
    source = inputs(exact, shapes_of())
    rule, state = source.delta_rule(3)
    x = source.values(50, rule.spec.projected)
    whole, pieces = exact.delta_rule(x, rule, state, source.advancing([(50, -1, 0)])), []
    for start, stop in itertools.pairwise([0, 1, 3, 30, 31, 50]):
        threads(stop % 5 + 1)
        batch = source.advancing([(5, -1, 2), (stop - start, 1 if start else -1, 1)])
        spoilt = torch.cat([x[:5] * torch.nan, x[start:stop]])
        result = exact.delta_rule(spoilt, rule, state, batch)
        assert result[:5].isnan().all()
        pieces.append(result[5:])
    assert torch.equal(torch.cat(pieces), whole)
    assert torch.equal(state.matrices[0], state.matrices[1])


@pytest.mark.parametrize("chunk", [(3, 2, 0), (3, 0, 2), (3, 0, -1)])
def test_a_slot_that_does_not_exist_is_refused(exact, chunk):
    source = inputs(exact, shapes_of())
    rule, state = source.delta_rule(2)
    with pytest.raises(ValueError, match="outside"):
        exact.delta_rule(
            source.values(3, rule.spec.projected), rule, state, source.advancing([chunk])
        )


@pytest.mark.parametrize("lengths", [[1], [3, 1, 9], [20, 1, 400]])
def test_fused_hybrid_layers_equal_their_operations(kernels, lengths):
    """A chunk of 400 crosses the runs of rows in which the fused loop works."""
    shapes = shapes_of()
    source, spec = inputs(kernels, shapes), shapes.recurrent
    tables = np.arange(len(lengths) * 25, dtype=np.int32).reshape(-1, 25)
    slots = torch.tensor([(-1, seq) for seq in range(len(lengths))], dtype=torch.int32)
    batch = dataclasses.replace(source.batch([(0, n) for n in lengths], tables), states=slots)
    rule, state = source.delta_rule(len(lengths))
    qkv, out = source.linear(64, spec.projected), source.linear(4 * 24, 64)
    recurrent = dataclasses.replace(dense_layer(source), qkv=qkv, heads=rule, out=out)
    gated = dataclasses.replace(dense_layer(source), gate=source.linear(64, 4 * 16))
    routed = dict(zip(("router", "up", "down"), source.experts(64), strict=True))
    layers = [recurrent, gated, *(dataclasses.replace(x, **routed) for x in (recurrent, gated))]
    kept = [state, spoiled_cache(kernels, shapes, tables.size)] * 2
    hidden = unfused = source.values(sum(lengths), 64)
    for layer, own in zip(layers, kept, strict=True):
        unfused = decoder_layer(kernels, unfused, layer, own, batch)
    fused = kernels.fuse_decoder(layers, kept)
    assert torch.equal(fused(hidden.clone(), batch, 0, 4), unfused)
    assert torch.equal(fused(fused(hidden, batch, 0, 1), batch, 1, 4), unfused)
