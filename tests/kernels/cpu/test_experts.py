import dataclasses
import mmap
from ctypes import CDLL, c_size_t, c_void_p

import pytest
import torch

from tests.support.cpu_cases import PRODUCT_ERROR, assert_close, both, inputs
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.samples import Shapes
from vlserve.kernels.selfcheck import route
from vlserve.spec import ExpertSpec


def shapes_of(count=8, chosen=2, shared=1):
    experts = ExpertSpec(count=count, chosen=chosen, size=32, shared_size=32 * shared)
    return Shapes(32, 1, 1, 16, experts=experts)


@pytest.mark.parametrize(
    ("tokens", "sizes"), [(1, (40, 8, 0)), (13, (5, 1, 2)), (450, (3, 3, 1)), (70, (16, 4, 0))]
)
def test_experts_match_the_reference(kernels, tokens, sizes):
    results = both(kernels, shapes_of(*sizes), lambda source: route(source, tokens))
    assert_close(kernels, *results, PRODUCT_ERROR, PRODUCT_ERROR)


def test_a_token_has_the_same_bits_in_any_company(kernels, threads):
    source = inputs(kernels, shapes_of())
    router, up, down = source.experts(32)
    x = source.routed(60, router)
    x[7, 3] = torch.nan
    together = kernels.experts(x, router, up, down)
    threads(1)
    alone = torch.cat([kernels.experts(row, router, up, down) for row in x.split(1)])
    assert together.isnan().any(1).nonzero().tolist() == [[7]]
    assert torch.equal(together.nan_to_num(), alone.nan_to_num())


def test_an_expert_that_no_token_takes_is_never_read(instruction_set):
    """Its pages cannot be read, so reading one would end the process."""
    kernels = CpuKernels(instruction_set, "auto")
    source = inputs(kernels, shapes_of(count=4, shared=0))
    router, up, down = source.experts(256, inner=64)
    x = source.routed(30, router)
    x[:, 2] = -50
    expected, protect, spans = kernels.experts(x, router, up, down), CDLL(None).mprotect, []
    for memory in (up.weight.memory, down.weight.memory):
        start, stop = (memory.data_ptr() + n * len(memory) // 4 for n in (2, 3))
        start += -start % mmap.PAGESIZE
        spans.append((c_void_p(start), c_size_t(stop - stop % mmap.PAGESIZE - start)))
    try:
        assert not any(protect(*span, 0) for span in spans)
        assert torch.equal(kernels.experts(x, router, up, down), expected)
    finally:
        for span in spans:
            protect(*span, mmap.PROT_READ | mmap.PROT_WRITE)


def test_weights_that_do_not_fit_their_router_are_refused(instruction_set):
    kernels = CpuKernels(instruction_set, "auto")
    source = inputs(kernels, shapes_of())
    router, up, down = source.experts(32)
    for arguments in [
        (dataclasses.replace(router, chosen=9), up, down),
        (router, down, up),
        source.experts(32, inner=24),
    ]:
        with pytest.raises(ValueError):
            kernels.experts(source.values(2, 32), *arguments)
