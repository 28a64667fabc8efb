"""The recurrence and the experts against the reference: on the GPU, or else interpreted."""

import torch

from tests.kernels.gpu.test_kernels import HALF, matches
from tests.support.gpu import ON_GPU, back_end
from vlserve.kernels.samples import Inputs, Shapes
from vlserve.kernels.selfcheck import checks, recur, route
from vlserve.spec import ExpertSpec, RecurrentSpec

RAGGED = Shapes(
    32, 1, 1, 16,
    recurrent=RecurrentSpec(key_heads=1, value_heads=2, key_dim=12, value_dim=20, taps=4),
    experts=ExpertSpec(count=5, chosen=2, size=32, shared_size=32),
)  # fmt: skip


def test_the_recurrence_takes_decodes_and_prompts_of_several_tiles_in_one_step():
    long = 1500 if ON_GPU else 37
    steps = [[(1, -1, 2), (8, -1, 0)], [(2, 2, 2), (long, 0, 1)], [(1, 1, 1), (1, 2, 0)]]
    matches(back_end("triton", RAGGED, "float32"), RAGGED, recur, steps=steps)


def test_a_state_wider_than_one_program_is_shared_out():
    spec = RecurrentSpec(key_heads=2, value_heads=2, key_dim=16, value_dim=40, taps=2)
    shapes = Shapes(32, 1, 1, 16, recurrent=spec)
    matches(back_end("triton", shapes, HALF), shapes, recur, steps=[[(9, -1, 0)], [(1, 0, 0)]])


def test_a_padded_row_leaves_no_state():
    kernels = back_end("triton", RAGGED, HALF)
    inputs = Inputs(kernels, RAGGED, kernels.dtype)
    rule, whole = inputs.delta_rule(3)
    # The slots are a view, so that a write at slot -1 would show.
    state = type(whole)(whole.windows[1:], whole.matrices[1:])
    batch = inputs.advancing([(1, -1, 1), (1, -1, -1)])
    out = kernels.delta_rule(inputs.values(2, rule.spec.projected), rule, state, batch)
    assert out.isfinite().all()
    for tensor in (whole.windows, whole.matrices):
        assert tensor.flatten(1).isfinite().any(1).tolist() == [False, False, True]


def test_an_expert_may_have_no_rows_or_more_than_a_tile():
    matches(back_end("triton", RAGGED, "float32"), RAGGED, route, tokens=34)
    matches(back_end("triton", RAGGED, HALF), RAGGED, route, tokens=1)


def test_a_token_of_nan_takes_experts_that_exist_and_spoils_no_other():
    kernels = back_end("triton", RAGGED, HALF)
    inputs = Inputs(kernels, RAGGED, kernels.dtype)
    router, up, down = inputs.experts(32)
    x = inputs.routed(3, router)
    x[1] = torch.nan
    assert kernels.experts(x, router, up, down).isfinite().all(1).tolist() == [True, False, True]


def test_a_token_has_the_same_bits_in_any_chunk_or_batch_when_deterministic():
    kernels = back_end("triton", RAGGED, HALF, deterministic=True)
    found = {check.name: check for check in checks(kernels, RAGGED, deterministic=True)}
    for name in ("delta_rule_invariance", "experts_invariance"):
        assert found[name].compare(kernels, RAGGED) == 0
