"""/v1/files and /v1/batches."""

import os
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Annotated, Any, BinaryIO, Literal

import msgspec
from litestar import Request, Router, delete, get, post
from litestar.params import FromPath, FromQuery, QueryParameter
from litestar.response import Stream
from msgspec import Meta, Struct

from vlserve.batches import upload
from vlserve.batches.disk import off_loop
from vlserve.batches.reader import ENDPOINTS
from vlserve.batches.records import DAY, KEEP_SECONDS, Batch, Endpoint, File, Job, Problems
from vlserve.batches.store import Store
from vlserve.batches.worker import Worker
from vlserve.errors import invalid
from vlserve.http.docs import BODY, FORM

# Gives the open store and its worker, and turns the disk's errors into the API's.
Opened = Callable[[], AbstractAsyncContextManager[tuple[Store, Worker]]]

PURPOSES = ("batch", "assistants", "fine-tune", "vision", "user_data", "evals")
MIN_KEEP_SECONDS = 3600
# Every connection may hold these, so they are small. The body has room for the longest metadata.
MAX_BODY_BYTES, CHUNK_BYTES = 128 << 10, 64 << 10
UPLOAD = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"enum": list(PURPOSES)},
        "expires_after[anchor]": {"enum": ["created_at"]},
        "expires_after[seconds]": {
            "type": "integer",
            "minimum": MIN_KEEP_SECONDS,
            "maximum": KEEP_SECONDS,
        },
    },
}


class ExpiresAfter(Struct):
    seconds: Annotated[int, Meta(ge=MIN_KEEP_SECONDS, le=KEEP_SECONDS)]
    anchor: Literal["created_at"] = "created_at"


Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class NewBatch(Struct):
    input_file_id: str
    endpoint: Endpoint
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


EXPECTED = {
    "input_file_id": "the id of an uploaded file",
    "endpoint": f"one of {', '.join(ENDPOINTS)}",
    "completion_window": "24h",
    "metadata": "at most 16 pairs of strings, keys up to 64 characters and values up to 512",
    "output_expires_after": f"anchor created_at, and {MIN_KEEP_SECONDS} to {KEEP_SECONDS} seconds",
}


def file_routes(opened: Opened, max_file_bytes: int) -> Router:
    @post(
        status_code=200,
        request_max_body_size=None,
        summary="Upload a file",
        description="The body is multipart/form-data.",
        opt={FORM: UPLOAD},
    )
    async def create_file(request: Request[Any, Any, Any]) -> File:
        async with opened() as (store, _):
            with await off_loop(store.begin_upload) as target:
                try:
                    kind = request.headers.get("content-type", "")
                    write = partial(store.extend_upload, target)
                    form = await upload.receive(kind, request.stream(), write, max_file_bytes)
                    described = _describe(form)
                except BaseException:
                    await off_loop(store.discard, target)
                    raise
                return await off_loop(store.finish_upload, target, *described)

    @get(summary="List files")
    async def list_files(
        after: FromQuery[str | None] = None,
        limit: Annotated[int, QueryParameter(ge=1, le=10_000)] = 10_000,
        order: FromQuery[Literal["asc", "desc"]] = "desc",
        purpose: FromQuery[str | None] = None,
    ) -> dict[str, Any]:
        async with opened() as (store, _):
            files = await off_loop(store.files, after or None, limit + 1, purpose, order == "asc")
        return _page(files, limit)

    @get("/{file_id:str}", summary="Describe a file")
    async def retrieve_file(file_id: FromPath[str]) -> File:
        async with opened() as (store, _):
            return await off_loop(store.file, file_id)

    @get("/{file_id:str}/content", summary="Download a file")
    async def file_content(file_id: FromPath[str]) -> Stream:
        async with opened() as (store, _):
            file = await off_loop(store.open_file, file_id)
        size = os.fstat(file.fileno()).st_size
        headers = {"content-length": str(size), "x-content-type-options": "nosniff"}
        return Stream(_chunks(file), media_type="application/octet-stream", headers=headers)

    @delete("/{file_id:str}", status_code=200, summary="Delete a file")
    async def delete_file(file_id: FromPath[str]) -> dict[str, Any]:
        async with opened() as (store, worker):
            await off_loop(store.delete_file, file_id)
            worker.room_made()
        return {"id": file_id, "object": "file", "deleted": True}

    handlers = [create_file, list_files, retrieve_file, file_content, delete_file]
    return Router("/v1/files", route_handlers=handlers, tags=["Files"])


def batch_routes(opened: Opened) -> Router:
    @post(
        status_code=200,
        request_max_body_size=MAX_BODY_BYTES,
        summary="Create a batch",
        opt={BODY: NewBatch},
    )
    async def create_batch(request: Request[Any, Any, Any]) -> Batch:
        new = _new_batch(await request.body())
        async with opened() as (store, worker):
            now = store.now()
            batch = Batch(
                id=f"batch_{uuid.uuid4().hex}",
                endpoint=new.endpoint,
                model=worker.model.name,
                input_file_id=new.input_file_id,
                created_at=now,
                expires_at=now + DAY,
                metadata=new.metadata,
            )
            keep = new.output_expires_after.seconds if new.output_expires_after else KEEP_SECONDS
            job = Job(batch=batch, fingerprint=worker.model.fingerprint, keep_seconds=keep)
            await off_loop(store.add_batch, job)
            worker.wake()
        return batch

    @get(summary="List batches")
    async def list_batches(
        after: FromQuery[str | None] = None,
        limit: Annotated[int, QueryParameter(ge=1, le=100)] = 20,
    ) -> dict[str, Any]:
        async with opened() as (store, worker):
            batches = await off_loop(store.batches, after or None, limit + 1)
        return _page([_with_trouble(batch, worker) for batch in batches], limit)

    @get("/{batch_id:str}", summary="Describe a batch")
    async def retrieve_batch(batch_id: FromPath[str]) -> Batch:
        async with opened() as (store, worker):
            return _with_trouble((await off_loop(store.job, batch_id)).batch, worker)

    @post("/{batch_id:str}/cancel", status_code=200, summary="Cancel a batch")
    async def cancel_batch(batch_id: FromPath[str]) -> Batch:
        async with opened() as (store, worker):
            batch = await off_loop(store.cancel, batch_id)
            worker.wake()
        return batch

    handlers = [create_batch, list_batches, retrieve_batch, cancel_batch]
    return Router("/v1/batches", route_handlers=handlers, tags=["Batches"])


def _describe(form: upload.Form) -> tuple[str, str, int | None]:
    """An upload's name, its purpose and how long it is kept."""
    if form.filename is None:
        raise invalid("The part 'file' is missing.", "file")
    purpose = form.text("purpose")
    if purpose not in PURPOSES:
        raise invalid(f"purpose must be one of {', '.join(PURPOSES)}.", "purpose")
    given = {key: form.text(f"expires_after[{key}]") for key in ("anchor", "seconds")}
    if not any(given.values()):
        return form.filename, purpose, KEEP_SECONDS if purpose == "batch" else None
    try:
        return form.filename, purpose, msgspec.convert(given, ExpiresAfter, strict=False).seconds
    except msgspec.ValidationError:
        message = f"expires_after must be {EXPECTED['output_expires_after']}."
        raise invalid(message, "expires_after") from None


def _new_batch(body: bytes) -> NewBatch:
    try:
        return msgspec.json.decode(body, type=NewBatch)
    except (ValueError, RecursionError) as error:
        for name, expected in EXPECTED.items():
            if f"`$.{name}" in str(error) or str(error).endswith(f"field `{name}`"):
                raise invalid(f"{name} must be {expected}.", name) from None
        raise invalid(f"The body must be a JSON object: {error}.") from None


def _with_trouble(batch: Batch, worker: Worker) -> Batch:
    if batch.id in worker.stuck and batch.errors is None:
        batch.errors = Problems([worker.stuck[batch.id]])
    return batch


def _page(items: Sequence[File | Batch], limit: int) -> dict[str, Any]:
    """`items` holds one more than the limit if there are more."""
    data = items[:limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0].id if data else None,
        "last_id": data[-1].id if data else None,
        "has_more": len(items) > limit,
    }


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while chunk := await off_loop(file.read, CHUNK_BYTES):
            yield chunk
