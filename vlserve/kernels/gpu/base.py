"""What the GPU back ends share, and all that the runner needs to know of them."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlserve.kernels.reference import Kernels

# The reference versions of these read the device's memory, which a CUDA graph cannot do.
SYNCHRONOUS = frozenset({"rotate_and_cache", "paged_attention", "delta_rule", "experts"})
# The reference versions of these read only floats.
READ_CODES = frozenset({"linear", "experts", "quantized"})
# torch's own products with quantised weights. These two give way to Triton's.
TORCH_FP8, TORCH_INT4 = "torch_fp8", "torch_int4"


def substitute(operation: str) -> str:
    """The back end that takes over an operation which has failed its self-check."""
    return "triton" if operation in (TORCH_FP8, TORCH_INT4) else "torch"


class GpuKernels(Kernels):
    """Floats and caches keep the reference's layouts, so any one operation can fall back to it."""

    # The operations that hand over to the reference once they are in `replaced`.
    replaceable: frozenset[str] = frozenset()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.replaced: set[str] = set()
        self._pins = device.type == "cuda"
        # cuBLAS may split a long product, and by default adds up the pieces in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def describe(self) -> dict[str, str]:
        details = super().describe()
        for name in ("torch", "triton"):
            if replaced := sorted(each for each in self.replaced if substitute(each) == name):
                details[f"replaced_by_{name}"] = ",".join(replaced)
        return details

    def upload(self, array: NDArray[Any]) -> Tensor:
        """A copy that waits for nothing. The array may be changed as soon as this returns."""
        return self.stage(array).to(self.device, non_blocking=True)

    def stage(self, array: NDArray[Any]) -> Tensor:
        """The array in pinned memory.

        torch pools pinned blocks, and hands one out again only after every copy from it has ended.
        """
        staged = torch.empty(array.shape, dtype=_torch_dtype(array.dtype), pin_memory=self._pins)
        staged.numpy()[...] = array
        return staged

    def fall_back(self, operation: str) -> bool:
        """Use the reference for one operation. False if that cannot be done, or has been."""
        if operation not in self.replaceable - self.replaced:
            return False
        self.replaced.add(operation)
        self.keeps_codes &= operation not in READ_CODES
        return True

    @property
    def capturable(self) -> bool:
        return not self.replaced & SYNCHRONOUS

    def reserve_decode(self, seqs: int, blocks: int) -> None:
        """From now on, a decode of this many sequences uses only memory that never moves.

        `blocks` is the longest block table. A graph of that decode stays valid provided that
        `prepare` is called before each replay.
        """


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
