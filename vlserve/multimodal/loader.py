"""Has the workers turn attachments into headers and pixels, and caches the results."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec import Struct

from vlserve.config import Settings
from vlserve.errors import UsageError, invalid
from vlserve.multimodal import formats, jobs, limits
from vlserve.multimodal.allowance import Allowance
from vlserve.multimodal.attachment import Attachment
from vlserve.multimodal.jobs import BadMedia, Header, Pages, Picture, Piece, Source
from vlserve.multimodal.layout import Layout
from vlserve.multimodal.pool import Pool, worker_count
from vlserve.multimodal.reader import File, FileReader
from vlserve.tasks import each, in_thread_if
from vlserve.types import Pixels


class Visual(Struct, frozen=True):
    """One image or video of a prompt: an attachment, or one of its pages."""

    item: Attachment
    files: list[File]
    header: Header  # of a list of frames: the first one's size, and their count
    pixels: int  # as stored
    page: int | None = None  # of a PDF, or of a TIFF that has several
    plain: bool = False  # known to need no `export`

    @property
    def source(self) -> Source:
        return Source(self.item.dpi, self.files[0].sha256)


class Decoded(Struct, frozen=True):
    spans: list[tuple[str, Pixels]]  # with their digests
    text: str = ""  # a page's text layer

    @property
    def nbytes(self) -> int:
        """A KiB a span stands for its key and the objects around it."""
        return sum(len(pixels.data) + 1024 for _, pixels in self.spans) + len(self.text)


class Loader:
    def __init__(self, settings: Settings, on_fault: Callable[[str], object]) -> None:
        self._limits = _per_prompt(settings.limit_mm_per_prompt)
        self.pool = Pool(worker_count(), settings.watchdog_timeout, on_fault)
        self.reader = FileReader(settings)
        self._seconds = settings.media_timeout
        # Keys hold the file's hash and never its URL, whose content may change.
        self._headers: LRUCache[Hashable, Pages] = LRUCache(
            limits.CACHED_HEADERS, lambda pages: len(pages.headers)
        )
        self._spans = _decoded_cache(limits.CACHE_BYTES)
        # A batch of distinct pages would push out the images of live conversations.
        self._background_spans = _decoded_cache(limits.BACKGROUND_CACHE_BYTES)
        self._decoding: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def check_counts(self, items: list[Attachment]) -> None:
        """Before any file is read. `open_all` then counts the pages."""
        counts = dict.fromkeys(self._limits, 0)
        for item in items:
            counts[item.kind] += 1
            if counts[item.kind] > (limit := self._limits[item.kind]):
                raise invalid(
                    f"the request has more {item.kind}s than the limit of {limit} "
                    "(--limit-mm-per-prompt)",
                    item.param,
                )

    async def open_all(
        self,
        items: list[Attachment],
        files: dict[str, bytes],
        allowance: Allowance,
        param: str = "messages",
        check_plain: bool = False,
    ) -> list[list[Visual]]:
        """Each item's pages, within the limits of a request. `param` is the field with them all.

        `check_plain` also finds the JPEGs that need no `export`, which saves a trip to a worker.
        """
        # It reads pixels before they are counted, so it is only for requests that cannot be over.
        check_plain &= len(items) * limits.IMAGE_PIXELS <= limits.REQUEST_PIXELS
        read = await self.reader.read(items, files, allowance)
        pairs = zip(items, read, strict=True)
        opened = await each(lambda pair: self._open(*pair, allowance, check_plain), pairs)
        count, limit = 0, self._limits["image"]
        for item, pages in zip(items, opened, strict=True):
            count += len(pages) if item.kind == "image" else 0
            if count > limit:
                raise invalid(
                    f"{item.param}: page {pages[limit - count].page or 1} is past the limit of "
                    f'{limit} images and pages (--limit-mm-per-prompt); a file part takes "pages"',
                    item.param,
                )
        pixels = sum(visual.pixels for pages in opened for visual in pages)
        if pixels > limits.REQUEST_PIXELS:
            message = f"the images have {pixels:,} pixels; the limit is {limits.REQUEST_PIXELS:,}"
            raise invalid(message, param)
        return opened

    async def _open(
        self, item: Attachment, files: list[File], allowance: Allowance, check_plain: bool = False
    ) -> list[Visual]:
        """From the headers alone. A document gives one for each page that was asked for."""
        with item.named_in_errors():
            if item.listed:
                probed = await each(lambda file: self._probe(item, file, allowance), files)
                sizes = [pages.headers[1] for pages in probed]
                header = Header(sizes[0].width, sizes[0].height, len(sizes))
                return [Visual(item, files, header, sum(s.width * s.height for s in sizes))]
            media_type = formats.media_type(files[0].data)
            check_plain &= media_type == formats.JPEG
            pages = await self._probe(item, files[0], allowance, check_plain)
        paged = pages.count > 1 or media_type == formats.PDF
        return [
            Visual(item, files, size, size.width * size.height, n if paged else None, pages.plain)
            for n, size in pages.headers.items()
        ]

    async def _probe(
        self, item: Attachment, file: File, allowance: Allowance, check_plain: bool = False
    ) -> Pages:
        job: jobs.Job = jobs.ProbeVideo()
        if item.kind == "image" or item.listed:
            if formats.document_type(file.data) == formats.PDF and not item.document:
                raise BadMedia(
                    'the file is a PDF; send it as {"type": "file", "file": {"file_data": ...}}'
                )
            source = Source(item.dpi, file.sha256)
            job = jobs.ProbeImage(((1, 1),) if item.listed else item.pages, source, check_plain)
        if (pages := self._headers.get(key := (file.sha256, job))) is None:
            reply, _ = await self.pool.run(job, file.data, self._seconds, allowance.background)
            assert isinstance(reply, Header | Pages)
            pages = Pages(1, {1: reply}) if isinstance(reply, Header) else reply
            with suppress(ValueError):  # larger than the whole cache
                self._headers[key] = pages
        return pages

    async def export(self, visual: Visual, allowance: Allowance) -> Picture:
        """An image or a page, for another program to read. Empty if the file itself will do."""
        job = jobs.ExportImage(visual.page or 1, visual.source, echo=False)
        with visual.item.named_in_errors(visual.page):
            data = visual.files[0].data
            picture, _ = await self.pool.run(job, data, self._seconds, allowance.background)
        assert isinstance(picture, Picture)
        return picture

    async def decode(self, visual: Visual, layout: Layout, allowance: Allowance) -> Decoded:
        hashes = tuple(file.sha256 for file in visual.files)
        key = hashes, visual.item.listed, visual.page, visual.item.dpi, layout
        # Requests that bring the same image together wait for one decoding.
        async with self._decoding.setdefault((key, allowance.background), asyncio.Lock()):
            if (decoded := self._spans.get(key) or self._background_spans.get(key)) is None:
                decode = self._decode_image if visual.item.kind == "image" else self._decode_video
                with visual.item.named_in_errors(visual.page):
                    decoded = await decode(visual, layout, allowance.background)
                cache = self._background_spans if allowance.background else self._spans
                with suppress(ValueError):  # larger than the whole cache
                    cache[key] = decoded
                allowance.hold(decoded.nbytes)
            return decoded

    async def _decode_image(self, visual: Visual, layout: Layout, background: bool) -> Decoded:
        job = jobs.DecodeImage(layout.recipe, layout.grid, visual.page or 1, visual.source)
        done, pieces = await self.pool.run(job, visual.files[0].data, self._seconds, background)
        assert isinstance(done, jobs.Done) and len(pieces) == layout.spans
        return Decoded([(piece.digest, piece.pixels) for piece in pieces], done.text)

    async def _decode_video(self, visual: Visual, layout: Layout, background: bool) -> Decoded:
        async def decode_frame(file: File) -> Piece:
            job = jobs.DecodeImage(layout.recipe)
            return (await self.pool.run(job, file.data, self._seconds, background))[1][0]

        if visual.item.listed:
            listed = await each(decode_frame, visual.files)
            pieces = [listed[index] for index in layout.frames]
        else:
            job = jobs.DecodeVideo(layout.recipe, layout.frames)
            seconds = self._seconds * limits.VIDEO_TIMEOUTS
            _, pieces = await self.pool.run(job, visual.files[0].data, seconds, background)
        frames = [piece.pixels for piece in pieces]
        large = len(frames) * len(frames[0].data) >= 1 << 16
        return await in_thread_if(large, lambda: _group(frames, layout))


def _per_prompt(given: dict[str, int]) -> dict[str, int]:
    for kind, count in given.items():
        if count < 0 or (count and kind not in limits.PER_PROMPT):
            raise UsageError('--limit-mm-per-prompt takes counts, as in {"image": 8, "video": 1}')
    return limits.PER_PROMPT | given


def _decoded_cache(nbytes: int) -> LRUCache[Hashable, Decoded]:
    return LRUCache(nbytes, lambda decoded: decoded.nbytes)


def _group(frames: list[Pixels], layout: Layout) -> Decoded:
    """Shares frames among the layout's spans."""
    share = len(frames) // layout.spans
    assert share * layout.spans == len(frames) == len(layout.frames)
    height, width = frames[0].height, frames[0].width
    joined = [
        Pixels(share, height, width, b"".join(frame.data for frame in frames[at : at + share]))
        for at in range(0, len(frames), share)
    ]
    return Decoded([(pixels.digest(layout.grid), pixels) for pixels in joined])
