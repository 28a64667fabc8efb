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
from vlserve.errors import ApiError, UsageError, invalid
from vlserve.multimodal import jobs, limits, sources
from vlserve.multimodal.allowance import Allowance, TooLarge, Total
from vlserve.multimodal.fetch import Fetcher
from vlserve.multimodal.formats import image_format
from vlserve.multimodal.jobs import BadMedia, Header
from vlserve.multimodal.layout import Layout
from vlserve.multimodal.pool import Pool
from vlserve.prompt.conversation import Attachment
from vlserve.resources import usable_cores
from vlserve.types import Pixels

Item = TypeVar("Item")
Result = TypeVar("Result")
Spans = list[tuple[str, Pixels]]  # each span's digest and pixels

_AT_ONCE = 8  # one request's share of the workers' queue and of outgoing connections
_SMALL = 1 << 16  # less work than handing it to a thread


class File(Struct, frozen=True):
    data: bytes
    sha256: bytes


class Loader:
    def __init__(self, settings: Settings, on_fault: Callable[[str], object]) -> None:
        self.pool = Pool(min(max(usable_cores(), 2), 8), settings.watchdog_timeout, on_fault)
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
        self._headers: LRUCache[Hashable, Header] = LRUCache(limits.CACHED_HEADERS)
        self._spans = _span_cache(limits.CACHE_BYTES)
        # A batch of distinct pages would push out the images of live conversations.
        self._background_spans = _span_cache(limits.BACKGROUND_CACHE_BYTES)
        self._decoding: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    @contextmanager
    def allowance(self, background: bool) -> Iterator[Allowance]:
        allowance = Allowance(self._max_bytes, self._total, background)
        try:
            yield allowance
        finally:
            self._total.held -= allowance.held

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
                    message = f"the request's files pass the limit of {self._max_bytes:,} bytes"
                    raise ApiError(413, "request_too_large", message, owners[url].param) from None
            return File(data, (await off_loop(len(data), lambda: hashlib.sha256(data))).digest())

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

    async def headers(
        self, item: Attachment, files: list[File], allowance: Allowance
    ) -> list[Header]:
        """One for each file."""
        is_video = item.kind == "video" and not item.listed

        async def probe(file: File) -> Header:
            key = file.sha256, is_video
            if (header := self._headers.get(key)) is None:
                if not is_video:
                    image_format(file.data)
                job = jobs.ProbeVideo() if is_video else jobs.ProbeImage()
                reply, _ = await self.pool.run(job, file.data, self._seconds, allowance.background)
                assert isinstance(reply, Header)
                self._headers[key] = header = reply
            return header

        with blame(item):
            return await each(probe, files)

    async def spans(
        self, item: Attachment, files: list[File], layout: Layout, allowance: Allowance
    ) -> Spans:
        key = tuple(file.sha256 for file in files), item.listed, layout
        # Requests that bring the same image together wait for one decoding.
        async with self._decoding.setdefault((key, allowance.background), asyncio.Lock()):
            if (spans := self._spans.get(key) or self._background_spans.get(key)) is None:
                with blame(item):
                    pieces = await self._decode(item, files, layout, allowance.background)
                nbytes = sum(len(piece.data) for piece in pieces)
                spans = await off_loop(nbytes, lambda: _group(pieces, layout))
                cache = self._background_spans if allowance.background else self._spans
                with suppress(ValueError):  # larger than the whole cache
                    cache[key] = spans
                allowance.hold(nbytes)
            return spans

    async def _decode(
        self, item: Attachment, files: list[File], layout: Layout, background: bool
    ) -> list[Pixels]:
        async def decode_image(file: File) -> list[Pixels]:
            job = jobs.DecodeImage(layout.recipe)
            return (await self.pool.run(job, file.data, self._seconds, background))[1]

        if item.kind == "image":
            return await decode_image(files[0])
        if item.listed:
            frames = await each(decode_image, files)
            return [frames[index][0] for index in layout.frames]
        job = jobs.DecodeVideo(layout.recipe, layout.frames)
        seconds = self._seconds * limits.VIDEO_TIMEOUTS
        return (await self.pool.run(job, files[0].data, seconds, background))[1]


def _span_cache(nbytes: int) -> LRUCache[Hashable, Spans]:
    """A KiB a span stands for its key and the objects around it."""
    return LRUCache(nbytes, lambda spans: sum(len(pixels.data) + 1024 for _, pixels in spans))


def _group(pieces: list[Pixels], layout: Layout) -> Spans:
    """Shares tiles or frames among the layout's spans."""
    share = len(pieces) // layout.spans
    assert share * layout.spans == len(pieces) == (len(layout.frames) or layout.spans)
    height, width = pieces[0].height, pieces[0].width
    joined = [
        Pixels(share, height, width, b"".join(piece.data for piece in pieces[at : at + share]))
        for at in range(0, len(pieces), share)
    ]
    return [(pixels.digest(layout.grid), pixels) for pixels in joined]


@contextmanager
def blame(item: Attachment) -> Iterator[None]:
    try:
        yield
    except BadMedia as error:
        raise invalid(f"{item.param}: {error}", item.param, f"invalid_{item.kind}") from None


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
