"""Turns an attachment's URLs into files, then into headers and pixels, remembering the results."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec import Struct

from vlserve.config import Settings
from vlserve.errors import UsageError, invalid
from vlserve.multimodal import formats, jobs, limits, sources
from vlserve.multimodal.allowance import Allowance, TooLarge, Total, files_too_large
from vlserve.multimodal.attachment import Attachment
from vlserve.multimodal.fetch import Fetcher
from vlserve.multimodal.jobs import BadMedia, Header, Pages, Picture, Piece, Source
from vlserve.multimodal.layout import Layout
from vlserve.multimodal.pool import Pool, worker_count
from vlserve.types import Pixels

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 8  # one request's share of the workers' queue and of outgoing connections
_SMALL = 1 << 16  # less work than handing it to a thread
_HASHING = 32  # bytes that are hashed for each of those


class File(Struct, frozen=True):
    data: bytes
    sha256: bytes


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
        self._fetcher = Fetcher(settings.allowed_media_domains, settings.media_timeout)
        self._seconds = settings.media_timeout
        self._max_bytes = settings.max_request_bytes
        self._total = Total(settings.max_queued_bytes)
        self._root = None
        if settings.allowed_local_media_path:
            self._root = Path(settings.allowed_local_media_path).expanduser().resolve()
            if not self._root.is_dir():
                raise UsageError(f"--allowed-local-media-path: {self._root} is not a folder")
        # Keys hold the file's hash and never its URL, whose content may change.
        self._headers: LRUCache[Hashable, Pages] = LRUCache(
            limits.CACHED_HEADERS, lambda pages: len(pages.headers)
        )
        self._spans = _decoded_cache(limits.CACHE_BYTES)
        # A batch of distinct pages would push out the images of live conversations.
        self._background_spans = _decoded_cache(limits.BACKGROUND_CACHE_BYTES)
        self._decoding: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    @contextmanager
    def allowance(self, background: bool) -> Iterator[Allowance]:
        allowance = Allowance(self._max_bytes, self._total, background)
        try:
            yield allowance
        finally:
            self._total.held -= allowance.held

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
        vet: bool = False,
    ) -> list[list[Visual]]:
        """Each item's pages, within the limits of a request. `param` is the field with them all.

        `vet` saves a plain JPEG its second trip to a worker, for `export`.
        """
        vet &= len(items) * limits.IMAGE_PIXELS <= limits.REQUEST_PIXELS  # which is checked later
        read = await self.read(items, files, allowance)
        pairs = zip(items, read, strict=True)
        opened = await each(lambda pair: self.open(*pair, allowance, vet), pairs)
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

    async def read(
        self, items: list[Attachment], files: dict[str, bytes], allowance: Allowance
    ) -> list[list[File]]:
        """Each item's files. They also go in `files` as they arrive, in case of a later refusal."""
        owners = {url: item for item in reversed(items) for url in item.urls}
        urls = list(dict.fromkeys(url for item in items for url in item.urls))

        async def read_one(url: str) -> File:
            with blame(owners[url]):
                try:
                    files[url] = data = await self._bytes(url, allowance)
                except TooLarge:
                    raise files_too_large(self._max_bytes, owners[url].param) from None
            hashed = await off_loop(len(data) // _HASHING, lambda: hashlib.sha256(data))
            return File(data, hashed.digest())

        by_url = dict(zip(urls, await each(read_one, urls), strict=True))
        return [[by_url[url] for url in item.urls] for item in items]

    async def _bytes(self, url: str, allowance: Allowance) -> bytes:
        scheme = sources.scheme(url)
        if scheme in ("", "data"):
            data = await sources.decode_inline(url)
        elif len(url) > limits.URL_CHARACTERS:
            raise BadMedia(f"the URL is longer than the limit of {limits.URL_CHARACTERS:,}")
        elif scheme in ("http", "https"):
            return await self._fetcher.fetch(url, allowance)
        elif scheme == "file":
            data = await asyncio.to_thread(sources.read_local, url, self._root, allowance.left)
        else:
            raise BadMedia(f"{scheme}: URLs are not supported; use data, http, https or file")
        allowance.take(len(data))
        return data

    async def open(
        self, item: Attachment, files: list[File], allowance: Allowance, vet: bool = False
    ) -> list[Visual]:
        """From the headers alone. A document gives one for each page that was asked for."""
        with blame(item):
            if item.listed:
                probed = await each(lambda file: self._probe(item, file, allowance), files)
                sizes = [pages.headers[1] for pages in probed]
                header = Header(sizes[0].width, sizes[0].height, len(sizes))
                return [Visual(item, files, header, sum(s.width * s.height for s in sizes))]
            media_type = formats.media_type(files[0].data)
            pages = await self._probe(item, files[0], allowance, vet and media_type == formats.JPEG)
        paged = pages.count > 1 or media_type == formats.PDF
        return [
            Visual(item, files, size, size.width * size.height, n if paged else None, pages.plain)
            for n, size in pages.headers.items()
        ]

    async def _probe(
        self, item: Attachment, file: File, allowance: Allowance, vet: bool = False
    ) -> Pages:
        job: jobs.Job = jobs.ProbeVideo()
        if item.kind == "image" or item.listed:
            if formats.document_type(file.data) == formats.PDF and not item.document:
                raise BadMedia(
                    'the file is a PDF; send it as {"type": "file", "file": {"file_data": ...}}'
                )
            source = Source(item.dpi, file.sha256)
            job = jobs.ProbeImage(((1, 1),) if item.listed else item.pages, source, vet)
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
        with blame(visual.item, visual.page):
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
                with blame(visual.item, visual.page):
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
        return await off_loop(len(frames) * len(frames[0].data), lambda: _group(frames, layout))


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


@contextmanager
def blame(item: Attachment, page: int | None = None) -> Iterator[None]:
    try:
        yield
    except BadMedia as error:
        place = f"{item.param}: page {page}" if page else item.param
        code = "invalid_file" if item.document else f"invalid_{item.kind}"
        raise invalid(f"{place}: {error}", item.param, code) from None


async def off_loop(size: int, work: Callable[[], Result]) -> Result:
    return work() if size < _SMALL else await asyncio.to_thread(work)


async def each(work: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result]:
    """Results in order, a few in progress at a time. The first failure stops the rest."""
    queue = list(enumerate(items))
    if len(queue) == 1:
        return [await work(queue[0][1])]
    results: dict[int, Result] = {}
    remaining = iter(queue)

    async def drain() -> None:
        for index, item in remaining:
            results[index] = await work(item)
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(drain()) for _ in queue[:_AT_ONCE]]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [results[index] for index in range(len(queue))]
