import random

import pytest
import torch

from tests.support.cpu_cases import (
    ACTIVATIONS,
    PRODUCT_ERROR,
    REFERENCE,
    assert_close,
    both,
    inputs,
)
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.interface import Norm


def test_products_of_any_shape_match_the_reference(kernels):
    draw = random.Random(0)
    shapes = [(rows, draw.randint(2, 300), draw.randint(30, 100)) for rows in range(1, 27)]
    shapes += [(200, 1, 1), (15, 3420, 33), (193, 1176, 17), (800, 64, 40), (2, 18944, 32)]
    for rows, width, outputs in shapes:
        activation = draw.choice([None, *ACTIVATIONS])
        gated = activation is not None and draw.random() < 0.5
        source = inputs(REFERENCE)
        weight = source.values(outputs * (1 + gated), width, scale=width**-0.5)
        weight = weight.to(draw.choice([torch.bfloat16, torch.float32]))
        bias = source.values(len(weight)) if draw.random() < 0.5 else None
        x = source.values(rows, width)
        actual, expected = (
            k.linear(x, k.pack(weight, bias, gated=gated), activation) for k in (kernels, REFERENCE)
        )
        assert_close(kernels, actual, expected, PRODUCT_ERROR)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_over_their_whole_range(instruction_set, activation):
    kernels = CpuKernels(instruction_set, "float32")
    far = torch.tensor([1e-30, 50, 88, 90, 200, 1e4, 1e12])
    x = torch.cat([torch.linspace(-20, 20, 4001), far, -far])[:, None]
    actual, expected = (
        k.linear(x, k.pack(torch.ones(1, 1)), activation) for k in (kernels, REFERENCE)
    )
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=1.5e-6)


@pytest.mark.parametrize("bias", [False, True])
def test_norms_of_any_width_match_the_reference(instruction_set, bias):
    kernels = CpuKernels(instruction_set, "auto")
    for width in [*range(3, 35), 576, 3420]:

        def run(source, width=width):
            return source.kernels.norm(source.values(19, width, mean=3), source.norm(width, bias))

        torch.testing.assert_close(*both(kernels, None, run), rtol=1e-5, atol=1e-5)


def test_float32_keeps_every_bit_of_its_operands(instruction_set):
    kernels = CpuKernels(instruction_set, "float32")
    values = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))
    assert torch.equal(kernels.linear(values, kernels.pack(torch.eye(40))), values)
    for weight in (values, values.bfloat16(), values.half()):
        assert torch.equal(kernels.linear(torch.eye(40), kernels.pack(weight)), weight.float().T)


@pytest.mark.parametrize("width", [64, 4096, 29568])
def test_integer_sums_do_not_overflow_when_every_term_agrees(kernels, width):
    signs = inputs(REFERENCE).values(4, width).sign()
    signs[0] = 1
    result = kernels.linear(signs, kernels.pack(signs))
    assert_close(kernels, result.diagonal(), (signs**2).sum(1), PRODUCT_ERROR)


def unmixed(rows):
    """The rows of 256 numbers that int8's mixing turns into these."""
    state, signs, hadamard = 1, [], torch.ones(1, 1)
    for _ in range(256):
        state = (state * 1664525 + 1013904223) % 2**32
        signs.append(-1.0 if state >> 31 else 1.0)
    for _ in range(8):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    return rows @ hadamard * torch.tensor(signs)


@pytest.mark.parametrize("run", [1, 2, 3, 4, 6, 16, 32, 256])
def test_byte_sums_do_not_overflow_when_mixing_gathers_the_terms(instruction_set, run):
    kernels = CpuKernels(instruction_set, "int8")
    rows = torch.stack([(torch.arange(256) < run).float().roll(shift) for shift in range(0, 64, 3)])
    rows = unmixed(torch.cat([rows, -rows]))
    result = kernels.linear(rows, kernels.pack(rows))
    torch.testing.assert_close(result, rows @ rows.T, rtol=0, atol=0.03 * 256 * run)


def test_weights_whose_squares_vanish_do_not_wrap_a_sum(instruction_set):
    kernels = CpuKernels(instruction_set, "int8")
    row = torch.full((512, 256), 10.7)
    row[-104:] = 49
    row = unmixed(row).reshape(1, -1) / 256
    weight = row * 1e-20
    result = kernels.linear(row, kernels.pack(weight))
    assert 0 <= result <= 1.1 * (row @ weight.T)


def test_a_weight_too_wide_for_exact_sums_is_refused(kernels):
    with pytest.raises(ValueError, match="262145 inputs"):
        kernels.pack(torch.ones(1, 2**18 + 1))


def test_outliers_do_not_drown_their_neighbours(kernels):
    source = inputs(REFERENCE)
    x, weight = source.values(8, 1024), source.values(64, 1024)
    x[:, 7], weight[:, 7] = 64, 0
    assert_close(kernels, kernels.linear(x, kernels.pack(weight)), x @ weight.T, PRODUCT_ERROR)


@pytest.mark.parametrize("scale", [0, 2**-40, 2**40])
def test_the_error_does_not_depend_on_the_scale(kernels, scale):
    source = inputs(REFERENCE)
    x, weight = source.values(3, 100) * scale, source.values(40, 100)
    assert_close(kernels, kernels.linear(x, kernels.pack(weight)), x @ weight.T, PRODUCT_ERROR)


def test_a_row_has_the_same_bits_in_any_company(kernels, threads):
    source = inputs(kernels)
    linear, x = source.linear(2100, 70, gated=True), source.values(500, 2100)
    together = kernels.linear(x, linear, "silu")
    for count in [*range(1, 15), 25, 200]:
        threads(1 + count % 4)
        rows = slice(count, 2 * count)
        assert torch.equal(kernels.linear(x[rows], linear, "silu"), together[rows])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_non_finite_input_spoils_its_own_row_and_no_other(kernels, activation, poison):
    source = inputs(kernels)
    linear, x = source.linear(70, 40), source.values(15, 70)
    clean = kernels.linear(x, linear, activation)
    x[4, 69] = poison
    result, others = kernels.linear(x, linear, activation), torch.arange(15) != 4
    assert not result[4].isfinite().any()
    assert torch.equal(result[others], clean[others])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_weight_spoils_its_own_output(kernels, poison):
    source = inputs(REFERENCE)
    weight = source.values(40, 70)
    weight[33, 5] = poison
    finite = kernels.linear(source.values(3, 70), kernels.pack(weight)).isfinite()
    assert torch.equal(finite, (torch.arange(40) != 33).expand(3, 40))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_norm_does_not_hide_an_overflow(instruction_set, poison):
    x = torch.ones(2, 20)
    x[1, 3] = poison
    result = CpuKernels(instruction_set, "auto").norm(x, Norm(torch.ones(20), None, 1e-6))
    assert result[0].isfinite().all() and result[1].isnan().all()


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_packed_weights_take_the_memory_that_was_promised(kernels, stored):
    packed = kernels.pack(torch.zeros(64, 1024, dtype=getattr(torch, stored)))
    promised = 64 * 1024 * kernels.weight_bytes(stored)
    assert len(packed.weight.memory) == pytest.approx(promised, rel=0.01)


def test_no_rows_give_no_rows(kernels):
    assert kernels.logits(torch.empty(0, 8), kernels.pack(torch.ones(5, 8))).shape == (0, 5)


def test_the_largest_input_may_meet_the_largest_weight(instruction_set):
    """A tile of several rows adds inputs to weights in 16 bits, and a lone row does not."""
    kernels = CpuKernels(instruction_set, "auto")
    linear, x = kernels.pack(torch.ones(32, 64)), torch.eye(64)
    together = kernels.linear(x, linear)
    torch.testing.assert_close(together, torch.ones(64, 32))
    assert torch.equal(together, torch.cat([kernels.linear(row, linear) for row in x.split(1)]))
