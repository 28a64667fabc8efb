"""Products with quantised weights against the reference: on the GPU, or else interpreted."""

import itertools
from dataclasses import replace
from unittest import mock

import torch

from tests.kernels.gpu.test_kernels import HALF, SMALL, matches
from tests.support.gpu import DEVICE, ON_GPU, back_end
from vlserve.kernels import select
from vlserve.kernels.gpu.base import TORCH_FP8
from vlserve.kernels.quantized import BYTES, FP8_BY_ROW
from vlserve.kernels.samples import Inputs
from vlserve.kernels.selfcheck import checks, multiply_codes
from vlserve.spec import ExpertSpec, Scheme

INT4 = Scheme(kind="int", bits=4, inputs=128)
FP8_BLOCKS = Scheme(kind="float", bits=8, inputs=128)


def test_each_format_takes_ragged_shapes_and_any_group():
    kernels = back_end("triton", SMALL, HALF)
    kernels.multiprocessors = 2  # so the inputs are split in two
    others = [Scheme(kind="int", bits=4, inputs=group) for group in (32, 96, 0)]
    for scheme in (INT4, FP8_BLOCKS, FP8_BY_ROW, BYTES, *others):
        matches(
            kernels, SMALL, multiply_codes, scheme=scheme, counts=(1, 129), width=140, outputs=67
        )


def test_experts_take_each_format():
    shapes = replace(SMALL, experts=ExpertSpec(count=3, chosen=2, size=32))

    def run(inputs, tokens, scheme):
        router, up, down = inputs.experts(160, 96, scheme)
        return inputs.kernels.experts(inputs.routed(tokens, router), router, up, down)

    for scheme in (INT4, FP8_BLOCKS, BYTES):
        matches(back_end("triton", shapes, HALF), shapes, run, tokens=3, scheme=scheme)


def test_the_weights_stay_small():
    kernels = back_end("triton", SMALL, HALF)
    for scheme in (INT4, FP8_BLOCKS, FP8_BY_ROW, Scheme(kind="int", bits=8)):
        linear = Inputs(kernels, SMALL, kernels.dtype).linear(1024, 64, scheme=scheme)
        kept = sum(x.nbytes for x in vars(linear.weight).values() if torch.is_tensor(x))
        assert kept / linear.parameters < 1.02 * kernels.weight_bytes(scheme.format) < 1.1


def test_a_token_has_the_same_bits_in_any_batch_when_deterministic():
    shapes = replace(SMALL, schemes=(INT4,))
    kernels = back_end("triton", shapes, HALF, deterministic=True)
    found = {check.name: check for check in checks(kernels, shapes, deterministic=True)}
    assert found["int4_by_128_invariance"].compare(kernels, shapes) == 0


def in_bfloat16():
    """The interpreter can load bfloat16, and torch's products leave it no other work."""
    from vlserve.kernels.gpu.triton_backend import TritonKernels

    return TritonKernels(DEVICE, torch.bfloat16, deterministic=False)


def test_fp8_with_a_scale_for_each_row_goes_to_torch_on_a_gpu_that_has_it():
    kernels = in_bfloat16()
    if not ON_GPU:
        kernels.capability = 90
    with mock.patch("torch._scaled_mm", wraps=torch._scaled_mm) as product:
        matches(kernels, SMALL, multiply_codes, scheme=FP8_BY_ROW, counts=(3,), width=2100)
    assert product.called == (kernels.capability >= 89)


def int4_product_as_on_a_gpu(x, words, group, affine):
    """A lane of a warp holds, for one output, the fragments of tensor-core tiles of 16 inputs."""
    codes = torch.empty(8 * len(words), x.shape[1])
    for tile, lane, word in itertools.product(*map(range, words.shape[1:])):
        first = 32 * (words.shape[3] * tile + word) + 2 * (lane % 4)
        for nibble, offset in enumerate([0, 8, 16, 24, 1, 9, 17, 25]):
            codes[lane // 4 :: 8, first + offset] = words[:, tile, lane, word] >> 4 * nibble & 15
    scales, offsets = affine.float().repeat_interleave(group, 0).unbind(2)
    return (x.float() @ ((codes.T - 8) * scales + offsets)).to(x.dtype)


def test_four_bits_go_to_torch_for_a_few_rows():
    kernels = in_bfloat16()
    kernels.has_product = lambda name: True
    real = torch._weight_int4pack_mm if ON_GPU else int4_product_as_on_a_gpu
    with mock.patch("torch._weight_int4pack_mm", wraps=real) as product:
        matches(kernels, SMALL, multiply_codes, scheme=INT4, counts=(3,))
    words = product.call_args.args[1]
    nibbles = torch.empty(48, 256 // 2, dtype=torch.uint8, device="meta")
    assert words.shape == torch._convert_weight_to_int4pack(nibbles, 4).shape


def test_a_product_that_fails_its_check_gives_way_to_triton_and_then_to_floats():
    shapes = replace(SMALL, schemes=(FP8_BY_ROW,))
    kernels = back_end("triton", shapes, HALF)
    own = [check for check in checks(kernels, shapes) if check.name == "fp8_by_row"]
    kernels.has_product = lambda name: name == TORCH_FP8 and name not in kernels.replaced
    broken = {"side_effect": RuntimeError("no kernel")}
    with mock.patch.object(select, "checks", lambda *_: own):
        with mock.patch("torch._scaled_mm", **broken):
            select.verify(kernels, shapes, deterministic=False, repair=True)
        assert (kernels.describe()["replaced_by_triton"], kernels.keeps_codes) == (TORCH_FP8, True)
        with mock.patch.object(kernels, "launch", **broken):
            select.verify(kernels, shapes, deterministic=False, repair=True)
    assert kernels.describe()["replaced_by_torch"] == "quantized"
    assert kernels.weight_bytes("fp8") == 2
