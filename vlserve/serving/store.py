"""Stored responses, each with the conversation that it ends, within bounds on size and age.

A file has three lines of JSON: its version, the response, and the messages in a chat's form.
"""

import asyncio
import contextlib
import logging
import os
import re
import time
from pathlib import Path

import msgspec

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.journal import files
from vlserve.serving.request import Json

log = logging.getLogger(__name__)

VERSION = 1
MAX_AGE_SECONDS = 7 * 24 * 3600.0
PRUNE_SECONDS = 3600.0
BLOCK_BYTES = 4096  # the least that a file takes
SPARE = 0.1  # of the limit, which each pruning frees so that the next is not soon

_ID = re.compile(r"resp_[0-9a-f]{32}")


class _Head(msgspec.Struct):
    version: int


class ResponseStore:
    """Several servers may share its folder. Nothing that happens to the disk fails an answer."""

    def __init__(self, settings: Settings) -> None:
        self.enabled = settings.max_stored_response_bytes > 0
        self._folder = settings.data_folder / "responses"
        self._limit = settings.max_stored_response_bytes
        self._longest = settings.max_request_bytes
        self._room = 0  # until the next pruning
        self._writing = asyncio.Lock()

    async def put(self, response: Json, messages: list[Json]) -> bool:
        """Whether it was kept."""
        try:
            async with self._writing:
                return await asyncio.to_thread(self._write, response, messages)
        except OSError as error:
            log.warning("A response cannot be stored in %s: %s.", self._folder, error.strerror)
            return False

    async def get(self, response_id: str) -> Json | None:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            (line,) = await asyncio.to_thread(self._read, response_id, 1)
            return msgspec.json.decode(line, type=Json)
        return None

    async def conversation(self, response_id: str) -> tuple[list[Json], int]:
        """Its messages, and their size in bytes."""
        try:
            _, line = await asyncio.to_thread(self._read, response_id, 2)
            self.check_size(len(line), "previous_response_id")
            return msgspec.json.decode(line, type=list[Json]), len(line)
        except (OSError, ValueError, msgspec.DecodeError):
            message = "The previous response is not stored here, or has expired."
            raise ApiError(
                400, "previous_response_not_found", message, "previous_response_id"
            ) from None

    def check_size(self, nbytes: int, param: str) -> None:
        if nbytes > self._longest:
            message = f"The conversation is over {self._longest} bytes (--max-request-bytes)."
            raise ApiError(413, "request_too_large", message, param)

    async def delete(self, response_id: str) -> bool:
        """Whether there was one."""
        try:
            await asyncio.to_thread(self._path(response_id).unlink)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def expire(self) -> None:
        """Runs until it is cancelled, so that an idle server forgets too."""
        while True:
            async with self._writing:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._prune, 0)
            await asyncio.sleep(PRUNE_SECONDS)

    def _path(self, response_id: str) -> Path:
        if not _ID.fullmatch(response_id):
            raise FileNotFoundError(response_id)
        return self._folder / f"{response_id}.jsonl"

    def _read(self, response_id: str, count: int) -> list[bytes]:
        with self._path(response_id).open("rb") as file:
            age = time.time() - os.fstat(file.fileno()).st_mtime
            version = msgspec.json.decode(file.readline(), type=_Head).version
            if age > MAX_AGE_SECONDS or version > VERSION:
                raise FileNotFoundError(response_id)
            return [file.readline() for _ in range(count)]

    def _write(self, response: Json, messages: list[Json]) -> bool:
        data = msgspec.json.Encoder().encode_lines([_Head(VERSION), response, messages])
        size = max(len(data), BLOCK_BYTES)
        if size > self._limit:
            return False
        files.make_folder(self._folder)
        if size > self._room:
            self._prune(size + int(SPARE * self._limit))
        self._room -= size
        files.write(self._path(response["id"]), data)
        return True

    def _prune(self, wanted: int) -> None:
        """Deletes what has expired, and then the oldest until there is this much room."""
        found = []
        for path in self._folder.glob("resp_*.jsonl*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime, max(status.st_size, BLOCK_BYTES), path))
        room = self._limit - sum(size for _, size, _ in found)
        for written, size, path in sorted(found):
            if room >= wanted and time.time() - written <= MAX_AGE_SECONDS:
                break
            path.unlink(missing_ok=True)
            room += size
        self._room = room
