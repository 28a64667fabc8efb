"""The processes that hold one model between them, as one of them sees the rest.

Every rank makes the same calls in the same order. Only `exchange` waits for the device, so a step
can be captured.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

T = TypeVar("T")


class Group(Protocol):
    """A transport's collective operations. Tensors are contiguous, and alike on all ranks."""

    def all_reduce(self, x: Tensor) -> None: ...

    def all_gather(self, x: Tensor, parts: list[Tensor]) -> None: ...

    def broadcast(self, x: Tensor) -> None: ...

    def exchange(self, value: T) -> list[T]: ...


class Ranks:
    def __init__(
        self, rank: int = 0, size: int = 1, group: Group | None = None, ordered: bool = False
    ) -> None:
        """`ordered` adds in the ranks' order. A transport's own order depends on the batch."""
        self.rank, self.size = rank, size
        self._group = self._tensors = group
        self._ordered = ordered

    @property
    def leads(self) -> bool:
        """Whether this rank draws the tokens."""
        return self.rank == 0 or not self.together

    @property
    def together(self) -> bool:
        return self._tensors is not None

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """No tensor is sent in here, so a rank can measure work that may fail half way."""
        group, self._tensors = self._tensors, None
        try:
            yield
        finally:
            self._tensors = group

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, for agreeing at start-up."""
        return [value] if self._group is None else self._group.exchange(value)

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's `x`, in place."""
        if self._tensors is not None:
            self._tensors.broadcast(x)
        return x

    def sum(self, x: Tensor) -> Tensor:
        """Of every rank's partial result, maybe in place. All ranks get the same bits."""
        if self._ordered:
            return functools.reduce(Tensor.add_, self._gather(x))
        if self._tensors is not None:
            self._tensors.all_reduce(x)
        return x

    def look_up(self, table: Tensor, first: int, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows of a table of which this rank holds those from `first` on."""
        if self.size == 1:
            return table.index_select(0, ids).to(dtype)
        nearest = (ids - first).clamp(0, len(table) - 1)
        rows = table.index_select(0, nearest).to(dtype)
        return self.sum(rows.masked_fill_((nearest != ids - first)[:, None], 0))

    def join(self, x: Tensor, columns: int) -> Tensor:
        """The ranks' columns side by side. All have equally many, but the last may have fewer."""
        if self.size == 1:
            return x
        each = -(-columns // self.size)
        *parts, last = self._gather(F.pad(x, (0, each - x.shape[1])))
        return torch.cat([*parts, last[:, : columns - each * len(parts)]], dim=1)

    def _gather(self, x: Tensor) -> list[Tensor]:
        if self._tensors is None:
            return [x.clone() for _ in range(self.size)]
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._tensors.all_gather(x, parts)
        return parts


SINGLE = Ranks()
