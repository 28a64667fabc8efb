"""A step's chunks, laid out as flat arrays on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import sub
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
    token_ids: NDArray[np.int64]  # 0 where they are `unknown`
    positions: NDArray[np.int64]  # [3, tokens]
    slots: NDArray[np.int32]
    batch: HostBatch
    sampled: NDArray[np.int64]  # the last row of each chunk that samples, and its draft's
    images: list[ImageSlice]
    max_query: int
    max_length: int
    state_slots: NDArray[np.int32] | None = None  # [seqs, 2], for a model with recurrent layers
    # The sequence and the row of each token that the step before has not yet reported.
    unknown: list[tuple[int, int]] = field(default_factory=list)
    first_wanted: int = 0  # no row before it is sampled or scored

    def row_by_row(self) -> "Inputs":
        """The same work with each token as a decode of its own, which graphs can run.

        A layer stores all its keys and values before it attends, so a token sees those before it.
        """
        owners, indices = _places(self.batch)
        starts = np.arange(len(owners) + 1, dtype=np.int32)
        batch = HostBatch(starts, (indices + 1).astype(np.int32), self.batch.block_tables[owners])
        return replace(self, batch=batch, max_query=1)


def lay_out(chunks: Sequence[Chunk], states: Sequence[SequenceState], block_size: int) -> Inputs:
    """`states` holds each chunk's sequence."""
    token_ids: list[int] = []
    sampled: list[int] = []
    query_starts, lengths, unknown, rows = [0], [], [], 0
    for chunk, state in zip(chunks, states, strict=True):
        end, drafted = chunk.start + chunk.count, len(chunk.draft)
        missing = end - len(state.tokens)
        if missing > 1 or len(state.blocks) * block_size < end + drafted:
            raise ValueError(f"{chunk} reaches past its sequence's tokens or blocks")
        token_ids += state.tokens[chunk.start : end]
        rows += chunk.count
        if missing == 1:
            unknown.append((chunk.seq, rows - 1))
            token_ids.append(0)
        if chunk.sample:
            sampled += range(rows - 1, rows + drafted)
        token_ids += chunk.draft
        rows += drafted
        query_starts.append(rows)
        lengths.append(end + drafted)
    tables = _padded([state.blocks.tobytes() for state in states])
    batch = HostBatch(np.array(query_starts, np.int32), np.array(lengths, np.int32), tables)

    owners, indices = _places(batch)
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
    state_slots = [(c.state.source, c.state.target) for c in chunks if c.state is not None]
    return Inputs(
        token_ids=np.array(token_ids, np.int64),
        positions=positions,
        slots=(tables[owners, blocks] * block_size + offsets).astype(np.int32),
        batch=batch,
        sampled=np.array(sampled, np.int64),
        images=images,
        max_query=max(map(sub, query_starts[1:], query_starts)),
        max_length=max(lengths),
        state_slots=np.array(state_slots, np.int32) if state_slots else None,
        unknown=unknown,
        first_wanted=0 if any(chunk.score for chunk in chunks) else min(sampled, default=rows),
    )


def _padded(tables: list[bytes]) -> NDArray[np.int32]:
    """Joining bytes takes a third of the time of filling in an array's rows."""
    width = max(map(len, tables))
    joined = bytearray().join([table.ljust(width, b"\0") for table in tables])
    return np.frombuffer(joined, np.int32).reshape(len(tables), -1)


def _places(batch: HostBatch) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each of a step's tokens: its chunk, and its index in its sequence."""
    starts = batch.query_starts
    owners = np.arange(len(batch.lengths)).repeat(starts[1:] - starts[:-1])
    return owners, np.arange(len(owners)) + (batch.lengths - starts[1:])[owners]


def _image_slices(chunk: Chunk, state: SequenceState, first_row: int) -> Iterator[ImageSlice]:
    for span in state.prompt.spans:
        start, stop = max(span.offset, chunk.start), min(span.end, chunk.start + chunk.count)
        if start < stop:
            rows = slice(first_row + start - chunk.start, first_row + stop - chunk.start)
            yield ImageSlice(span.digest, rows, slice(start - span.offset, stop - span.offset))
