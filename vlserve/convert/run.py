"""A conversion is a batch with a line for each page."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from vlserve.batches.dispatch import Complete, Dispatcher
from vlserve.batches.offline import INTERRUPTED, RESUME, local_service, stop_at_signals
from vlserve.batches.progress import progress
from vlserve.batches.reader import Line
from vlserve.batches.results import Result
from vlserve.checkpoint import checkpoint_for
from vlserve.config import Settings
from vlserve.convert import sources
from vlserve.convert.output import Document, Output
from vlserve.convert.reader import Reader
from vlserve.convert.remote import Remote
from vlserve.convert.sources import Input
from vlserve.convert.tasks import Task, task_for, to_markdown
from vlserve.errors import UsageError, invalid
from vlserve.gateway.address import Address
from vlserve.logs import counted
from vlserve.multimodal.jobs import BadMedia
from vlserve.serving.request import Json
from vlserve.spec import VisionSpec
from vlserve.tasks import each

log = logging.getLogger(__name__)

REMOTE_PAGES = 32  # in flight at another server, whose capacity is unknown


class Conversion:
    def __init__(self, settings: Settings, task: Task, output: Output) -> None:
        self.documents: list[Document] = []
        self.unreadable: dict[Path, str] = {}
        self.reader = Reader(settings, task)
        self._task, self._output = task, output

    @property
    def waiting(self) -> int:
        return sum(len(document.waiting) for document in self.documents)

    async def open(self, found: list[Input]) -> None:
        """Names are given in the order of `found`, so that each run gives the same ones."""

        async def survey(source: Input) -> tuple[str, int] | None:
            try:
                content = await asyncio.to_thread(_sha256, source.path)
                return content, await self.reader.count(source.path)
            except (BadMedia, OSError) as error:
                self.unreadable[source.path] = getattr(error, "strerror", None) or str(error)
                log.error("%s: %s.", source.path, self.unreadable[source.path])
                return None

        for source, surveyed in zip(found, await each(survey, found), strict=True):
            if surveyed is not None:
                self.documents.append(self._output.open(source, *surveyed))

    def completing(self, complete: Complete) -> Complete:
        """Wraps `complete`, to render each line's page when its turn comes."""

        async def read(_: str, body: bytes, request_id: str, /, *, background: bool) -> Json:
            document, page = self._page(msgspec.json.decode(body)["image_url"])
            try:
                return await self.reader.read(document.source, page, complete, request_id)
            except BadMedia as error:
                raise invalid(str(error)) from None

        return read

    async def run(self, dispatcher: Dispatcher, stop: asyncio.Event) -> None:
        total = sum(document.pages for document in self.documents)
        waiting, began = self.waiting, time.monotonic()
        with progress("pages", total, total - waiting) as advance:

            def save(group: list[Result]) -> None:
                advance(len(group), sum(not self._save(result) for result in group))

            await dispatcher.run(self._lines(), "/v1/chat/completions", "", save, stop)
        read, seconds = waiting - self.waiting, time.monotonic() - began
        pace = 60 * read / seconds
        log.info("Read %s in %.0f s: %.1f a minute.", counted(read, "page"), seconds, pace)

    def _lines(self) -> Iterator[Line]:
        """A line's body only names its page. The key `image_url` reserves an image's memory."""
        waiting = (
            f"{i}:{page}" for i, d in enumerate(self.documents) for page in sorted(d.waiting)
        )
        for number, name in enumerate(waiting):
            yield Line(number, name, None, None, msgspec.json.encode({"image_url": name}))

    def _page(self, name: str) -> tuple[Document, int]:
        index, page = map(int, name.split(":"))
        return self.documents[index], page

    def _save(self, result: Result) -> bool:
        """Whether the page is whole."""
        line = msgspec.json.decode(result.text)
        (document, page), body = self._page(line["custom_id"]), line["response"]["body"]
        failure = body["error"]["message"] if result.failed else body["flaw"]
        try:
            markdown = to_markdown(body.get("text", ""), self._task)
        except Exception as error:  # a model can write any markup, and the parser raise anything
            markdown, failure = "", failure or f"its markup cannot be read ({error!r:.200})"
        if failure:
            log.error("%s, page %d: %s", document.source, page, failure)
        document.add(page, markdown, failure)
        return not failure

    def report(self) -> Json:
        """As `--json` prints it."""
        listed: list[Json] = [
            {"input": str(path), "output": None, "status": "failed", "error": error}
            for path, error in self.unreadable.items()
        ]
        for document in self.documents:
            ended = "incomplete" if document.failures else "converted"
            listed.append(
                {
                    "input": str(document.source),
                    "output": None if document.waiting else str(document.path),
                    "status": "unfinished" if document.waiting else ended,
                    "pages": document.pages,
                    "failed_pages": dict(sorted(document.failures.items())),
                }
            )
        return {"documents": listed}


async def convert(
    inputs: Sequence[Path],
    out: Path,
    settings: Settings,
    *,
    model: str | None,
    server: Address | None,
    concurrency: int | None,
    **chosen: Any,
) -> tuple[int, Json]:
    """The exit status and the report. `chosen` has fields of the `Task`."""
    found, others = sources.find(inputs, out)
    if others:
        log.info("Passing over %s: only PDFs and images are read.", counted(others, "file"))
    stop = asyncio.Event()
    async with AsyncExitStack() as stack:
        remote = Remote(server, settings.request_timeout, stop) if server else None
        if remote:
            stack.push_async_callback(remote.close)
            model = await remote.model(model)
        settings = structs.replace(settings, model=model or settings.model)
        task = task_for(settings.model, **chosen)
        # A higher `max_tokens` mends pages that were cut off, and changes no whole one.
        method = settings.model, settings.revision, task.prompt, float(task.dpi)
        conversion = Conversion(settings, task, stack.enter_context(closing(Output(out, method))))
        stack.push_async_callback(conversion.reader.close)
        await conversion.open(found)
        if conversion.waiting:
            pages = counted(conversion.waiting, "page")
            log.info("Reading %s with %s: %r", pages, settings.model, task.prompt)
            complete: Complete
            if remote:
                complete, vision, concurrency = remote.complete, None, concurrency or REMOTE_PAGES
            else:
                complete, vision = await stack.enter_async_context(_engine(settings, stop))
            dispatcher = Dispatcher(settings, conversion.completing(complete), vision, concurrency)
            stop_at_signals(stop)
            await conversion.run(dispatcher, stop)
        if remote and remote.failure:
            raise UsageError(f"{remote.failure} Finished pages are saved. {RESUME}")
    return _status(conversion, out), conversion.report()


@asynccontextmanager
async def _engine(
    settings: Settings, stop: asyncio.Event
) -> AsyncIterator[tuple[Complete, VisionSpec]]:
    checkpoint = checkpoint_for(settings)
    if checkpoint.vision is None:
        raise UsageError(f"{settings.model} takes no images.")
    async with local_service(settings, checkpoint, stop) as service:
        yield service.complete, checkpoint.vision


def _status(conversion: Conversion, out: Path) -> int:
    if conversion.waiting:
        log.info("Stopped with %s to read. %s", counted(conversion.waiting, "page"), RESUME)
        return INTERRUPTED
    incomplete = sum(bool(document.failures) for document in conversion.documents)
    counts = len(conversion.documents) - incomplete, incomplete, len(conversion.unreadable)
    log.info("Documents in %s: %d converted, %d incomplete, %d unreadable.", out, *counts)
    return 1 if incomplete or conversion.unreadable else 0


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
