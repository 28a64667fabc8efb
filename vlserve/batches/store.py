"""Files and batches under the data folder: records in SQLite, contents in plain files.

Contents are synced before the record that counts them is committed. So after a crash the
records are true, and whatever they do not cover is thrown away.
"""

import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import msgspec

from vlserve.batches.database import Database
from vlserve.batches.disk import AppendFile, sync_folder
from vlserve.batches.quota import FILE_OVERHEAD, Quota
from vlserve.batches.records import (
    FINAL,
    Batch,
    File,
    Job,
    Problem,
    Problems,
    Status,
    result_file_ids,
)
from vlserve.batches.results import Result
from vlserve.errors import ApiError, invalid, queue_full

MAX_UNFINISHED = 10_000
# Of so many of the newest batches and files, a record stays after the end or the deletion.
REMEMBERED = 100_000
VISIBLE = "record IS NOT NULL AND (expires_at IS NULL OR expires_at > ?)"
VANISHED = Problem("file_missing", "The server's data folder was removed while the batch ran.")


class Claim(msgspec.Struct):
    """The sole right to run a batch: a lock on its output file."""

    batch_id: str
    output: AppendFile
    errors: AppendFile

    def close(self) -> None:
        self.errors.close()
        self.output.close()


class Store:
    """Safe to call from any thread, and from several servers at once. Every call blocks."""

    def __init__(
        self,
        data_folder: Path,
        max_bytes: int | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        folder = data_folder / "batches"
        self._contents = folder / "files"
        for path in (data_folder, folder, self._contents):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._db = Database(folder)
        self._quota = Quota(self._contents, max_bytes)
        self._clock = clock

    def close(self) -> None:
        self._db.close()

    def in_place(self) -> bool:
        return self._db.in_place() and self._contents.is_dir()

    def now(self) -> int:
        return int(self._clock())

    def path(self, file_id: str) -> Path:
        """For ids that the store made. A client's id goes through `file` first."""
        return self._contents / file_id

    def begin_upload(self) -> AppendFile:
        """A new file, named by its id. Its lock keeps `sweep` off it until it is closed."""

        def create() -> AppendFile:
            upload = AppendFile(self.path(f"file-{uuid.uuid4().hex}"))
            upload.lock()
            return upload

        self._quota.take(FILE_OVERHEAD, new_work=True)
        self._db.fill_reserve()
        return self._db.transact(create)

    def extend_upload(self, upload: AppendFile, data: bytes) -> None:
        self._quota.take(len(data), new_work=True)
        upload.append(data)

    def discard(self, file: AppendFile) -> None:
        """Removes contents whose lock the caller holds."""
        file.path.unlink(missing_ok=True)
        self._quota.release(file.size)

    def finish_upload(
        self, upload: AppendFile, filename: str, purpose: str, keep_seconds: int | None
    ) -> File:
        upload.sync()
        upload.check()
        sync_folder(self._contents)
        return self._db.transact(lambda: self._add_file(upload, filename, purpose, keep_seconds))

    def file(self, file_id: str, param: str = "file_id") -> File:
        sql = f"SELECT record FROM files WHERE id = ? AND {VISIBLE}"
        if not (rows := self._db.query(sql, file_id, self.now())):
            raise _not_found("file", file_id, param)
        return msgspec.json.decode(rows[0][0], type=File)

    def open_file(self, file_id: str) -> BinaryIO:
        try:
            return self.path(self.file(file_id).id).open("rb")
        except FileNotFoundError:
            raise _not_found("file", file_id, "file_id") from None

    def files(
        self, after: str | None, limit: int, purpose: str | None, ascending: bool
    ) -> list[File]:
        condition = f"{VISIBLE} AND purpose = coalesce(?, purpose)"
        records = self._page("files", after, limit, ascending, condition, self.now(), purpose)
        return [msgspec.json.decode(record, type=File) for record in records]

    def delete_file(self, file_id: str) -> None:
        """A batch that is reading the file keeps its contents until it ends."""

        def delete() -> None:
            self._db.query("UPDATE files SET record = NULL WHERE id = ?", self.file(file_id).id)

        self._db.transact(delete, urgent=True)
        self.sweep([file_id])

    def sweep(self, file_ids: Iterable[str] | None = None) -> None:
        """Removes contents that are deleted, expired, or left by an upload that was cut off."""

        def remove_unused() -> None:
            used: set[str] = set()
            for batch_id, input_id in self._db.query(
                "SELECT id, input_file_id FROM batches WHERE NOT finished"
            ):
                used.update((input_id, *result_file_ids(batch_id)))
            visible = f"SELECT 1 FROM files WHERE id = ? AND {VISIBLE}"
            for name in file_ids or [path.name for path in self._contents.glob("file-*")]:
                if name in used or self._db.query(visible, name, self.now()):
                    continue
                if self.path(name).is_file():
                    with AppendFile(self.path(name)) as unused:
                        if unused.lock():
                            self.discard(unused)

        self._db.transact(remove_unused)

    def tidy(self) -> None:
        """For now and then: it sweeps all files, and drops the oldest records of what is over."""

        def drop(table: str, over: str, *values: object) -> None:
            old = f"seq <= (SELECT max(seq) FROM {table}) - {REMEMBERED}"
            self._db.query(f"DELETE FROM {table} WHERE {old} AND {over}", *values)

        self.sweep()
        self._quota.forget()
        self._db.transact(lambda: drop("batches", "finished"))
        self._db.transact(lambda: drop("files", f"NOT ({VISIBLE})", self.now()))

    def add_batch(self, job: Job) -> None:
        def add() -> None:
            source = self.file(job.batch.input_file_id, "input_file_id")
            if source.purpose != "batch":
                message = f"The file's purpose is '{source.purpose}'. Upload it as 'batch'."
                raise invalid(message, "input_file_id")
            ((unfinished,),) = self._db.query("SELECT count(*) FROM batches WHERE NOT finished")
            if unfinished >= MAX_UNFINISHED:
                raise queue_full(f"{MAX_UNFINISHED:,} batches that have not ended")
            sql = "INSERT INTO batches (id, input_file_id, record) VALUES (?, ?, ?)"
            self._db.query(sql, job.batch.id, source.id, _text(job))
            self._db.raise_version(job.version)

        self._quota.take(len(result_file_ids(job.batch.id)) * FILE_OVERHEAD, new_work=True)
        self._db.fill_reserve()
        self._db.transact(add)

    def job(self, batch_id: str) -> Job:
        if not (rows := self._db.query("SELECT record FROM batches WHERE id = ?", batch_id)):
            raise _not_found("batch", batch_id, "batch_id")
        return msgspec.json.decode(rows[0][0], type=Job)

    def batches(self, after: str | None, limit: int) -> list[Batch]:
        records = self._page("batches", after, limit, False, "1")
        return [msgspec.json.decode(record, type=Job).batch for record in records]

    def unfinished(self) -> list[Job]:
        rows = self._db.query("SELECT record FROM batches WHERE NOT finished ORDER BY seq")
        return [msgspec.json.decode(record, type=Job) for (record,) in rows]

    def jobs(self) -> list[Job]:
        rows = self._db.query("SELECT record FROM batches ORDER BY seq")
        return [msgspec.json.decode(record, type=Job) for (record,) in rows]

    def adopt(self, jobs: Iterable[Job]) -> None:
        """Takes the batches of a store that vanished. Their files are gone, so none can go on."""

        def add() -> None:
            for job in jobs:
                batch = job.batch
                if batch.status not in FINAL:
                    batch.status, batch.failed_at = "failed", self.now()
                    batch.errors = Problems([VANISHED])
                sql = (
                    "INSERT OR IGNORE INTO batches (id, input_file_id, finished, record) "
                    "VALUES (?, ?, 1, ?)"
                )
                self._db.query(sql, batch.id, batch.input_file_id, _text(job))
                self._db.raise_version(job.version)

        self._db.transact(add)

    def cancel(self, batch_id: str) -> Batch:
        def change(job: Job) -> None:
            batch = job.batch
            if batch.status in ("validating", "in_progress"):
                batch.status, batch.cancelling_at = "cancelling", self.now()
            elif batch.status not in ("cancelling", "cancelled"):
                raise invalid(f"The batch has already ended as '{batch.status}'.", "batch_id")

        return self._update(batch_id, change, urgent=True).batch

    def claim(self, batch_id: str) -> Claim | None:
        """None if the batch has ended or has an owner."""

        def take() -> Claim | None:
            job = self.job(batch_id)
            if job.batch.status in FINAL:
                return None
            with ExitStack() as opened:
                output, errors = (
                    opened.enter_context(AppendFile(self.path(file_id)))
                    for file_id in result_file_ids(batch_id)
                )
                if not output.lock():
                    return None
                output.cut(job.output_bytes)
                errors.cut(job.error_bytes)
                sync_folder(self._contents)
                opened.pop_all()
            return Claim(batch_id, output, errors)

        return self._db.transact(take)

    def explain(self, claim: Claim, problem: Problem | None) -> Job:
        """Says why a batch is waiting, or that it no longer is."""

        def change(job: Job) -> None:
            job.batch.errors = Problems([problem]) if problem else None

        return self._update(claim.batch_id, change)

    def begin(self, claim: Claim, total: int) -> Job:
        def change(job: Job) -> None:
            job.batch.request_counts.total = total
            if job.batch.status == "validating":
                job.batch.status, job.batch.in_progress_at = "in_progress", self.now()

        return self._update(claim.batch_id, change)

    def record(self, claim: Claim, results: list[Result]) -> None:
        self._quota.take(sum(len(result.text) for result in results), new_work=False)
        for file, failed in ((claim.output, False), (claim.errors, True)):
            if text := b"".join(result.text for result in results if result.failed == failed):
                file.append(text)
                file.sync()
                file.check()

        def change(job: Job) -> None:
            job.output_bytes, job.error_bytes = claim.output.size, claim.errors.size
            for result in results:
                job.batch.request_counts.completed += not result.failed
                job.batch.request_counts.failed += result.failed
                job.batch.usage.add(result.usage)

        self._update(claim.batch_id, change)

    def finish(self, claim: Claim, status: Status, problems: list[Problem]) -> Batch:
        """Publishes the result files where they lie, so ending a batch takes next to no space."""

        def change(job: Job) -> None:
            batch = job.batch
            batch.status = "cancelled" if batch.status == "cancelling" else status
            setattr(batch, f"{batch.status}_at", self.now())
            batch.finalizing_at = batch.completed_at
            batch.errors = Problems(problems) if problems else None
            batch.output_file_id = publish(job, claim.output, job.output_bytes, "output")
            batch.error_file_id = publish(job, claim.errors, job.error_bytes, "error")

        def publish(job: Job, file: AppendFile, counted: int, kind: str) -> str | None:
            file.cut(counted)
            if not (file.size and file.path.exists()):
                return None
            name = f"{job.batch.id}_{kind}.jsonl"
            return self._add_file(file, name, "batch_output", job.keep_seconds).id

        return self._update(claim.batch_id, change, urgent=True).batch

    def _update(self, batch_id: str, change: Callable[[Job], None], urgent: bool = False) -> Job:
        def update() -> Job:
            job = self.job(batch_id)
            change(job)
            sql = "UPDATE batches SET record = ? WHERE id = ?"
            self._db.query(sql, _text(job), batch_id)
            if job.batch.status in FINAL:
                self._db.query("UPDATE batches SET finished = 1 WHERE id = ?", batch_id)
            return job

        return self._db.transact(update, urgent=urgent)

    def _add_file(
        self, contents: AppendFile, filename: str, purpose: str, keep_seconds: int | None
    ) -> File:
        now = self.now()
        file = File(
            id=contents.path.name,
            bytes=contents.size,
            created_at=now,
            expires_at=None if keep_seconds is None else now + keep_seconds,
            filename=filename,
            purpose=purpose,
        )
        sql = "INSERT INTO files (id, purpose, expires_at, record) VALUES (?, ?, ?, ?)"
        self._db.query(sql, file.id, purpose, file.expires_at, _text(file))
        return file

    def _page(
        self,
        table: str,
        after: str | None,
        limit: int,
        ascending: bool,
        where: str,
        *values: object,
    ) -> list[str]:
        beyond, order = (">", "ASC") if ascending else ("<", "DESC")
        if after is not None:
            if not (rows := self._db.query(f"SELECT seq FROM {table} WHERE id = ?", after)):
                raise invalid(f"'after' must be the id of one of the {table}.", "after")
            where, values = f"{where} AND seq {beyond} ?", (*values, rows[0][0])
        sql = f"SELECT record FROM {table} WHERE {where} ORDER BY seq {order} LIMIT ?"
        return [record for (record,) in self._db.query(sql, *values, limit)]


def _text(record: File | Job) -> str:
    return msgspec.json.encode(record).decode()


def _not_found(kind: str, name: str, param: str) -> ApiError:
    return ApiError(404, "not_found", f"No {kind} has the id {name[:80]!r}.", param)
