"""Decode steps as CUDA graphs, one for each bucket of batch sizes.

A graph repeats its launches with the addresses and scalars that it was captured with. So every
input and output lives in a buffer here, and a step is padded up to its bucket.
"""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlserve.engine.runner.cuda_device import CudaDevice
from vlserve.engine.runner.inputs import Inputs
from vlserve.kernels.gpu.base import GpuKernels
from vlserve.kernels.interface import Batch, HostBatch, Rotation
from vlserve.kernels.selfcheck import require_close, tolerance
from vlserve.models.interface import Model, Output

# Above this, launching is a small part of a step.
LARGEST_BUCKET = 256
# The rows of `DecodeGraphs._rows`.
POSITIONS, SLOTS, LENGTHS = slice(0, 3), 3, 4


def buckets(max_seqs: int) -> list[int]:
    largest = min(max_seqs, LARGEST_BUCKET)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, LARGEST_BUCKET, 16))
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """Valid until the decoder's cache is replaced."""

    def __init__(self, model: Model, cuda: CudaDevice, max_seqs: int, max_length: int) -> None:
        assert isinstance(model.kernels, GpuKernels)
        self.sizes = buckets(max_seqs)
        self._model = model
        self._kernels = kernels = model.kernels
        self._max_length = max_length
        largest, device = self.sizes[-1], kernels.device
        blocks = -(-max_length // model.caches[0].block_size)
        integers = partial(torch.zeros, dtype=torch.int32, device=device)
        self._token_ids = integers(largest, dtype=torch.int64)
        self._rows = integers(5, largest)
        self._tables = integers(largest, blocks)
        self._state_slots = integers(largest, 2)
        self._query_starts = torch.arange(largest + 1, dtype=torch.int32, device=device)
        self._logits = torch.zeros(largest, model.spec.vocab_size, device=device)
        self._sums = torch.zeros(largest, device=device)
        self._no_rotation = Rotation(self._sums[:0], self._sums[:0])

        host = self._fill(self._trial(0), largest)
        order = self.sizes[::-1]
        for size in order:
            kernels.reserve_decode(size, blocks)
        runs = [partial(self._forward, _first(host, size)) for size in order]
        self._replays = dict(zip(order, cuda.capture(runs), strict=True))

    def covers(self, inputs: Inputs) -> bool:
        """Whether every sequence runs one token of text, and samples."""
        seqs = len(inputs.batch.lengths)
        decodes = inputs.max_query == 1 and len(inputs.sampled) == seqs and not inputs.images
        return decodes and seqs <= self.sizes[-1]

    def replay(self, inputs: Inputs, token_ids: Tensor) -> Output:
        """The result is a view that the next replay overwrites."""
        seqs = len(token_ids)
        size = self._bucket(seqs)
        # A padded row keeps an earlier token, which is as valid as any.
        self._token_ids[:seqs] = token_ids
        batch = self._batch(self._fill(inputs, size), self._no_rotation)
        self._model.prepare(batch)
        self._replays[size]()
        return Output(self._logits[:seqs], self._sums[:seqs])

    def verify(self) -> float:
        """Compare each graph with the same step run eagerly. It overwrites the cache's start.

        Gives the largest error, or raises `Mismatch`.
        """
        blocks = min(len(self._model.caches[0].keys), self.sizes[-1] + 1)
        shape = self._model.caches[0].keys[:blocks].shape
        history = torch.arange(shape.numel(), device=self._kernels.device).sin().view(shape)
        for cache in self._model.caches:
            cache.keys[:blocks] = cache.values[:blocks] = history
        for state in self._model.states:
            state.windows[0] = state.matrices[0] = 0.1
        errors = [0.0]
        # Each bucket's fewest sequences, so its most padding.
        for seqs in (size + 1 for size in (0, *self.sizes[:-1]) if size + 1 < blocks):
            inputs = self._trial(seqs)
            replayed = self.replay(inputs, self._kernels.upload(inputs.token_ids)).logits.clone()
            self._forward(self._fill(inputs, self._bucket(seqs)))
            errors.append(require_close(replayed, self._logits[:seqs], tolerance(self._kernels)))
        return max(errors)

    def _bucket(self, seqs: int) -> int:
        return self.sizes[bisect_left(self.sizes, seqs)]

    def _fill(self, inputs: Inputs, size: int) -> HostBatch:
        """Queue the copies into the buffers.

        A padded row writes no slot, and reads the first slot of block 0, whatever that holds: rows
        never mix. Table entries past a row's length are stale, and never read.
        """
        seqs = len(inputs.slots)
        rows = np.zeros((5, size), np.int32)
        rows[SLOTS], rows[LENGTHS] = -1, 1
        rows[POSITIONS, :seqs] = inputs.positions
        rows[SLOTS, :seqs], rows[LENGTHS, :seqs] = inputs.slots, inputs.batch.lengths
        width = min(inputs.batch.block_tables.shape[1], self._tables.shape[1])
        tables = np.zeros((size, width), np.int32)
        tables[:seqs] = inputs.batch.block_tables[:, :width]
        if inputs.state_slots is not None and self._model.states:
            states = np.full((size, 2), -1, np.int32)
            states[:seqs] = inputs.state_slots
            self._state_slots[:size] = self._kernels.upload(states)
        self._rows[:, :size] = self._kernels.upload(rows)
        self._tables[:size, :width] = self._kernels.upload(tables)
        return HostBatch(np.arange(size + 1, dtype=np.int32), rows[LENGTHS], tables)

    def _batch(self, host: HostBatch, rotation: Rotation) -> Batch:
        size = len(host.lengths)
        return Batch(
            query_starts=self._query_starts[: size + 1],
            lengths=self._rows[LENGTHS, :size],
            block_tables=self._tables[:size],
            slots=self._rows[SLOTS, :size],
            rotation=rotation,
            max_query=1,
            max_length=self._max_length,
            host=host,
            states=self._state_slots[:size],
        )

    def _forward(self, host: HostBatch) -> None:
        """What a graph records."""
        size = len(host.lengths)
        batch = self._batch(host, self._model.rotary(self._rows[POSITIONS, :size]))
        output = self._model.forward(self._token_ids[:size], batch)
        self._logits[:size], self._sums[:size] = output.logits, output.sums

    def _trial(self, seqs: int) -> Inputs:
        """Decodes of ragged lengths. All have block 0 as their history, then one of their own.

        Likewise, all read state slot 0 and write another, so a trial can be run twice.
        """
        block_size = self._model.caches[0].block_size
        rows = np.arange(seqs, dtype=np.int32)
        last = (300 + 37 * rows) % min(self._max_length, 400)
        tables = np.zeros((seqs, last.max(initial=0) // block_size + 1), np.int32)
        tables[rows, last // block_size] = rows + 1
        return Inputs(
            token_ids=(rows.astype(np.int64) + 1) % self._model.spec.vocab_size,
            positions=np.tile(last.astype(np.int64), (3, 1)),
            slots=(rows + 1) * block_size + last % block_size,
            batch=HostBatch(np.arange(seqs + 1, dtype=np.int32), last + 1, tables),
            sampled=rows.astype(np.int64),
            images=[],
            max_query=1,
            max_length=int(last.max(initial=0)) + 1,
            state_slots=np.stack([0 * rows, rows + 1], 1),
        )


def _first(host: HostBatch, seqs: int) -> HostBatch:
    return HostBatch(host.query_starts[: seqs + 1], host.lengths[:seqs], host.block_tables[:seqs])
