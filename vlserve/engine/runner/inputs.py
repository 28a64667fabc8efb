"""A step's chunks, laid out as flat arrays on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlserve.engine.sequence import SequenceState
from vlserve.kernels.interface import HostBatch
from vlserve.messages import Chunk


class ImageSlice(NamedTuple):
    """The step's `rows` take these `tokens` of an image's embeddings."""

    digest: str
    rows: slice
    tokens: slice


@dataclass(frozen=True)
class Inputs:
    token_ids: NDArray[np.int64]  # 0 where the step before has not yet reported the token
    positions: NDArray[np.int64]  # [3, tokens]
    slots: NDArray[np.int32]
    batch: HostBatch
    sampled: NDArray[np.int64]  # the last row of each chunk that samples
    images: list[ImageSlice]
    max_query: int
    max_length: int
    state_slots: NDArray[np.int32] | None = None  # [seqs, 2], for a model with recurrent layers


def lay_out(chunks: Sequence[Chunk], states: Sequence[SequenceState], block_size: int) -> Inputs:
    """`states` holds each chunk's sequence."""
    tables = np.zeros((len(chunks), max(len(state.blocks) for state in states)), np.int32)
    token_ids: list[int] = []
    query_starts, lengths = [0], []
    for row, (chunk, state) in enumerate(zip(chunks, states, strict=True)):
        end = chunk.start + chunk.count
        known = state.tokens[chunk.start : end]
        if len(known) < chunk.count - 1 or len(state.blocks) * block_size < end:
            raise ValueError(f"{chunk} reaches past its sequence's tokens or blocks")
        token_ids += known if len(known) == chunk.count else [*known, 0]
        tables[row, : len(state.blocks)] = state.blocks
        query_starts.append(len(token_ids))
        lengths.append(end)
    batch = HostBatch(np.array(query_starts, np.int32), np.array(lengths, np.int32), tables)

    counts = [chunk.count for chunk in chunks]
    owners = np.arange(len(chunks)).repeat(counts)
    indices = np.arange(len(token_ids)) + (batch.lengths - batch.query_starts[1:])[owners]
    blocks, offsets = np.divmod(indices, block_size)
    positions = np.empty((3, len(token_ids)), np.int64)
    positions[:] = indices + np.array([state.shift for state in states])[owners]
    images: list[ImageSlice] = []
    for chunk, state, first in zip(chunks, states, query_starts, strict=False):
        if chunk.start < state.prompt_length:
            images += _image_slices(chunk, state, first)
            if state.positions is not None:
                own = state.positions[:, chunk.start : chunk.start + chunk.count]
                positions[:, first : first + own.shape[1]] = own
    sampled = [end - 1 for chunk, end in zip(chunks, query_starts[1:], strict=True) if chunk.sample]
    state_slots = [(c.state.source, c.state.target) for c in chunks if c.state is not None]
    return Inputs(
        token_ids=np.array(token_ids, np.int64),
        positions=positions,
        slots=(tables[owners, blocks] * block_size + offsets).astype(np.int32),
        batch=batch,
        sampled=np.array(sampled, np.int64),
        images=images,
        max_query=max(counts),
        max_length=max(lengths),
        state_slots=np.array(state_slots, np.int32) if state_slots else None,
    )


def _image_slices(chunk: Chunk, state: SequenceState, first_row: int) -> Iterator[ImageSlice]:
    for span in state.prompt.spans:
        start, stop = max(span.offset, chunk.start), min(span.end, chunk.start + chunk.count)
        if start < stop:
            rows = slice(first_row + start - chunk.start, first_row + stop - chunk.start)
            yield ImageSlice(span.digest, rows, slice(start - span.offset, stop - span.offset))
