"""The FlashInfer back end: its paged attention, and Triton for everything else."""

import logging
import os
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlserve.kernels.gpu.triton_backend import TritonKernels
from vlserve.kernels.interface import Batch, Heads, HostBatch, LayerCache

log = logging.getLogger(__name__)

WORKSPACE_BYTES = 128 << 20
LONGEST_BUILD_SECONDS = 1200
# FlashAttention-2 zeroes the values past a sequence's end, which may hold NaN. On tensor cores its
# decode takes any group size, and shares one compiled module with its prefill.
OPTIONS = {"kv_layout": "NHD", "backend": "fa2"}


class PageTable(NamedTuple):
    """Block tables in FlashInfer's compressed form."""

    starts: NDArray[np.int32]  # [seqs + 1], into `pages`
    pages: NDArray[np.int32]
    last_page_lengths: NDArray[np.int32]  # from 1 to the block size


def page_table(batch: HostBatch, block_size: int) -> PageTable:
    counts = -(-batch.lengths // block_size)
    used = np.arange(batch.block_tables.shape[1]) < counts[:, None]
    return PageTable(
        np.concatenate([[0], np.cumsum(counts)]).astype(np.int32),
        batch.block_tables[used],
        (batch.lengths - 1) % block_size + 1,
    )


class FlashInferKernels(TritonKernels):
    name = "flashinfer"
    # If its attention fails, the next best is Triton's, not the reference's.
    replaceable = TritonKernels.replaceable - {"paged_attention"}

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, deterministic=False)
        # Its builds look for `ninja` on the PATH, which lacks an environment that is not activated.
        folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
        os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._mixed = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, **OPTIONS)
        self._decoding = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, use_tensor_cores=True, **OPTIONS
        )
        self._reserved: dict[int, Any] = {}
        self._planned: Any = None
        self._plan_copied = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def reserve_decode(self, seqs: int, blocks: int) -> None:
        def buffer(size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=self.device)

        self._reserved[seqs] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=buffer(seqs + 1),
            paged_kv_indices_buffer=buffer(seqs * blocks),
            paged_kv_last_page_len_buffer=buffer(seqs),
            **OPTIONS,
        )

    def prepare(self, batch: Batch, heads: Heads, cache: LayerCache) -> None:
        if torch.cuda.is_current_stream_capturing():
            return  # Planning is host work, and was done just before the capture.
        assert batch.host is not None
        table = page_table(batch.host, cache.block_size)
        # FlashInfer reads the first and last on the host, and would copy host pages with a wait.
        pages = (
            self.stage(table.starts),
            self.upload(table.pages),
            self.stage(table.last_page_lengths),
        )
        shape = (heads.queries, heads.kv, heads.dim, cache.block_size)
        types = {"q_data_type": self.dtype, "kv_data_type": cache.keys.dtype}
        # A decode wrapper writes every plan into one pinned buffer, and does not wait for the
        # last plan's copy out of it. That copy heads the previous step, so this wait is short.
        self._plan_copied.synchronize()
        with _ticking(self.tick) if self._planned is None else nullcontext():
            if batch.max_query == 1:
                wrapper = self._reserved.get(len(batch.lengths), self._decoding)
                wrapper.plan(*pages, *shape, **types)
            else:
                wrapper = self._mixed
                starts = self.stage(batch.host.query_starts)
                wrapper.plan(starts, *pages, *shape, causal=True, **types)
        self._plan_copied.record()
        self._planned = wrapper

    def paged_attention(self, q: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        out: Tensor = self._planned.run(q, (cache.keys, cache.values))
        return out.flatten(1)


@contextmanager
def _ticking(tick: Callable[[], None]) -> Iterator[None]:
    """The first plan may run nvcc for minutes. That counts as progress, for a limited time."""
    log.info("Loading FlashInfer's kernels; building them the first time takes minutes")
    done = threading.Event()
    deadline = time.monotonic() + LONGEST_BUILD_SECONDS

    def beat() -> None:
        while not done.wait(0.5) and time.monotonic() < deadline:
            tick()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
