import numpy as np
import pytest
import torch

from tests.support.cpu_cases import REFERENCE
from vlserve.engine.sampling.sampler import GREEDY
from vlserve.kernels.cpu.backend import CpuKernels

WIDTHS = [*range(1, 50), 49_283]


@pytest.mark.parametrize("banned_share", [0.01, 0.5, 1])
def test_masks_of_any_width_match_the_reference(instruction_set, banned_share):
    kernels, random = CpuKernels(instruction_set, "auto"), np.random.default_rng(0)
    rows = np.array([3, 0], np.int32)
    for width in WIDTHS:
        allowed = random.random((len(rows), width)) >= banned_share
        masks = np.packbits(allowed, axis=1, bitorder="little")
        actual = torch.from_numpy(random.standard_normal((5, width), np.float32))
        expected = actual.clone()
        kernels.mask(actual, rows, masks)
        REFERENCE.mask(expected, rows, masks)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(("row", "mask_bytes"), [(2, 2), (-1, 2), (0, 1)])
def test_a_mask_that_does_not_fit_the_logits_is_refused(instruction_set, row, mask_bytes):
    kernels, logits = CpuKernels(instruction_set, "auto"), torch.zeros(2, 16)
    with pytest.raises(ValueError):
        kernels.mask(logits, np.array([row], np.int32), np.zeros((1, mask_bytes), np.uint8))


def greedy(kernels, logits):
    return kernels.draw(logits, np.array([GREEDY] * len(logits))).tolist()


def test_a_greedy_draw_takes_the_lowest_id_among_the_largest(instruction_set):
    kernels, random = CpuKernels(instruction_set, "auto"), np.random.default_rng(0)
    for width in WIDTHS:
        # They have ties, and are all under the zeros that pad a last vector.
        logits = torch.from_numpy(random.integers(-9, -1, (20, width)).astype(np.float32))
        logits[0, -1], logits[1, :-1] = -1, -np.inf
        assert greedy(kernels, logits) == greedy(REFERENCE, logits)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_shows_in_its_sum_and_gets_a_valid_id(instruction_set, value):
    kernels = CpuKernels(instruction_set, "auto")
    for width in WIDTHS:
        logits = torch.ones(5, width)
        logits[0], logits[1, 0], logits[2, width // 2], logits[4, -1] = [value] * 4
        sums = kernels.row_sums(logits)
        assert sums.isfinite().tolist() == [False, False, False, True, False]
        assert sums[3] == width
        assert all(0 <= token < width for token in greedy(kernels, logits))


def test_a_row_with_a_temperature_is_sampled_beside_a_greedy_one(instruction_set):
    knobs = np.array([GREEDY, (1, 0, 0, 1, 0.9)])
    assert CpuKernels(instruction_set, "auto").draw(torch.zeros(2, 4), knobs).tolist() == [0, 3]
