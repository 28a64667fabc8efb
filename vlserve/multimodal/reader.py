"""Reads the files that attachments name, within a request's allowance of bytes."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from vlserve.config import MIB, Settings
from vlserve.errors import UsageError
from vlserve.multimodal import limits, sources
from vlserve.multimodal.allowance import Allowance, TooLarge, Total, files_too_large
from vlserve.multimodal.attachment import Attachment
from vlserve.multimodal.fetch import Fetcher
from vlserve.multimodal.jobs import BadMedia
from vlserve.tasks import each, in_thread_if


class File(Struct, frozen=True):
    data: bytes
    sha256: bytes


class FileReader:
    def __init__(self, settings: Settings) -> None:
        self._fetcher = Fetcher(settings.allowed_media_domains, settings.media_timeout)
        self._max_bytes = settings.max_request_bytes
        self._total = Total(settings.max_queued_bytes)
        self._root = None
        if settings.allowed_local_media_path:
            self._root = Path(settings.allowed_local_media_path).expanduser().resolve()
            if not self._root.is_dir():
                raise UsageError(f"--allowed-local-media-path: {self._root} is not a folder")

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
            with owners[url].named_in_errors():
                try:
                    files[url] = data = await self._bytes(url, allowance)
                except TooLarge:
                    raise files_too_large(self._max_bytes, owners[url].param) from None
            hashed = await in_thread_if(len(data) >= 2 * MIB, lambda: hashlib.sha256(data))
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
