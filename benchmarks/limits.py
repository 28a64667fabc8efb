"""What this machine's cores and memory can do: `python -m benchmarks.limits`. Needs `c++`."""

import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from vlserve.kernels import cpu
from vlserve.kernels.cpu.memory import allocate
from vlserve.resources import usable_cores

# Operations (a multiply-add is two) in one instruction, or in AVX2's pair of them for integers.
OPERATIONS = {
    "avx512": {"float32": 32, "bfloat16": 64, "int16": 64, "int8": 128},
    "avx2": {"float32": 16, "int16": 32, "int8": 64},
}
if not torch.cpu.get_capabilities().get("avx512_bf16"):
    del OPERATIONS["avx512"]["bfloat16"]
ROUNDS = 2_000_000
READ_BYTES = 512 << 20


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Limits:
    """Each measurement takes milliseconds, so that it can alternate with what it is a limit of."""

    def __init__(self) -> None:
        self.threads = usable_cores()
        torch.set_num_threads(self.threads)
        source = Path(__file__).with_suffix(".cpp")
        with tempfile.TemporaryDirectory() as folder:
            command = ["c++", "-O2", "-mavx2", "-fopenmp", "-shared", "-fPIC", str(source)]
            subprocess.run([*command, "-o", f"{folder}/limits.so"], check=True)
            self._library = ctypes.CDLL(f"{folder}/limits.so")
        self._data = allocate(READ_BYTES).fill_(1)

    def arithmetic(self, instruction_set: str, kind: str) -> float:
        """Operations a second."""
        loop = getattr(self._library, f"{instruction_set}_{kind}")
        operations = self.threads * ROUNDS * 12 * OPERATIONS[instruction_set][kind]
        return operations / seconds(partial(loop, self.threads, ctypes.c_int64(ROUNDS)))

    def bandwidth(self) -> float:
        """Bytes read a second, in the fastest way: one stream, one with prefetches, or four."""
        data, size = ctypes.c_void_p(self._data.data_ptr()), ctypes.c_int64(READ_BYTES)
        read = partial(self._library.read_memory, self.threads, data, size)
        return READ_BYTES / min(seconds(partial(read, way)) for way in range(3))


def main() -> None:
    limits = Limits()
    print(f"{limits.threads} threads")
    for name in cpu.instruction_sets():
        for kind in OPERATIONS[name]:
            rate = statistics.median(limits.arithmetic(name, kind) for _ in range(25))
            print(f"{name} {kind}: {rate / 1e9:.0f} Gop/s")
    print(f"memory: {statistics.median(limits.bandwidth() for _ in range(25)) / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
