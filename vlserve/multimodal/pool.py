"""Worker processes that run one job at a time, and are killed when it goes wrong."""

import asyncio
import logging
import os
import socket
import subprocess
from collections.abc import Callable
from contextlib import nullcontext, suppress

import msgspec
import psutil

from vlserve.channel import AsyncChannel
from vlserve.children import start_child
from vlserve.errors import unavailable
from vlserve.multimodal import jobs
from vlserve.multimodal.jobs import BadMedia, Job, Piece, Reply
from vlserve.multimodal.timeout import running_timeout
from vlserve.resources import usable_cores

log = logging.getLogger(__name__)

_GRACE = 0.25  # for a cancelled job to finish in: about what a new worker costs
_FROZEN = 5.0  # a worker waits for nothing, so this long without CPU time means that it is stuck
_CHECKS = 8  # of a worker's CPU time, in that period
_LONGEST_REPLY = 1 << 30

Answer = tuple[jobs.Final, list[Piece]]


class _Fault(Exception):
    def __init__(self, kind: str, worker: "_Worker") -> None:
        self.kind = kind
        self.began = worker.ready  # if not, the worker never saw the file


class _Worker:
    def __init__(self) -> None:
        self.ready = False
        self._holds: jobs.Source | None = None  # the file that it keeps open
        ours, theirs = socket.socketpair()
        self._channel = AsyncChannel[Reply](ours, Reply, _LONGEST_REPLY)
        # Decoders parse hostile files, so they get no keys or tokens from the environment.
        environment = {k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LD_"))}
        with theirs:
            self.process = start_child(
                "vlserve.multimodal.worker",
                [theirs.fileno()],
                env=environment | {"OPENBLAS_NUM_THREADS": "1"},
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def exchange(self, job: Job, data: bytes) -> Answer:
        pieces: list[Piece] = []
        source, held, self._holds = jobs.kept_open(job), self._holds, None
        if source and source == held:
            data = b""
        try:
            if not self.ready:
                await self._channel.receive()
                self.ready = True
            await self._channel.send(job, data)
            while isinstance(reply := await self._channel.receive(), Piece):
                pieces.append(reply)
            self._holds = None if isinstance(reply, jobs.Refused) else source
            return reply, pieces
        except (OSError, msgspec.DecodeError):
            raise _Fault("media_worker_died", self) from None

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            times = psutil.Process(self.process.pid).cpu_times()
            return times.user + times.system
        return 0.0

    async def kill(self) -> None:
        self.process.kill()
        self._channel.socket.close()
        await asyncio.to_thread(self.process.wait)


def worker_count() -> int:
    return min(max(usable_cores(), 2), 8)


class Pool:
    """Workers start when they are first needed, up to `size`."""

    def __init__(self, size: int, patience: float, on_fault: Callable[[str], object]) -> None:
        self._slots = asyncio.Semaphore(size)
        self._background = asyncio.Semaphore(max(1, size - 1))
        self._patience = min(patience, _FROZEN)
        self._on_fault = on_fault
        self._idle: list[_Worker] = []
        self._running: set[asyncio.Task[Answer]] = set()
        self._closed = False

    def warm(self) -> None:
        """Starts one worker, without waiting for it."""
        self._idle.append(_Worker())

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        while self._idle:
            await self._idle.pop().kill()

    async def run(self, job: Job, data: bytes, seconds: float, background: bool = False) -> Answer:
        """A job whose worker dies or freezes is tried once more: the file may not be the cause."""
        guilty = True
        for _ in range(2):
            try:
                async with self._background if background else nullcontext():
                    reply, pieces = await self._submit(job, data, seconds)
            except _Fault as fault:
                if fault.kind == "media_timeout" and fault.began:
                    raise BadMedia(
                        f"decoding took longer than the limit of {seconds:g} s"
                    ) from None
                guilty = guilty and fault.began
                continue
            if isinstance(reply, jobs.Refused):
                raise BadMedia(reply.reason)
            return reply, pieces
        if not guilty:
            raise unavailable("no image worker could be started")
        raise BadMedia("the file crashed or froze the decoder twice")

    async def _submit(self, job: Job, data: bytes, seconds: float) -> Answer:
        await self._slots.acquire()
        task = asyncio.create_task(self._attempt(job, data, seconds))
        self._running.add(task)
        task.add_done_callback(self._finished)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_GRACE, task.cancel)
            raise
        if task.cancelled():
            raise unavailable("the server is stopping")
        return task.result()

    def _finished(self, task: asyncio.Task[Answer]) -> None:
        self._running.discard(task)
        self._slots.release()
        if not task.cancelled():
            task.exception()  # nobody awaits a cancelled request's job

    async def _attempt(self, job: Job, data: bytes, seconds: float) -> Answer:
        worker = await self._take()
        exchange = asyncio.create_task(worker.exchange(job, data))
        try:
            answer = await self._watch(worker, exchange, seconds)
        except BaseException as error:
            worker.process.kill()
            exchange.cancel()
            await asyncio.gather(exchange, return_exceptions=True)
            await worker.kill()
            if isinstance(error, _Fault):
                self._report(error.kind, worker)
                # Whatever froze or killed this one may have done the same to its neighbours.
                while error.kind != "media_timeout" and self._idle:
                    await self._idle.pop().kill()
            raise
        self._idle.append(worker)
        return answer

    async def _take(self) -> _Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.process.poll() is None:
                return worker
            await worker.kill()
            self._report("media_worker_died", worker)
        if self._closed:
            raise unavailable("the server is stopping")
        try:
            return _Worker()
        except OSError as error:
            raise unavailable(f"cannot start an image worker: {error}") from error

    async def _watch(self, worker: _Worker, work: asyncio.Task[Answer], seconds: float) -> Answer:
        """Time is counted in checks of the worker, so a pause of all processes is no fault."""
        used, idle = None, 0
        period = min(self._patience, seconds / 2) / _CHECKS
        try:
            async with running_timeout(seconds):
                while not (await asyncio.wait([work], timeout=period))[0]:
                    cpu = worker.cpu_seconds()
                    used, idle = cpu, idle + 1 if cpu == used else 0
                    if idle > _CHECKS:
                        raise _Fault("media_worker_stuck", worker)
        except TimeoutError:
            raise _Fault("media_timeout", worker) from None
        return work.result()

    def _report(self, kind: str, worker: _Worker) -> None:
        process = worker.process
        log.warning("fault %s: image worker %d, status %s", kind, process.pid, process.returncode)
        self._on_fault(kind)
