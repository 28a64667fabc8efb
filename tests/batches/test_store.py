import errno
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.batches import CHAT, content, line, serving, stand_in_checkpoint
from vlserve.batches import worker
from vlserve.batches.database import Database
from vlserve.batches.disk import AppendFile
from vlserve.batches.identity import identify
from vlserve.batches.store import Store
from vlserve.config import Settings

SAMPLE = Path(__file__).parents[1] / "samples/batch-store-v1"
SAMPLE_TIME = 1_800_000_000


async def test_the_sample_store_opens_and_resumes(tmp_path):
    """It was left as by a crash: an answer appended and never counted, and half of another."""
    shutil.copytree(SAMPLE, tmp_path / "data/batches")
    async with serving(tmp_path, clock=lambda: SAMPLE_TIME + 60) as api:
        api.model.release.set()
        unfinished, finished = (await api.ok("GET", "/v1/batches"))["data"]
        assert content((await api.results(finished))["only"]) == "ONLY"
        batch = await api.wait(unfinished)
        answers = {key: content(result) for key, result in (await api.results(batch)).items()}
        assert answers == {"页-1": "页-1", "hold-3": "HOLD-3", "hold-4": "HOLD-4"}
        assert set(await api.results(batch, "error")) == {"no-body"}
        assert sorted(api.model.asked) == ["hold-3", "hold-4"]
    assert (batch["status"], batch["metadata"]) == ("completed", {"scan": "march"})
    assert batch["request_counts"] == {"total": 4, "completed": 3, "failed": 1}
    assert batch["usage"]["total_tokens"] == 15


async def test_the_second_sample_store_opens_and_resumes(tmp_path):
    shutil.copytree(SAMPLE.with_name("batch-store-v2"), tmp_path / "data/batches")
    async with serving(tmp_path, clock=lambda: SAMPLE_TIME + 60) as api:
        api.model.release.set()
        (batch,) = (await api.ok("GET", "/v1/batches"))["data"]
        answers = await api.results(await api.wait(batch))
    assert (batch["endpoint"], api.model.asked) == ("/v1/messages", ["hold"])
    assert {key: content(result) for key, result in answers.items()} == {"a": "A", "hold": "HOLD"}


@pytest.mark.parametrize(("endpoint", "version"), [(CHAT, 1), ("/v1/messages", 2)])
async def test_a_store_has_the_first_version_that_can_read_all_of_it(tmp_path, endpoint, version):
    async with serving(tmp_path) as api:
        for url in (endpoint, CHAT):
            await api.wait(await api.submit([line("a") | {"url": url}], endpoint=url))
    with closing(sqlite3.connect(tmp_path / "data/batches/store.sqlite3")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (version,)


async def test_a_newer_store_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "data/batches/store.sqlite3"
    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 3")
    before = path.read_bytes()
    async with serving(tmp_path) as api:
        response = await api.http.get("/v1/batches")
    assert response.status_code == 503
    assert "newer vlserve" in response.json()["error"]["message"]
    assert path.read_bytes() == before


async def test_a_folder_that_becomes_usable_is_used_without_a_restart(tmp_path):
    (tmp_path / "data").touch()
    async with serving(tmp_path) as api:
        assert "--data-dir" in (await api.http.get("/v1/files")).json()["error"]["message"]
        (tmp_path / "data").unlink()
        assert (await api.wait(await api.submit([line("a")])))["status"] == "completed"


async def test_only_the_owner_can_read_the_store(api, tmp_path):
    await api.wait_completed(await api.submit([line("a"), line("hold")]), 1)
    paths = [tmp_path / "data", *(tmp_path / "data").rglob("*")]
    assert len(paths) > 6
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_an_upload_is_swept_only_once_its_writer_is_gone(tmp_path):
    with closing(Store(tmp_path)) as store:
        with store.begin_upload() as upload:
            store.sweep()
            assert upload.path.exists()
        store.sweep()
        assert not upload.path.exists()


def test_a_model_is_known_by_its_weights_and_not_by_its_folder(tmp_path):
    checkpoint = stand_in_checkpoint(tmp_path)
    before = identify(Settings(), checkpoint).fingerprint
    checkpoint.folder = shutil.move(checkpoint.folder, tmp_path / "moved")
    assert identify(Settings(), checkpoint).fingerprint == before
    (tmp_path / "moved/model.safetensors").write_bytes(b"model-b" * 1000)
    assert identify(Settings(), checkpoint).fingerprint != before


def fill_database(monkeypatch, while_full):
    commit = Database._commit

    def commit_or_fail(database, work):
        def write():
            before = database._connection.total_changes
            value = work()
            if database._connection.total_changes > before and while_full(database):
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error
            return value

        return commit(database, write)

    monkeypatch.setattr(Database, "_commit", commit_or_fail)


@pytest.mark.parametrize("full_at", ["result file", "database"])
async def test_a_full_disk_pauses_the_batch_and_loses_no_line(api, monkeypatch, full_at):
    monkeypatch.setattr(worker, "ROOM_SECONDS", 0.1)
    batch = await api.wait_completed(await api.submit([line("a"), line("hold")]), 1)
    append = AppendFile.append

    def append_half(file, data):
        append(file, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        if full_at == "database":
            fill_database(full, lambda _: True)
        else:
            full.setattr(AppendFile, "append", append_half)
        api.model.release.set()
        batch = await api.wait(batch, lambda batch: batch["errors"])
        assert (batch["status"], batch["errors"]["data"][0]["code"]) == ("in_progress", "disk_full")
        assert batch["request_counts"] == {"total": 2, "completed": 1, "failed": 0}
        response = await api.http.post("/v1/files", files={"file": b"x"}, data={"purpose": "batch"})
        assert (response.status_code, response.json()["error"]["code"]) == (507, "disk_full")
    batch = await api.wait(batch)
    assert (batch["status"], batch["errors"]) == ("completed", None)
    assert set(await api.results(batch)) == {"a", "hold"}


async def test_a_batch_can_be_cancelled_on_a_full_disk(api, monkeypatch):
    batch = await api.wait_completed(await api.submit([line("a"), line("hold")]), 1)
    fill_database(monkeypatch, lambda _: (api.contents.parent / "reserve").exists())
    batch = await api.wait(await api.cancel(batch))
    assert batch["status"] == "cancelled" and set(await api.results(batch)) == {"a"}


async def test_a_batch_that_cannot_even_be_ended_says_so_and_ends_later(api, monkeypatch):
    batch = await api.wait_completed(await api.submit([line("a"), line("hold")]), 1)
    full = [True]
    fill_database(monkeypatch, lambda db: full and db.query("SELECT 1 FROM batches WHERE finished"))
    api.model.release.set()
    batch = await api.wait(batch, lambda batch: batch["errors"])
    assert (batch["status"], batch["errors"]["data"][0]["code"]) == ("in_progress", "disk_full")
    full.clear()
    assert (await api.wait(batch))["status"] == "completed"
