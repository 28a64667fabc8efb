"""Takes a multipart upload straight into the store, holding none of it back in memory."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import multipart  # type: ignore[import-untyped]
from msgspec import Struct

from vlserve.batches.disk import off_loop
from vlserve.errors import ApiError, invalid

MAX_PARTS = 16
MAX_FIELD_BYTES = 1024


class Form(Struct):
    filename: str | None = None
    fields: dict[str, bytes] = {}

    def text(self, name: str) -> str | None:
        return self.fields[name].decode(errors="replace") if name in self.fields else None


async def receive(
    content_type: str, chunks: AsyncIterator[bytes], write: Callable[[bytes], None], max_bytes: int
) -> Form:
    """Gives the part named `file` to `write`, which may block, and returns the rest."""
    form = Form()
    name = ""
    size = 0
    async for event in _events(content_type, chunks):
        if isinstance(event, multipart.MultipartSegment):
            name = event.name
            if name == "file":
                if form.filename is not None:
                    raise invalid("Upload one file at a time.", "file")
                form.filename = event.filename or "upload"
        elif event and name == "file":
            size += len(event)
            if size > max_bytes:
                message = f"A file holds at most {max_bytes:,} bytes (--max-file-bytes)."
                raise ApiError(413, "request_too_large", message, "file")
            await off_loop(write, event)
        elif event:
            form.fields[name] = form.fields.get(name, b"") + event
            if len(form.fields[name]) > MAX_FIELD_BYTES:
                raise invalid("This field is too long. The file goes in the part 'file'.", name)
    return form


async def _events(content_type: str, chunks: AsyncIterator[bytes]) -> AsyncIterator[Any]:
    kind, options = multipart.parse_options_header(content_type)
    if kind != "multipart/form-data" or not options.get("boundary"):
        raise invalid("Send multipart/form-data, with the parts 'file' and 'purpose'.")
    try:
        with multipart.PushMultipartParser(
            options["boundary"], max_segment_count=MAX_PARTS
        ) as parser:
            async for chunk in chunks:
                for event in parser.parse(chunk):
                    yield event
    except multipart.MultipartError as error:
        raise invalid(f"The multipart body cannot be read: {error}.") from None
