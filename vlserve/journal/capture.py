"""Record a server's requests (`--record`). Nothing that happens to the disk stops the serving."""

import asyncio
import contextlib
import itertools
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs
from prometheus_client import CollectorRegistry, Counter, Gauge

from vlserve.config import MIB, Settings
from vlserve.errors import ApiError, UsageError
from vlserve.journal import bodies
from vlserve.journal.manifest import server_manifest
from vlserve.journal.records import Choice, Incident, Outcome, Request, ToolCall
from vlserve.journal.segments import SegmentWriter, TooLarge
from vlserve.served import Served

logger = logging.getLogger(__name__)

# The longest that a request waits for the disk, and what may be queued for it.
WRITE_SECONDS = 5.0
MAX_QUEUED_BYTES = 512 * MIB
RETRY_SECONDS = 60.0

Write = Callable[[SegmentWriter], None]


class CaptureWriter:
    """Does nothing unless `settings.record` names a folder. Use it on the event loop."""

    def __init__(
        self, settings: Settings, checkpoint: Served, registry: CollectorRegistry | None = None
    ) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._segments: SegmentWriter | None = None
        self._writes: queue.SimpleQueue[tuple[Write, int, asyncio.Future[None]] | None]
        self._writes = queue.SimpleQueue()
        self._numbers = itertools.count(1)
        self._queued = 0
        self._stuck = False
        self._retry_at: float | None = None
        self._active = Gauge(
            "vlserve:capture_active", "1 while requests are being recorded.", registry=registry
        )
        self._dropped = Counter(
            "vlserve:capture_dropped_records", "Records that were not written.", registry=registry
        )

    async def start(self) -> None:
        settings = self._settings
        if not settings.record:
            return
        folder = Path(settings.record).expanduser()
        manifest = server_manifest(settings, self._checkpoint, {})
        segments = SegmentWriter(folder, manifest, settings.record_max_bytes)
        try:
            segments.open()
            self._active.set(1)
        except TooLarge:
            raise UsageError(f"--record-max-bytes is too small: try {MIB} or more") from None
        except (PermissionError, FileExistsError, NotADirectoryError, FileNotFoundError) as error:
            raise UsageError(f"cannot record into {folder}: {error.strerror}") from None
        except OSError as error:
            self._pause(str(error))
        self._segments = segments
        # A daemon, unlike an executor's thread: a disk that hangs must not keep the process alive.
        arguments = (segments, asyncio.get_running_loop())
        threading.Thread(target=self._work, args=arguments, name="capture", daemon=True).start()

    def engine_ready(self, details: dict[str, str]) -> None:
        """Add the device, back end and number format to the manifest."""
        if self._segments is not None:
            manifest = server_manifest(self._settings, self._checkpoint, details)
            self.enqueue(lambda segments: segments.describe(manifest), 0)

    def fault(self, incident: Incident) -> None:
        self.enqueue(lambda segments: segments.append(incident), 1000)

    def begin(self, request_id: str, endpoint: str, body: bytes) -> "Entry":
        """Note a request's arrival. Every entry must be ended."""
        if self._segments is None:
            return Entry(self, None, b"")
        key = f"{self._segments.name}-{next(self._numbers)}"
        return Entry(
            self, Request(key=key, id=request_id, endpoint=endpoint, time=time.time()), body
        )

    async def stop(self) -> None:
        await self.wait(self.enqueue(SegmentWriter.close, 0))
        self._segments = None
        self._writes.put(None)

    def enqueue(self, write: Write, nbytes: int) -> asyncio.Future[None] | None:
        """Writes run in order. The future is done when this one has run or failed."""
        if self._segments is None:
            return None
        if self._stuck or (self._queued and self._queued + nbytes > MAX_QUEUED_BYTES):
            self._dropped.inc()
            return None
        self._queued += nbytes
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._writes.put((write, nbytes, done))
        return done

    async def wait(self, done: asyncio.Future[None] | None) -> None:
        if done is None:
            return
        await asyncio.wait([done], timeout=WRITE_SECONDS)
        if not done.done() and not self._stuck:
            self._stuck = True
            self._active.set(0)
            logger.warning("Recording has stopped until the disk answers. Serving goes on.")

    def _work(self, segments: SegmentWriter, loop: asyncio.AbstractEventLoop) -> None:
        while (item := self._writes.get()) is not None:
            self._run(item[0], segments)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._finished, *item[1:])
            del item  # or an idle server would hold its last request

    def _run(self, write: Write, segments: SegmentWriter) -> None:
        if self._retry_at is not None and time.monotonic() < self._retry_at:
            self._dropped.inc()
            return
        try:
            write(segments)
        except TooLarge:
            self._dropped.inc()
            logger.warning("A request is larger than --record-max-bytes, and is not recorded.")
        except OSError as error:
            self._dropped.inc()
            self._pause(str(error))
        except Exception:
            self._dropped.inc()
            logger.exception("A request could not be recorded.")
        else:
            if self._retry_at is not None:
                logger.warning("Recording has resumed.")
            self._retry_at = None
            self._active.set(1)

    def _finished(self, nbytes: int, done: asyncio.Future[None]) -> None:
        self._queued -= nbytes
        self._stuck = False
        done.set_result(None)

    def _pause(self, reason: str) -> None:
        if self._retry_at is None:
            logger.warning(
                "Recording into %s has stopped: %s. Serving goes on.", self._settings.record, reason
            )
        self._retry_at = time.monotonic() + RETRY_SECONDS
        self._active.set(0)


class Entry:
    """One request on its way through the server."""

    def __init__(self, writer: CaptureWriter, request: Request | None, body: bytes) -> None:
        self._writer = writer
        self._request = request  # None when there is nothing more to record
        self._body: bytes | dict[str, Any] | None = body  # None once it is queued
        self._nbytes = len(body)
        self._arrival = time.monotonic()
        self._first_token: float | None = None
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)
        self._text: defaultdict[int, list[str]] = defaultdict(list)
        self._calls: defaultdict[int, dict[int, tuple[list[str], list[str]]]] = defaultdict(dict)
        self._reasons: dict[int, str | None] = {}

    def restate(self, endpoint: str, body: dict[str, Any], nbytes: int) -> None:
        """Record this form of the request, and not the one in which it came."""
        if self._request is not None:
            self._request = structs.replace(self._request, endpoint=endpoint)
            self._body, self._nbytes = body, nbytes

    async def admit(self, seed: int | None, media: Mapping[str, bytes]) -> None:
        """Put the request on disk, and start its answer anew. `seed` must repeat its draws."""
        for part in (self._tokens, self._text, self._calls, self._reasons):
            part.clear()
        await self._writer.wait(self._write_request(seed, media))

    def output(
        self, choice: int, token_ids: Sequence[int], text: str, finish_reason: str | None = None
    ) -> None:
        """More of an answer, as the client gets it with `return_token_ids`."""
        if self._request is None:
            return
        if self._first_token is None:
            self._first_token = self._elapsed()
        self._tokens[choice] += token_ids
        self._text[choice].append(text)
        self._reasons[choice] = finish_reason or self._reasons.get(choice)

    def tool_call(self, choice: int, index: int, name: str, arguments: str) -> None:
        """More of a call's name and arguments."""
        if self._request is not None:
            call = self._calls[choice].setdefault(index, ([], []))
            call[0].append(name)
            call[1].append(arguments)

    def end(
        self,
        error: ApiError | None = None,
        *,
        left: bool = False,
        prompt_tokens: int | None = None,
        cached_tokens: int | None = None,
        media: Mapping[str, bytes] | None = None,
    ) -> None:
        """Never waits, so it is safe in a cancelled task. Only the first call counts.

        `media` is what had been read for a request that was never admitted.
        """
        if self._request is None:
            return
        unread = self._body == b"" and (error is None or error.status != 400)
        self._write_request(None, dict(media or {}), "the body was not read" if unread else None)
        choices = tuple(
            Choice(
                text="".join(self._text[index]),
                token_ids=tuple(self._tokens[index]),
                tool_calls=tuple(ToolCall(*map("".join, c)) for c in self._calls[index].values()),
                finish_reason=self._reasons.get(index),
            )
            for index in range(max(self._tokens, default=-1) + 1)
        )
        tokens = sum(map(len, self._tokens.values()))
        outcome = Outcome(
            key=self._request.key,
            end="error" if error else "left" if left else "answered",
            status=error.status if error else None,
            code=error.code if error else None,
            message=bodies.scrub(error.message) if error else None,
            choices=choices,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            completion_tokens=tokens if choices else None,
            first_token=self._first_token,
            duration=self._elapsed(),
        )
        self._request = None
        self._writer.enqueue(lambda segments: segments.append(outcome), 1000 + 40 * tokens)

    def _write_request(
        self, seed: int | None, media: Mapping[str, bytes], incomplete: str | None = None
    ) -> asyncio.Future[None] | None:
        body, self._body = self._body, None
        if self._request is None or body is None:
            return None
        request = structs.replace(self._request, seed=seed, incomplete=incomplete)
        return self._writer.enqueue(
            lambda segments: segments.append(*bodies.split(request, body, media)),
            1000 + self._nbytes + sum(map(len, media.values())),
        )

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._arrival, 6)
