"""Every call that the GPU runner makes to CUDA itself. All work is queued on one stream."""

import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Memory(NamedTuple):
    """In bytes. What torch holds counts in whole segments, so fragmentation is included."""

    total: int
    reachable: int  # what torch holds, and what is free
    held: int
    peak: int  # the most held since `CudaDevice.release`


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._capture_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def memory(self) -> Memory:
        torch.cuda.synchronize(self._device)
        free, total = torch.cuda.mem_get_info(self._device)
        held = torch.cuda.memory_reserved(self._device)
        return Memory(total, free + held, held, torch.cuda.max_memory_reserved(self._device))

    def release(self) -> None:
        """Give unused memory back to the driver, and forget the peak."""
        gc.collect()  # A graph that was destroyed during a later capture would spoil it.
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)

    def download(self, tensor: Tensor) -> Tensor:
        """Queue a copy into pinned memory. It may be read once a later fence has been passed."""
        return tensor.to("cpu", non_blocking=True)

    def fence(self) -> Callable[[], None]:
        """A function that waits for the work queued so far, and for none that is queued later."""
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize

    def capture(self, runs: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
        """A replay for each function.

        The graphs share one memory pool, so the largest should come first, and none may leave a
        result in memory that it allocated.
        """
        pool, stream = torch.cuda.graph_pool_handle(), self._capture_stream
        replays: list[Callable[[], None]] = []
        torch.cuda.synchronize(self._device)
        # A capture that fails does not switch back from its stream, so this does.
        with torch.cuda.stream(stream):
            for run in runs:
                # Compilers, and cuBLAS's workspace for this stream, must not start in a capture.
                run()
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream):
                    run()
                replays.append(graph.replay)
        torch.cuda.synchronize(self._device)
        return replays
