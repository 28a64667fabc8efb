"""Image embeddings, whole and half made. The scheduler decides what is made and what is dropped."""

from torch import Tensor

from vlserve.models.tower import Encoding, Tower
from vlserve.types import Grid, Pixels


class Embeddings:
    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._paused: dict[str, Encoding] = {}
        self._whole: dict[str, Tensor] = {}

    def __getitem__(self, digest: str) -> Tensor:
        """[1 + DeepStack levels, tokens, hidden]."""
        return self._whole[digest]

    def evict(self, digest: str) -> None:
        self._paused.pop(digest, None)
        self._whole.pop(digest, None)

    def encode(self, digest: str, pixels: Pixels, grid: Grid, start: int, stop: int) -> None:
        """Bring an image to stage `stop`, from its pixels if it is not half made.

        Layers work in place, so an image whose layer raises is dropped.
        """
        tower = self._tower
        if start == 0:
            self.evict(digest)
        encoding = self._paused.pop(digest, None) or tower.begin(pixels, grid)
        while encoding.stage < stop:
            tower.advance(encoding)
            tower.kernels.tick()
        if encoding.stage == len(tower.layers):
            self._whole[digest] = tower.finish(encoding)
        else:
            self._paused[digest] = encoding
