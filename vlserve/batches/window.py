"""The bound on lines that have been read and not yet saved, of all batches together."""

import asyncio
import re
from collections.abc import Iterator

from msgspec import Struct

from vlserve.batches.disk import off_loop
from vlserve.batches.reader import Line
from vlserve.config import MIB
from vlserve.spec import VisionSpec

BODY_COPIES = 3  # as sent, as parsed, and as decoded from base64
PIXEL_COPIES = 2  # the front end's and the engine's
FIRST_IMAGE_BYTES = 32 * MIB
FORGETTING = 0.8
MEDIA_PART = re.compile(rb'(?:_url|"source|"file_data|"file_id)"\s*:')


class Place(Struct, frozen=True):
    line: Line
    images: int
    weight: int  # the memory that the line is expected to take


class Window:
    """A file's size says little of its pixels, so those are learnt from the answers' usage."""

    def __init__(self, max_lines: int, max_bytes: int, vision: VisionSpec | None) -> None:
        self._max_lines = max_lines
        self._max_bytes = max_bytes
        side = vision.patch_size * vision.merge_size if vision else 0
        self._token_bytes = PIXEL_COPIES * 3 * side * side
        self._image_bytes = FIRST_IMAGE_BYTES
        self._lines = 0
        self._bytes = 0
        self._freed = asyncio.Event()
        self._turn = asyncio.Lock()  # first come, first served: batches take turns line by line

    async def take(self, lines: Iterator[Line]) -> Place | None:
        """Reads a line once there is room, so the byte bound is passed by one line at most."""
        async with self._turn:
            while self._lines >= self._max_lines or self._bytes >= self._max_bytes:
                self._freed.clear()
                await self._freed.wait()
            place = await off_loop(self._weigh_next, lines)
            if place is not None:
                self._lines += 1
                self._bytes += place.weight
            return place

    def release(self, place: Place, prompt_tokens: int = 0) -> None:
        if place.images and prompt_tokens:
            seen = prompt_tokens * self._token_bytes // place.images
            self._image_bytes = max(seen, int(FORGETTING * self._image_bytes))
        self._lines -= 1
        self._bytes -= place.weight
        self._freed.set()

    def _weigh_next(self, lines: Iterator[Line]) -> Place | None:
        line = next(lines, None)
        if line is None:
            return None
        images = len(MEDIA_PART.findall(line.body))
        return Place(line, images, BODY_COPIES * len(line.body) + images * self._image_bytes)
