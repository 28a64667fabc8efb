import numpy as np
import pytest
import torch

from tests.support.cpu_cases import REFERENCE
from vlserve.kernels.cpu.backend import CpuKernels


@pytest.mark.parametrize("banned_share", [0.01, 0.5, 1])
def test_masks_of_any_width_match_the_reference(instruction_set, banned_share):
    kernels, random = CpuKernels(instruction_set, "auto"), np.random.default_rng(0)
    rows = np.array([3, 0], np.int32)
    for width in [*range(1, 50), 49_283]:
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
