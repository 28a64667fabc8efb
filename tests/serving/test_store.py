import os
import shutil
import time

import pytest

from tests.support.server import ROOT
from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.protocols.responses.replies import ResponsesTranslator
from vlserve.serving import store as module
from vlserve.serving.store import ResponseStore


def new_store(folder, **settings):
    return ResponseStore(Settings(data_dir=str(folder), **settings))


def name(number):
    return f"resp_{number:032x}"


def put(store, number, size=10):
    return store.put({"id": name(number)}, [{"role": "user", "content": "x" * size}])


def age(folder, number, seconds):
    os.utime(folder / "responses" / f"{name(number)}.jsonl", (time.time() - seconds,) * 2)


async def test_the_oldest_go_first_and_the_limit_holds(tmp_path):
    store = new_store(tmp_path, max_stored_response_bytes=100_000)
    for number in range(30):
        assert await put(store, number, 9_000)
        age(tmp_path, number, 100 - number)
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.jsonl")) <= 100_000
    kept = [number for number in range(30) if await store.get(name(number))]
    assert kept == list(range(30 - len(kept), 30)) and len(kept) >= 9
    assert not await put(store, 30, 100_000)
    assert await store.get(name(29))


async def test_an_old_response_is_gone_at_once_and_its_file_at_the_next_pruning(tmp_path):
    store = new_store(tmp_path)
    await put(store, 1)
    age(tmp_path, 1, module.MAX_AGE_SECONDS + 1)
    assert await store.get(name(1)) is None
    await put(new_store(tmp_path), 2)
    assert [path.stem for path in tmp_path.rglob("*.jsonl")] == [name(2)]


async def test_a_disk_that_fails_or_a_damaged_file_is_no_bug(tmp_path):
    (tmp_path / "file").touch()
    assert not await put(new_store(tmp_path / "file"), 1)
    store = new_store(tmp_path)
    await put(store, 1)
    os.truncate(next(tmp_path.rglob("*.jsonl")), 20)
    assert await store.get(name(1)) is None
    with pytest.raises(ApiError, match="not stored"):
        await store.conversation(name(1))


async def test_a_conversation_cannot_outgrow_the_limit_of_a_request(tmp_path):
    store = new_store(tmp_path, max_request_bytes=1000)
    await put(store, 1, 1000)
    with pytest.raises(ApiError, match="max-request-bytes"):
        await store.conversation(name(1))


async def test_a_response_is_read_once_however_many_of_its_items_are_named(tmp_path, monkeypatch):
    store, reads = new_store(tmp_path), []
    for number in (1, 2):
        output = [{"role": "user", "content": f"{number}.{place}"} for place in range(2)]
        await store.put({"id": name(number), "output": output}, [])
    get = store.get
    monkeypatch.setattr(store, "get", lambda key: reads.append(key) or get(key))
    named = [(1, 1), (2, 0), (1, 0), (2, 1), (1, 1)]
    items = [{"id": f"msg_{number:032x}{place}"} for number, place in named]
    request = await ResponsesTranslator(store, "any").read({"input": items}, may_stream=False)
    assert [turn["content"] for turn in request.body["messages"]] == [f"{n}.{p}" for n, p in named]
    assert reads == [name(1), name(2)]


async def test_the_sample_of_version_1_opens(tmp_path):
    sample = ROOT / "tests/samples/responses-v1"
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (path,), store = tmp_path.rglob("*.jsonl"), new_store(tmp_path)
    assert (await store.get(path.stem))["output"][0]["content"][0]["text"] == "Teal."
    messages, _ = await store.conversation(path.stem)
    assert [message["role"] for message in messages] == ["user", "assistant"]
