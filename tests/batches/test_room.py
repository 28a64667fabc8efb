"""The bounds on what the store holds, and a batch that finds no room for its results."""

import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.batches import CHAT, line, serving
from vlserve.batches import quota, store

MIB = 1 << 20


async def upload_status(api, size):
    files = {"file": b"x" * size}
    response = await api.http.post("/v1/files", files=files, data={"purpose": "batch"})
    assert response.status_code == 200 or response.json()["error"]["code"] == "storage_full"
    return response.status_code


async def test_empty_files_and_batches_count_too_and_a_restart_forgets_nothing(tmp_path):
    async with serving(tmp_path, max_stored_file_bytes=10 * quota.FILE_OVERHEAD) as api:
        file = await api.upload(b"")
        assert [await upload_status(api, 0) for _ in range(9)] == [200] * 8 + [413]
    async with serving(tmp_path, max_stored_file_bytes=10 * quota.FILE_OVERHEAD) as api:
        assert await upload_status(api, 0) == 413
        body = {"input_file_id": file["id"], "endpoint": CHAT}
        assert (await api.http.post("/v1/batches", json=body)).status_code == 413


async def test_with_no_limit_given_files_leave_a_part_of_the_disk_free(api, monkeypatch):
    def disk_usage(folder):
        return SimpleNamespace(free=10 * MIB - sum(p.stat().st_size for p in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    assert [await upload_status(api, MIB) for _ in range(10)] == [200] * 8 + [413] * 2
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    response = await api.http.post("/v1/files", files={"file": b"x"}, data={"purpose": "batch"})
    assert (response.status_code, response.json()["error"]["code"]) == (507, "disk_full")


async def test_room_that_another_server_made_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "RECOUNT_SECONDS", 0)
    async with serving(tmp_path, max_stored_file_bytes=2 * MIB) as api, serving(tmp_path) as other:
        file = await api.upload(b"x" * MIB)
        assert await upload_status(api, MIB) == 413
        await other.ok("DELETE", f"/v1/files/{file['id']}")
        assert await upload_status(api, MIB) == 200


@pytest.mark.parametrize("end", ["cancelled", "failed"])
async def test_a_batch_without_room_still_ends_when_cancelled_or_out_of_time(tmp_path, end):
    now = [1_800_000_000]
    async with serving(tmp_path, clock=lambda: now[0], max_stored_file_bytes=MIB) as api:
        batch = await api.submit([line("a"), line("b" * 600_000, "hold")])
        await api.wait_completed(batch, 1)
        api.model.release.set()
        batch = await api.wait(batch, lambda batch: batch["errors"])
        assert (batch["status"], batch["errors"]["data"][0]["code"]) == (
            "in_progress",
            "storage_full",
        )
        if end == "cancelled":
            await api.cancel(batch)
        else:
            now[0] = batch["expires_at"]
        batch = await api.wait(batch)
        assert batch["status"] == end and set(await api.results(batch)) == {"a"}


async def test_only_so_many_batches_may_wait(api, monkeypatch):
    monkeypatch.setattr(store, "MAX_UNFINISHED", 2)
    held = [await api.submit([line("hold")]) for _ in range(2)]
    body = {"input_file_id": held[0]["input_file_id"], "endpoint": CHAT}
    assert (await api.http.post("/v1/batches", json=body)).status_code == 429
    await api.wait(await api.cancel(held[0]))
    await api.ok("POST", "/v1/batches", json=body)


async def test_only_the_oldest_records_of_what_is_over_are_dropped(api, monkeypatch):
    monkeypatch.setattr(store, "REMEMBERED", 1)
    held = await api.submit([line("hold")])
    done = [await api.wait(await api.submit([line(name)])) for name in "ab"]
    await api.ok("DELETE", f"/v1/files/{done[0]['input_file_id']}")
    with closing(store.Store(api.contents.parents[1])) as opened:
        opened.tidy()
    listed = (await api.ok("GET", "/v1/batches"))["data"]
    assert [batch["id"] for batch in listed] == [done[1]["id"], held["id"]]
    with closing(sqlite3.connect(api.contents.parent / "store.sqlite3")) as database:
        (rows,) = database.execute("SELECT count(*) FROM files").fetchone()
    assert rows == len((await api.ok("GET", "/v1/files"))["data"]) == 4
