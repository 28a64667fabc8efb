"""Image embeddings, whole and half made. The scheduler decides what is made and what is dropped."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from vlserve.messages import Encode
from vlserve.models.tower import Encoding, Tower
from vlserve.types import Grid, Pixels


class Work(NamedTuple):
    encode: Encode
    pixels: Pixels
    grid: Grid


class Embeddings:
    def __init__(self, tower: Tower, pass_tokens: int) -> None:
        """Images share a pass of the tower while they have `pass_tokens` tokens at most."""
        self._tower = tower
        self._pass_tokens = pass_tokens
        self._paused: dict[str, Encoding] = {}
        self._whole: dict[str, Tensor] = {}

    def __getitem__(self, digest: str) -> Tensor:
        """[1 + DeepStack levels, tokens, hidden]."""
        return self._whole[digest]

    def evict(self, digest: str) -> None:
        self._paused.pop(digest, None)
        self._whole.pop(digest, None)

    def encode(self, works: Iterable[Work]) -> None:
        """Layers work in place, so an image whose layer raises is dropped."""
        together: list[Work] = []
        room = 0
        for work in works:
            whole = (work.encode.start, work.encode.stop) == (0, len(self._tower.layers))
            if together and not (whole and work.grid.tokens <= room):
                self._run(together)
                together = []
            room = (room if together else self._pass_tokens * whole) - work.grid.tokens
            together.append(work)
        if together:
            self._run(together)

    def _run(self, works: list[Work]) -> None:
        """Bring images to the same stage, from their pixels unless one is half made."""
        tower, parts = self._tower, []
        for encode, pixels, grid in works:
            if encode.start == 0:
                self.evict(encode.digest)
            paused = self._paused.pop(encode.digest, None)
            parts.append(paused or tower.begin(pixels, grid))
        encoding = tower.join(parts)
        while encoding.stage < works[0].encode.stop:
            tower.advance(encoding)
            tower.kernels.tick()
        for work, part in zip(works, tower.split(encoding), strict=True):
            if part.stage == len(tower.layers):
                self._whole[work.encode.digest] = tower.finish(part)
            else:
                self._paused[work.encode.digest] = part
