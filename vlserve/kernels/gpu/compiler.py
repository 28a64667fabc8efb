"""Compile the Triton kernels for a GPU that is not here."""

from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from vlserve.kernels.gpu.triton_backend import TritonKernels

# The shared memory that one program may use, in KiB, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class CompilingKernels(TritonKernels):
    """Compiles each launch in place of running it, so every result is meaningless.

    Triton's own binder reads the arguments, so the code is what the same call builds on the GPU.
    """

    def __init__(self, capability: int, dtype: torch.dtype, deterministic: bool) -> None:
        super().__init__(torch.device("cpu"), dtype, deterministic)
        self.capability = capability
        self.target = GPUTarget("cuda", capability, 32)
        self.backend = make_backend(self.target)
        self.shared_bytes: list[int] = []  # for each launch

    def specialize(self, kernel: Any, *args: Any, **constants: Any) -> tuple[Any, Any]:
        """The source and options that a launch would compile."""
        bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        options, *typed = kernel._pack_args(self.backend, constants, *bind(*args, **constants))
        return ASTSource(kernel, *typed), options

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        source, options = self.specialize(kernel, *args, **constants)
        shared = triton.compile(source, self.target, options.__dict__).metadata.shared
        limit = SHARED_MEMORY[self.target.arch] * 1024
        if shared > limit:
            raise RuntimeError(f"{source.name} needs {shared} bytes of shared memory, over {limit}")
        self.shared_bytes.append(shared)
