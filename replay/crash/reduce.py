"""Find a least part of a list that still has some property."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def reduce(
    items: Sequence[T], accept: Callable[[list[T]], bool], max_pieces: float = math.inf
) -> list[T]:
    """Delta debugging: leave out halves, then quarters and so on, while `accept` agrees."""
    kept = list(range(len(items)))
    refused: set[tuple[int, ...]] = {()}
    size = max(1, -(-len(kept) // 2))
    while len(kept) > 1 and len(kept) / size <= max_pieces:
        before, start = len(kept), 0
        while start < len(kept):
            rest = kept[:start] + kept[start + size :]
            if tuple(rest) not in refused and accept([items[index] for index in rest]):
                kept = rest
            else:
                refused.add(tuple(rest))
                start += size
        if size == 1 and len(kept) == before:
            break
        size = max(1, min(-(-size // 2), len(kept) // 2))
    return [items[index] for index in kept]
