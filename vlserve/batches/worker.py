"""Takes each unfinished batch in the store to a final status."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from vlserve.batches import results
from vlserve.batches.disk import DISK_ERRORS, is_full, off_loop, storage_error
from vlserve.batches.dispatch import Dispatcher
from vlserve.batches.identity import Identity
from vlserve.batches.reader import Line, Unreadable, line_limit, read_lines, survey
from vlserve.batches.records import Job, Problem, Status, result_file_ids
from vlserve.batches.store import Claim, Store
from vlserve.batches.trouble import KeepsBreaking
from vlserve.config import Settings
from vlserve.serving.service import internal_error

log = logging.getLogger(__name__)

# Only for what other servers do and for expiry: this server's own changes wake the worker.
POLL_SECONDS = 2.0
SWEEP_SECONDS = 600.0
ROOM_SECONDS = 30.0  # between the tries of a batch that has found no room for its results
MAX_RUNNING = 8
MAX_ENDING = 4  # further places, so that a cancelled or expired batch never waits for a long one
EXPIRED_PER_COMMIT = 1000

Ending = tuple[Status, list[Problem]]


class Worker:
    def __init__(
        self, store: Store, dispatcher: Dispatcher, model: Identity, settings: Settings
    ) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self.model = model
        self._max_lines = settings.max_batch_lines
        self._max_line_bytes = line_limit(settings)
        self._owned: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._without_room: dict[str, float] = {}  # when each is tried again
        self._surveying = asyncio.Lock()  # a long line takes several times its size in memory
        self._wake = asyncio.Event()
        self._stopping = asyncio.Event()
        # For the routes to show: why a batch is paused, or trouble that cannot be written down.
        self.stuck: dict[str, Problem] = {}
        self._task = asyncio.create_task(self._watch())

    def wake(self) -> None:
        self._wake.set()

    def room_made(self) -> None:
        self._without_room.clear()
        self.wake()

    async def stop(self) -> None:
        """Saves what has been answered. The rest is left for the next start."""
        self._stopping.set()
        self.wake()
        await self._task
        for _, interrupt in self._owned.values():
            interrupt.set()
        await asyncio.gather(*(task for task, _ in self._owned.values()))

    async def _watch(self) -> None:
        next_sweep = 0.0
        complaint = None
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                for job in await off_loop(self._store.unfinished):
                    await self._attend(job)
                if time.monotonic() >= next_sweep:
                    next_sweep = time.monotonic() + SWEEP_SECONDS
                    await off_loop(self._store.tidy)
                complaint = None
            except Exception as error:
                if complaint != (complaint := str(error)):
                    log.error("The batch store cannot be read: %s", complaint)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), POLL_SECONDS)

    async def _attend(self, job: Job) -> None:
        batch = job.batch
        over = batch.status == "cancelling" or self._store.now() >= batch.expires_at
        if batch.id in self._owned:
            if over:
                self._owned[batch.id][1].set()
            return
        if not over and time.monotonic() < self._without_room.get(batch.id, 0):
            return
        self._without_room.pop(batch.id, None)
        foreign = job.fingerprint != self.model.fingerprint and not over
        if len(self._owned) >= MAX_RUNNING + over * MAX_ENDING or (foreign and batch.errors):
            return
        try:
            claim = await off_loop(self._store.claim, batch.id)
            if claim is not None and foreign:
                await self._leave_waiting(job, claim)
            elif claim is not None:
                interrupt = asyncio.Event()
                task = asyncio.create_task(self._own(claim, interrupt, batch.expires_at))
                self._owned[batch.id] = task, interrupt
            self.stuck.pop(batch.id, None)
        except DISK_ERRORS as error:
            self._note_stuck(batch.id, error)

    async def _leave_waiting(self, job: Job, claim: Claim) -> None:
        message = (
            f"The batch was created for {job.batch.model}, and a server with other weights "
            f"({self.model.name}) does not run it. It waits for its own model until it expires."
        )
        try:
            await off_loop(self._store.explain, claim, Problem("model_mismatch", message))
        finally:
            claim.close()
        log.warning("%s: %s", job.batch.id, message)

    async def _own(self, claim: Claim, interrupt: asyncio.Event, expires_at: int) -> None:
        try:
            ending: Ending | None = None
            try:
                ending = await self._run(claim, interrupt)
            except Exception as error:
                problem = _problem(error)
                if is_full(error) and self._store.now() < expires_at:
                    problem = Problem(problem.code, f"The batch is paused. {problem.message}")
                    self.stuck[claim.batch_id] = problem
                    self._without_room[claim.batch_id] = time.monotonic() + ROOM_SECONDS
                else:
                    ending = "failed", [problem]
                expected = isinstance(error, (Unreadable, KeepsBreaking, *DISK_ERRORS))
                log.error("%s: %s", claim.batch_id, problem.message, exc_info=not expected)
            if ending is not None:
                await self._finish(claim, ending)
        finally:
            claim.close()
            del self._owned[claim.batch_id]
            self.wake()

    async def _run(self, claim: Claim, interrupt: asyncio.Event) -> Ending | None:
        """How the batch ends, or None if the server stops first."""
        store = self._store
        job = await off_loop(store.job, claim.batch_id)
        if job.batch.status == "cancelling":
            return "cancelled", []
        if job.batch.errors:
            job = await off_loop(store.explain, claim, None)
        if job.batch.status == "validating":
            path, limit = store.path(job.batch.input_file_id), self._max_line_bytes
            async with self._surveying:
                found = await off_loop(survey, path, limit, job.batch.endpoint, self._max_lines)
            if found.problems:
                return "failed", found.problems
            job = await off_loop(store.begin, claim, found.total)

        if job.fingerprint == self.model.fingerprint and store.now() < job.batch.expires_at:
            log.info("%s: running, %s", claim.batch_id, _progress(job))
            lines, save = self._unanswered(job, claim), partial(store.record, claim)
            endpoint, paused = job.batch.endpoint, partial(self._note_pause, claim.batch_id)
            await self._dispatcher.run(lines, endpoint, claim.batch_id, save, interrupt, paused)
            job = await off_loop(store.job, claim.batch_id)

        counts = job.batch.request_counts
        if job.batch.status == "cancelling":
            return "cancelled", []
        # Past the deadline, failed lines may be those that an interrupted expiry wrote.
        if store.now() >= job.batch.expires_at and counts.completed < counts.total:
            await off_loop(self._expire, job, claim)
            return "expired", []
        if counts.completed + counts.failed == counts.total:
            for file in (claim.output, claim.errors):
                await off_loop(file.check)
            return "completed", []
        if interrupt.is_set():
            return None
        raise Unreadable(Problem("file_damaged", "The input file has changed on the disk."))

    def _unanswered(self, job: Job, claim: Claim) -> Iterator[Line]:
        """Lazy, so all of it runs in the thread that asks for the lines."""
        batch = job.batch
        done = {
            entry.id for file in (claim.output, claim.errors) for entry in results.scan(file.path)
        }
        if "" in done or len(done) != batch.request_counts.completed + batch.request_counts.failed:
            raise Unreadable(
                Problem("file_damaged", "The results so far have changed on the disk.")
            )
        path = self._store.path(batch.input_file_id)
        for line in read_lines(path, self._max_line_bytes):
            if not done or results.result_id(batch.id, line) not in done:
                yield line

    def _expire(self, job: Job, claim: Claim) -> None:
        rest = (results.expired(claim.batch_id, line) for line in self._unanswered(job, claim))
        while group := list(itertools.islice(rest, EXPIRED_PER_COMMIT)):
            self._store.record(claim, group)

    async def _finish(self, claim: Claim, ending: Ending) -> None:
        while True:
            try:
                batch = await off_loop(self._store.finish, claim, *ending)
                break
            except DISK_ERRORS as error:
                self._note_stuck(claim.batch_id, error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), POLL_SECONDS)
                return
        self.stuck.pop(batch.id, None)
        counts = batch.request_counts
        log.info(
            "%s: %s, %d answered, %d failed",
            batch.id,
            batch.status,
            counts.completed,
            counts.failed,
        )
        claim.close()
        with suppress(*DISK_ERRORS):  # the next sweep tries again
            await off_loop(self._store.sweep, [batch.input_file_id, *result_file_ids(batch.id)])

    def _note_pause(self, batch_id: str, cause: Problem | None) -> None:
        if cause is None:
            self.stuck.pop(batch_id, None)
        else:
            self.stuck[batch_id] = cause

    def _note_stuck(self, batch_id: str, error: Exception) -> None:
        if batch_id not in self.stuck:
            log.error("%s: %s", batch_id, storage_error(error).message)
        self.stuck[batch_id] = _problem(error)


def _progress(job: Job) -> str:
    counts = job.batch.request_counts
    return f"{counts.completed + counts.failed} of {counts.total} lines done"


def _problem(error: Exception) -> Problem:
    if isinstance(error, Unreadable | KeepsBreaking):
        return error.problem
    if isinstance(error, FileNotFoundError):
        return Problem("file_missing", "One of the batch's files is gone from the server's disk.")
    shown = storage_error(error) if isinstance(error, DISK_ERRORS) else internal_error()
    return Problem(shown.code, shown.message)
