"""Puts uploaded files in the place of their ids, so that backends and captures need no store."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any, BinaryIO

from vlserve.errors import ApiError, invalid
from vlserve.multimodal import formats
from vlserve.multimodal.allowance import files_too_large
from vlserve.prompt.conversation import FILE_TYPES, content_parts
from vlserve.serving.request import Chat, Json, Request
from vlserve.supervisor.admission import Admission

OpenFile = Callable[[str], Awaitable[BinaryIO]]  # by id; raises `ApiError`
_COPIES = 3  # of a file's size: its base64, and its bytes once that is decoded


class Uploads:
    def __init__(self, admission: Admission, max_bytes: int) -> None:
        self.open_file: OpenFile | None = None  # None where there is no Files API
        self._admission, self._max_bytes = admission, max_bytes

    @asynccontextmanager
    async def attached(self, request: Request) -> AsyncIterator[None]:
        """The files count towards overload until the block ends."""
        with ExitStack() as held:
            if self.open_file and isinstance(chat := request.input, Chat):
                urls = await self._read(chat, self.open_file, request.background, held)
                if urls:
                    chat.messages = _with_data(chat.messages, urls)
                    stored = _with_data(request.body["messages"], urls)
                    request.body = request.body | {"messages": stored}
                    request.nbytes += sum(map(len, urls.values()))
            yield

    async def _read(
        self, chat: Chat, open_file: OpenFile, background: bool, held: ExitStack
    ) -> dict[str, str]:
        """A data URL for each id."""
        urls: dict[str, str] = {}
        left = self._max_bytes
        for param, file_id in _mentions(chat.messages):
            try:
                file = await open_file(file_id)
            except ApiError as error:
                if error.status != 404:
                    raise
                raise invalid(f"{param}: {error.message}", param, "invalid_file") from None
            with file:
                # Each mention counts: it is a copy in a body that is stored or forwarded.
                left -= (size := os.fstat(file.fileno()).st_size)
                if left < 0:
                    raise files_too_large(self._max_bytes, param)
                held.enter_context(self._admission.hold_more(_COPIES * size, background))
                if file_id not in urls:
                    urls[file_id] = await asyncio.to_thread(_data_url, file)
        return urls


def _mentions(messages: list[Json]) -> Iterator[tuple[str, str]]:
    for i, message in enumerate(messages):
        for j, part in enumerate(content_parts(message)):
            if file_id := _file_id(part):
                yield f"messages[{i}].content[{j}].file.file_id", file_id


def _file_fields(part: Any) -> Json:
    """They are inside `file`, or beside `type`. The backend refuses a part that is malformed."""
    if not isinstance(part, dict):
        return {}
    fields = part.get("file") or (part if part.get("type") in FILE_TYPES else None)
    return fields if isinstance(fields, dict) else {}


def _file_id(part: Any) -> str | None:
    fields = _file_fields(part)
    file_id = None if fields.get("file_data") else fields.get("file_id")
    return file_id if isinstance(file_id, str) else None


def _with_data(messages: list[Json], urls: dict[str, str]) -> list[Json]:
    def filled(part: Any) -> Any:
        if not (file_id := _file_id(part)):
            return part
        fields = _file_fields(part) | {"file_data": urls[file_id]}
        del fields["file_id"]
        return part | {"file": fields} if part.get("file") else fields

    return [
        message | {"content": list(map(filled, parts))}
        if (parts := content_parts(message))
        else message
        for message in messages
    ]


def _data_url(file: BinaryIO) -> str:
    return formats.data_url(file.read())
