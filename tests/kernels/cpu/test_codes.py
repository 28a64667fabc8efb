"""Products with a quantised checkpoint's own codes."""

import pytest
import torch

from tests.support.cpu_cases import PRODUCT_ERROR, REFERENCE, assert_close
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.quantized import Quantized, quantize
from vlserve.spec import Scheme


@pytest.fixture
def kernels(instruction_set):
    return CpuKernels(instruction_set, "auto")


def random_codes(outputs, inputs, bits, group):
    torch.manual_seed(outputs * inputs)
    half, groups = 1 << bits - 1, (outputs, -(-inputs // group))
    codes = torch.randint(-half, half, (outputs, inputs), dtype=torch.int8)
    zeros = torch.randint(-half, half, groups, dtype=torch.int8)
    return Quantized(codes, torch.randn(groups) / half / inputs**0.5, zeros, group, bits)


@pytest.mark.parametrize("group", [32, 64, 96, 128, 256])
@pytest.mark.parametrize("bits", [4, 8])
def test_products_of_any_shape_are_those_of_the_dequantised_weights(kernels, bits, group):
    for rows, inputs, outputs in [(1, 2100, 70), (7, 129, 34), (13, 64, 2), (200, 1200, 40)]:
        weight, bias = random_codes(outputs, inputs, bits, group), torch.randn(outputs)
        x = torch.randn(rows, inputs)
        for gated in (False, True):
            packed = kernels.pack_quantized(weight, bias, gated=gated)
            plain = REFERENCE.pack(weight.dequantize(), bias, gated=gated)
            actual = kernels.linear(x, packed, "silu")
            assert_close(kernels, actual, REFERENCE.linear(x, plain, "silu"), PRODUCT_ERROR)
            for few in (slice(-1, None), slice(-2, None), slice(-3, None)):
                assert torch.equal(kernels.linear(x[few], packed, "silu"), actual[few])


@pytest.mark.parametrize("group", [32, 64, 128])
def test_scales_that_are_near_each_other_give_the_same_bits_in_the_faster_product(kernels, group):
    """Trained weights have such scales, and one or two rows then sum each group before scaling."""
    torch.manual_seed(0)
    weight = quantize(torch.randn(70, 1200), Scheme(kind="int", bits=4, inputs=group))
    weight.zeros.random_(-1, 2)
    packed, x = kernels.pack_quantized(weight), torch.randn(20, 1200)
    actual = kernels.linear(x, packed)
    assert_close(kernels, actual, x @ weight.dequantize().T, PRODUCT_ERROR)
    for rows in (1, 2):
        assert torch.equal(kernels.linear(x[:rows], packed), actual[:rows])


@pytest.mark.parametrize("dtype", ["auto", "float16", "bfloat16"])
@pytest.mark.parametrize(("bits", "most"), [(4, 0.57), (8, 1.07)])
def test_the_codes_stay_as_small_as_they_are(instruction_set, dtype, bits, most):
    kernels = CpuKernels(instruction_set, dtype)
    packed = kernels.pack_quantized(random_codes(64, 2048, bits, 128))
    assert packed.weight.memory.numel() < most * packed.parameters
    assert kernels.weight_bytes(f"int{bits}") == most


def test_fp8_is_kept_in_bytes_that_add_little_to_its_error(kernels):
    original = torch.randn(64, 2000, generator=torch.Generator().manual_seed(0))
    weight = quantize(original, Scheme(kind="float", bits=8))
    packed = kernels.pack_quantized(weight)
    kept = kernels.linear(torch.eye(2000), packed).T
    assert (kept - weight.dequantize()).norm() < (original - weight.dequantize()).norm() / 4
    assert packed.weight.memory.numel() < 1.1 * packed.parameters


@pytest.mark.parametrize("bits", [4, 8])
def test_sums_do_not_overflow_and_a_group_of_zeros_costs_no_precision(kernels, bits):
    half, inputs = 1 << bits - 1, 29568
    codes = torch.full((3, inputs), half - 1, dtype=torch.int8)
    zeros, scales = torch.full((3, 231), -half, dtype=torch.int8), torch.ones(3, 231)
    codes[1, :128], scales[1, 0] = -half, 1e9
    codes[2, 1:] = -half
    weight = Quantized(codes, scales, zeros, 128, bits)
    result = kernels.linear(torch.ones(1, inputs), kernels.pack_quantized(weight))
    torch.testing.assert_close(result[0], weight.dequantize().sum(1), rtol=4e-3, atol=0)


def test_a_scale_that_is_not_finite_spoils_its_own_output(kernels):
    weight = random_codes(4, 256, 4, 128)
    weight.scales[2, 1] = torch.nan
    result = kernels.linear(torch.ones(1, 256), kernels.pack_quantized(weight))
    assert result.isfinite().tolist() == [[True, True, False, True]]
