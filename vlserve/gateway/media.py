"""Puts a chat's media in the one form that every engine reads rightly, or refuses them."""

import contextlib
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from typing import Any, cast

from cachetools import LRUCache

from vlserve.config import MIB, Settings
from vlserve.errors import ApiError, invalid
from vlserve.multimodal import formats, limits, sources
from vlserve.multimodal.allowance import Allowance
from vlserve.multimodal.attachment import Attachment, Kind
from vlserve.multimodal.jobs import Header
from vlserve.multimodal.loader import Loader, Visual
from vlserve.multimodal.options import Options
from vlserve.prompt.conversation import FRAME_LIST, content_parts, parse_part
from vlserve.serving.request import Json
from vlserve.tasks import each, in_thread_if

# A conversation sends its images again with every turn.
CACHE_BYTES = 32 * MIB
# Lossless pictures are larger than the files that they come from: this many times the body's limit.
MAX_GROWTH = 4

_HOLDERS = ("image_url", "image", "video_url", "video", "audio_url", "file")
_TYPES = (*_HOLDERS, "input_image", "input_file")
# The fields that say where a part's file is. The others are for the engine.
_SOURCE = {*_HOLDERS, "type", "url", "file_data", "file_url", "file_id", "pages", "dpi"}

Place = tuple[int, int]  # of a message, and of a part in it


class MediaScreen:
    def __init__(self, settings: Settings, on_fault: Callable[[str], object]) -> None:
        self._loader = Loader(settings, on_fault)
        self._max_bytes = MAX_GROWTH * settings.max_request_bytes
        # Empty for a file that goes on as it is.
        self._pictures: LRUCache[Hashable, bytes] = LRUCache(CACHE_BYTES, lambda p: len(p) + 256)

    def start(self) -> None:
        self._loader.pool.warm()

    async def close(self) -> None:
        await self._loader.pool.close()

    @contextlib.asynccontextmanager
    async def screened(
        self, body: Json, files: dict[str, bytes], background: bool
    ) -> AsyncIterator[Json]:
        """The body with each file in a data URL. They count towards overload until the end."""
        found = dict(_media_parts(body.get("messages")))
        if not found:
            yield body
            return
        with self._loader.reader.allowance(background) as allowance:
            yield _with_parts(body, await self._replacements(found, files, allowance))

    async def _replacements(
        self, found: dict[Place, Json], files: dict[str, bytes], allowance: Allowance
    ) -> dict[Place, list[Json]]:
        items = {at: _attachment(part, at) for at, part in found.items()}
        sounds = {at: items.pop(at) for at, part in found.items() if part.get("audio_url")}
        self._loader.check_counts(list(items.values()))
        opened = await self._loader.open_all(
            list(items.values()), files, allowance, check_plain=True
        )
        visuals = [(at, page) for at, pages in zip(items, opened, strict=True) for page in pages]
        urls = await each(lambda pair: self._url(pair[1], allowance), visuals)
        parts: dict[Place, list[Json]] = {at: [] for at in found}
        for (at, visual), url in zip(visuals, urls, strict=True):
            parts[at].append(_part(found[at], visual.item, url))
        for at, sound in sounds.items():  # fetched under our rules, but not decoded
            ((file,),) = await self._loader.reader.read([sound], files, allowance)
            parts[at].append(_part(found[at], sound, await _unless_inline(sound, file.data)))
        return parts

    async def _url(self, visual: Visual, allowance: Allowance) -> str | list[str]:
        item = visual.item
        if item.kind == "image":
            picture = await self._picture(visual, allowance)
            as_sent = picture is visual.files[0].data and formats.is_data_url(item.urls[0], picture)
            return item.urls[0] if as_sent else await _data_url(picture)
        if not item.listed:
            return await _unless_inline(item, visual.files[0].data)
        frames = [Visual(item, [file], Header(0, 0), 0) for file in visual.files]
        pictures = await each(lambda frame: self._picture(frame, allowance), frames)
        return [await _data_url(picture) for picture in pictures]

    async def _picture(self, visual: Visual, allowance: Allowance) -> bytes:
        file = visual.files[0]
        key = file.sha256, visual.page, visual.item.dpi
        if (changed := b"" if visual.plain else self._pictures.get(key)) is None:
            changed = (await self._loader.export(visual, allowance)).data
            with contextlib.suppress(ValueError):  # larger than the whole cache
                self._pictures[key] = changed
        allowance.hold(len(changed or file.data))
        if allowance.held > self._max_bytes:
            message = f"once converted, the images pass the limit of {self._max_bytes:,} bytes"
            raise ApiError(413, "request_too_large", message, visual.item.param)
        return changed or file.data


def _media_parts(messages: Any) -> Iterator[tuple[Place, Json]]:
    """What is malformed, or of a type that we do not know, is left to the engine."""
    count = 0
    for row, message in enumerate(messages if isinstance(messages, list) else ()):
        parts = content_parts(message)
        if (count := count + len(parts)) > limits.PARTS:
            raise invalid(f"There are more content parts than {limits.PARTS:,}.", "messages")
        for column, part in enumerate(parts):
            # With a `uuid` alone, a part names something in vLLM's cache.
            if isinstance(part, dict) and (
                any(map(part.get, _HOLDERS)) or (part.get("type") in _TYPES and "uuid" not in part)
            ):
                yield (row, column), part


def _attachment(part: Json, at: Place) -> Attachment:
    param = "messages[{}].content[{}]".format(*at)
    source = _source(part)
    if sound := source.get("audio_url"):
        url, param = sound.get("url") if isinstance(sound, dict) else sound, f"{param}.audio_url"
        if not isinstance(url, str):
            raise invalid(f"{param} needs a url", param)
        return Attachment(param, cast(Kind, "audio"), (url,), False, Options())
    item = parse_part(source, param)
    assert isinstance(item, Attachment)  # a text's fields were left out
    return item


def _source(holder: Json) -> Json:
    return {k: _source(v) if isinstance(v, dict) else v for k, v in holder.items() if k in _SOURCE}


def _part(given: Json, item: Attachment, url: str | list[str]) -> Json:
    field = f"{item.kind}_url"
    holder = next(filter(None, map(given.get, _HOLDERS)), None)
    outer, inner = (
        {k: v for k, v in fields.items() if k not in _SOURCE} if isinstance(fields, dict) else {}
        for fields in (given, holder)
    )
    if "detail" in outer:
        inner["detail"] = outer.pop("detail")
    if item.document:  # its pages are images with no name, and no one id
        outer, inner = (
            {k: v for k, v in fields.items() if k not in ("filename", "uuid")}
            for fields in (outer, inner)
        )
    if isinstance(url, list):
        url = FRAME_LIST + ",".join(frame.partition(",")[2] for frame in url)
    return {"type": field, field: {"url": url, **inner}, **outer}


def _with_parts(body: Json, parts: dict[Place, list[Json]]) -> Json:
    messages = list(body["messages"])
    for row in {row for row, _ in parts}:
        given = enumerate(content_parts(messages[row]))
        content = [new for column, part in given for new in parts.get((row, column), [part])]
        messages[row] = messages[row] | {"content": content}
    return body | {"messages": messages}


async def _data_url(data: bytes) -> str:
    return await in_thread_if(len(data) >= 4 * MIB, lambda: formats.data_url(data))


async def _unless_inline(item: Attachment, data: bytes) -> str:
    return item.urls[0] if sources.scheme(item.urls[0]) == "data" else await _data_url(data)
