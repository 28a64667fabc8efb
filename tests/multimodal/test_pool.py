import asyncio
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from PIL import Image

from tests.support.media import encode, noise
from vlserve.errors import ApiError
from vlserve.multimodal import jobs
from vlserve.multimodal.jobs import BadMedia, Header, Recipe
from vlserve.multimodal.pool import Pool, _Worker

DATA = encode(noise())
# Minutes of honest work, in little memory.
ENDLESS = jobs.DecodeImage(Recipe(sizes=((900, 900), (901, 901)) * 20_000, resample=1))


@pytest.fixture
def faults():
    return []


@pytest.fixture
async def pool(faults):
    before = set(psutil.Process().children())
    pool = Pool(2, 60, faults.append)
    pool.workers = lambda: list(set(psutil.Process().children()) - before)
    yield pool
    await pool.close()
    assert not pool.workers()


async def probe(pool, background=False):
    assert (await pool.run(jobs.ProbeImage(), DATA, 60, background))[0].headers == {
        1: Header(60, 40)
    }


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


async def at_work(worker):
    """Half a second of CPU time after it has loaded Pillow, it is past its start."""
    await until(lambda: any("_imaging" in region.path for region in worker.memory_maps()))
    used = worker.cpu_times().user
    await until(lambda: worker.cpu_times().user > used + 0.5)


async def test_a_refused_file_or_a_terminals_signal_costs_no_worker(pool, faults):
    await probe(pool)
    [worker] = pool.workers()
    worker.send_signal(signal.SIGINT)
    with pytest.raises(BadMedia, match="not an image"):
        await pool.run(jobs.ProbeImage(), b"hello", 60)
    await probe(pool)
    assert (pool.workers(), faults) == ([worker], [])


@pytest.mark.parametrize(
    ("sent", "kind"),
    [(signal.SIGKILL, "media_worker_died"), (signal.SIGSTOP, "media_worker_stuck")],
)
async def test_an_innocent_job_outlives_its_worker(pool, faults, sent, kind):
    await probe(pool)
    [worker] = pool.workers()
    worker.send_signal(sent)
    usual, pool._patience = pool._patience, 1

    def on_fault(fault):
        faults.append(fault)
        pool._patience = usual  # for the next worker, which is sound

    pool._on_fault = on_fault
    await probe(pool)
    assert faults == [kind] and not worker.is_running()


async def test_a_job_that_kills_two_workers_fails_alone(pool, faults):
    await probe(pool)
    [first] = pool.workers()
    guilty = asyncio.create_task(pool.run(ENDLESS, DATA, 60))
    await at_work(first)
    first.kill()
    [second] = await until(lambda: [worker for worker in pool.workers() if worker != first])
    await at_work(second)
    innocent = asyncio.create_task(probe(pool))
    await until(lambda: len(pool.workers()) == 2)
    second.kill()
    with pytest.raises(BadMedia, match="crashed"):
        await guilty
    await innocent
    assert faults == ["media_worker_died"] * 2


async def test_a_worker_that_cannot_start_is_not_blamed_on_the_file(pool, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(ApiError) as caught:
        await probe(pool)
    assert caught.value.status == 503


async def test_a_job_past_its_time_is_killed(pool, faults, monkeypatch):
    await probe(pool)
    # With so short a limit, a worker that waits a second for a core would pass for a stuck one.
    monkeypatch.setattr(_Worker, "cpu_seconds", lambda _: time.monotonic())
    with pytest.raises(BadMedia, match=r"limit of 1\.5 s"):
        await pool.run(ENDLESS, DATA, 1.5)
    assert faults == ["media_timeout"] and not pool.workers()


async def test_a_pause_of_all_processes_is_no_fault(pool, faults):
    await probe(pool)
    [worker] = pool.workers()
    worker.suspend()
    job = asyncio.create_task(pool.run(jobs.ProbeImage(), DATA, 3))
    await asyncio.sleep(0.01)
    time.sleep(3.1)  # this process too
    await asyncio.sleep(0.01)
    worker.resume()
    assert (await job)[0].count == 1 and not faults


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="only Linux enforces the limit")
async def test_a_job_past_the_memory_limit_is_refused(pool):
    job = jobs.DecodeImage(Recipe(sizes=((30_000, 30_000),), resample=Image.Resampling.NEAREST))
    with pytest.raises(BadMedia, match="limit of 3072 MiB"):
        await pool.run(job, DATA, 60)
    await probe(pool)


async def test_cancelled_work_stops_and_background_work_leaves_a_worker_free(pool, faults):
    tasks = [asyncio.create_task(pool.run(ENDLESS, DATA, 60, background=True)) for _ in range(3)]
    [busy] = await until(pool.workers)
    await probe(pool)
    for task in tasks:
        task.cancel()
    await until(lambda: not busy.is_running())
    await probe(pool, background=True)
    assert len(pool.workers()) == 1 and not faults
