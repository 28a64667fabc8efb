"""The writer on its own. tests/replay/test_run.py has it inside a server."""

import asyncio
import errno
import hashlib
import json
import random
import threading

import pytest
from prometheus_client import CollectorRegistry

from replay.sources import open_source
from tests.support.checkpoints import tiny
from tests.support.media import data_url, image_part, turn
from tests.support.recordings import CHAT, question
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.errors import ApiError, UsageError
from vlserve.journal import bodies, capture, files, segments
from vlserve.journal.capture import CaptureWriter
from vlserve.journal.manifest import tool_manifest
from vlserve.journal.records import Request
from vlserve.journal.segments import SegmentWriter

PNG = b"\x89PNG and so on"
BLANK = Request(key="1", id="1", endpoint=CHAT)


async def started(folder, registry=None, **settings):
    writer = CaptureWriter(
        Settings(record=str(folder), **settings), load_checkpoint(str(tiny("llama"))), registry
    )
    await writer.start()
    return writer


async def record(writer, request_id, body):
    entry = writer.begin(request_id, CHAT, json.dumps(body).encode())
    await entry.admit(7, {})
    entry.output(0, [5], "a", "stop")
    entry.end()


def read(folder):
    with open_source(folder) as source:
        return source


def ids(folder):
    return [request.id for request in read(folder).requests.values()]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def test_a_request_is_on_disk_once_it_is_admitted(tmp_path):
    writer = await started(tmp_path)
    entry = writer.begin("a", CHAT, b'{"messages": [], "n": 123456789012345678901234567890}')
    await entry.admit(42, {})
    (request,) = read(tmp_path).requests.values()
    assert (request.seed, request.body["n"]) == (42, 123456789012345678901234567890)
    entry.output(1, [3, 4], "hi")
    entry.tool_call(1, 0, "look", '{"a"')
    entry.tool_call(1, 0, "", ": 1}")
    entry.end(left=True)
    entry.end(ApiError(500, "late", "Only the first end counts."))
    await writer.stop()
    outcome = read(tmp_path).outcomes[request.key]
    assert (outcome.end, outcome.completion_tokens) == ("left", 2)
    assert [choice.text for choice in outcome.choices] == ["", "hi"]
    assert [(c.name, c.arguments) for c in outcome.choices[1].tool_calls] == [("look", '{"a": 1}')]


async def test_servers_share_a_folder_and_restarts_append(tmp_path):
    one, two = await started(tmp_path), await started(tmp_path)
    body = {"messages": [turn("user", image_part(data_url(PNG)))]}
    for writer, name in ((one, "a"), (two, "b"), (one, "a")):
        await record(writer, name, body)
    await one.stop()
    await record(three := await started(tmp_path), "c", body)
    await asyncio.gather(two.stop(), three.stop())
    assert ids(tmp_path) == ["a", "b", "a", "c"]
    assert len(read(tmp_path).outcomes) == 4
    assert [path.read_bytes() for path in (tmp_path / "media").iterdir()] == [PNG]


@pytest.mark.parametrize("writers", [1, 3])
def test_the_cap_holds_and_every_surviving_request_keeps_its_files(tmp_path, writers):
    rng, cap = random.Random(0), 200_000
    pool = [SegmentWriter(tmp_path, tool_manifest("serve"), cap, writers) for _ in range(writers)]
    (tmp_path / "notes.txt").write_text("not ours")
    for number in range(300):
        image = random.Random(rng.choice([0, 1, number])).randbytes(3000)
        body = {"messages": [turn("user", image_part(data_url(image)), "x" * 500)]}
        request = Request(key=str(number), id=str(number), endpoint=CHAT, time=number)
        rng.choice(pool).append(*bodies.split(request, body, {}))
        assert size_of(tmp_path) <= cap
        if number % 25 == 0:
            read(tmp_path)  # which refuses a request whose file is gone
    assert ids(tmp_path)[-40:] == [str(number) for number in range(260, 300)]
    assert "0" not in ids(tmp_path)
    assert (tmp_path / "notes.txt").exists()


def test_a_writer_whose_segment_was_deleted_starts_another(tmp_path):
    writer = SegmentWriter(tmp_path, tool_manifest("serve"))
    writer.open()
    next(tmp_path.glob("*.jsonl")).unlink()
    writer.append(*bodies.split(BLANK, question("hello"), {}))
    assert ids(tmp_path) == ["1"]


async def test_a_request_over_the_cap_costs_no_other(tmp_path, caplog):
    writer = await started(tmp_path, record_max_bytes=50_000)
    for name, size in (("before", 10), ("huge", 60_000), ("after", 10)):
        await record(writer, name, question("x" * size))
    await writer.stop()
    assert ids(tmp_path) == ["before", "after"]
    assert "larger than --record-max-bytes" in caplog.text


async def test_a_full_disk_stops_the_recording_until_there_is_room(tmp_path, monkeypatch, caplog):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    registry = CollectorRegistry()
    writer = await started(tmp_path, registry)
    await record(writer, "before", question("a"))
    with monkeypatch.context() as patch:
        patch.setattr(files, "write", full)
        await record(writer, "lost", {"messages": [turn("user", image_part(data_url(PNG)))]})
        await record(writer, "lost", question("b"))
    assert registry.get_sample_value("vlserve:capture_active") == 0
    assert registry.get_sample_value("vlserve:capture_dropped_records_total") >= 3
    assert caplog.text.count("No space left on device") == 1
    later = capture.time.monotonic() + capture.RETRY_SECONDS
    with monkeypatch.context() as patch:
        patch.setattr(
            capture, "time", type("Clock", (), {"monotonic": lambda: later, "time": lambda: 4e9})
        )
        await record(writer, "after", question("c"))
    assert registry.get_sample_value("vlserve:capture_active") == 1
    await writer.stop()
    assert ids(tmp_path) == ["before", "after"]


async def test_a_disk_that_hangs_holds_up_one_request_briefly(tmp_path, monkeypatch, caplog):
    registry, freed = CollectorRegistry(), threading.Event()
    writer = await started(tmp_path, registry)
    monkeypatch.setattr(capture, "WRITE_SECONDS", 0.01)
    monkeypatch.setattr(segments, "_line", lambda record: freed.wait() and b"")
    for name in "abc":
        await record(writer, name, question(name))
    dropped = registry.get_sample_value("vlserve:capture_dropped_records_total")
    await writer.stop()
    freed.set()
    assert dropped == 5  # all but the first request, which waited
    assert caplog.text.count("until the disk answers") == 1


async def test_what_waits_for_the_disk_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "MAX_QUEUED_BYTES", 25_000)
    writer = await started(tmp_path)
    for name in "abcd":  # The loop never runs, so nothing counts as written.
        writer.begin(name, CHAT, json.dumps(question("x" * 10_000)).encode()).end()
    await writer.stop()
    assert ids(tmp_path) == ["a", "b"]


async def test_a_folder_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot record into"):
        await started(tmp_path / "file")
    with pytest.raises(UsageError, match="--record-max-bytes"):
        await started(tmp_path / "capture", record_max_bytes=10)


@pytest.mark.parametrize(
    "part",
    [
        lambda url: {"type": "image_url", "image_url": {"url": url}},
        lambda url: {"type": "image_url", "image_url": url},
        lambda url: {"type": "video", "video": [url]},
    ],
)
@pytest.mark.parametrize("fetched", [True, False])
def test_a_stored_address_has_no_credentials(part, fetched):
    url = "https://me:SECRET@example.com/a.png?X-Signature=SECRET#SECRET"
    body = {"messages": [turn("user", part(url))], "API_KEY": "SECRET"}
    request, stored = bodies.split(BLANK, body, {url: PNG} if fetched else {})
    assert "SECRET" not in repr(request)
    assert "https://example.com/a.png" in repr(request)
    assert bool(request.incomplete) != fetched
    if fetched:
        assert bodies.join(request, stored.get) == {"messages": [turn("user", part(data_url(PNG)))]}


def test_text_is_kept_as_it_is_and_so_is_an_image_that_cannot_be_decoded():
    text = f"Open https://example.com/?q=1 or {data_url(PNG)} or media/{'0' * 64}"
    body = {"messages": [turn("user", text, image_part("data:image/png;base64,@@"))]}
    request, stored = bodies.split(BLANK, b"\xef\xbb\xbf" + json.dumps(body).encode(), {})
    assert (bodies.join(request, stored.get), stored, request.incomplete) == (body, {}, None)


@pytest.mark.parametrize(
    "raw", [b"", b"\xff\xfe{", b"[1]", b'{"a": NaN}', b'{"a":' * 900 + b"1" + b"}" * 900]
)
def test_a_body_that_is_no_json_object_is_kept_byte_for_byte(raw):
    request, stored = bodies.split(BLANK, raw, {})
    assert (request.body, stored) == (None, {hashlib.sha256(raw).hexdigest(): raw})


def test_a_broken_body_loses_its_credentials_too():
    raw = b'{"api_key": "SECRET", "url": "https:\\/\\/me:SECRET@example.com/a?sig=SECRET", '
    (kept,) = bodies.split(BLANK, raw, {})[1].values()
    assert kept == b'{"api_key": "", "url": "https:\\/\\/example.com/a", '
