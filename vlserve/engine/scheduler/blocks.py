"""The pool of KV-cache blocks, which is also the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in use (it has owners), cached (it has only a key) or empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.owners = [0] * size
        # A stack, so that few distinct blocks are used and the rest of the memory stays untouched.
        self._empty = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._cached)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self.owners[block] += 1

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self.owners[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block for reuse. Only after the step that wrote it has succeeded."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def release(self, blocks: tuple[int, ...], *, forget: bool = False) -> None:
        """The tail goes first, so that a prefix outlives what follows it."""
        for block in reversed(blocks):
            if forget and block in self._keys:
                del self._by_key[self._keys.pop(block)]
            assert self.owners[block] > 0, "a cache block is released twice"
            self.owners[block] -= 1
            if self.owners[block] == 0:
                if block in self._keys:
                    self._cached[block] = None
                else:
                    self._empty.append(block)

    def check(self, tables: Iterable[tuple[int, ...]]) -> None:
        """Raise unless the pool agrees with these block tables, which are all that exist.

        It takes time for the blocks in use alone, so an idle engine pays nothing for a large cache.
        """
        owners = Counter(block for table in tables for block in table)
        if self.free + len(owners) != self.size or any(
            self.owners[block] != count or block in self._cached for block, count in owners.items()
        ):
            raise AssertionError("a cache block is leaked or owned twice")
