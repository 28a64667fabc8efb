import time

import pytest

from vlserve.config import Settings
from vlserve.journal import files, retention
from vlserve.journal.stacks import signature
from vlserve.messages import Fault


@pytest.fixture
def bundles(tmp_path):
    return retention.BundleStore(Settings(crash_dump_folder=str(tmp_path), max_crash_bundles=4))


@pytest.fixture
def later(monkeypatch):
    def skip():
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + retention.FRESH_SECONDS + 1)

    return skip


async def store(bundles, fault, known=None, size=0):
    def write(folder):
        folder.mkdir()
        (folder / "data").write_bytes(bytes(size))

    return await bundles.write("exception", write, fault, known)


async def test_a_flood_pushes_out_no_other_faults_only_bundle(bundles, later, tmp_path):
    rare = [await store(bundles, fault) for fault in "abc"]
    for _ in range(5):
        later()
        named = [await store(bundles, "flood") for _ in range(10)]
        assert all(folder.exists() for folder in rare + named)
        assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("size", [0, 400])
async def test_a_flood_leaves_room_for_new_faults(bundles, monkeypatch, size):
    monkeypatch.setattr(retention, "MAX_TOTAL_BYTES", 1000)
    named = [await store(bundles, "flood", size=size) for _ in range(10)]
    named += [await store(bundles, fault) for fault in "ab"]
    assert len(set(named)) == 4 and all(folder.exists() for folder in named)


async def test_a_bundle_that_was_just_named_stays_even_for_a_new_fault(bundles, later):
    named = [await store(bundles, fault) for fault in "abcd"]
    assert await store(bundles, "e") is None
    later()
    assert await store(bundles, "e") is not None
    assert [folder.exists() for folder in named] == [False, True, True, True]


async def test_naming_an_old_bundle_again_makes_it_fresh(bundles, monkeypatch):
    then = time.time() - 3600
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: then)
        old = sorted([await store(bundles, fault) for fault in "abcd"])
    assert await store(bundles, "a", known=old[0]) == old[0]
    await store(bundles, "e")
    assert [folder.exists() for folder in old] == [True, False, True, True]


async def test_a_half_written_bundle_goes_once_its_writer_must_be_gone(bundles, tmp_path):
    ages = (2 * retention.MAX_PARTIAL_SECONDS, retention.MAX_PARTIAL_SECONDS / 2)
    folders = [tmp_path / f"{files.stamp(time.time() - age)}-hang-abcd.partial" for age in ages]
    for folder in folders:
        folder.mkdir()
    await store(bundles, "a")
    assert [folder.exists() for folder in folders] == [False, True]


def test_a_client_cannot_vary_a_signature():
    def raised(detail, line=7):
        stack = f'Traceback:\n  File "/a/b.py", line {line}, in launch\n{detail}'
        return signature(Fault(kind="exception", detail=detail, stack=stack))

    assert raised("KeyError: 'one'") == raised("KeyError: 'two'")
    assert len({raised("KeyError: 1"), raised("IndexError: 1"), raised("KeyError: 1", 8)}) == 3
