"""The stored formats: the samples stay readable, and damage is named by file and line."""

import json
import random
import shutil
from pathlib import Path

import pytest

from replay.sources import open_source
from tests.support.checkpoints import tiny
from tests.support.planted import PLANTED_FAKE
from tests.support.recordings import replay
from tests.support.server import FAULTY_FAKE
from vlserve.engine.interface import RUNNER_VARIABLE
from vlserve.errors import UsageError

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def capture(tmp_path):
    return shutil.copytree(SAMPLES / "capture-v1", tmp_path / "capture")


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(SAMPLES / "bundle-v1", tmp_path / "bundle")


def change(path, number, **fields):
    lines = path.read_text().splitlines()
    lines[number - 1] = json.dumps(json.loads(lines[number - 1]) | fields)
    path.write_text("\n".join(lines) + "\n")


def refusal(*arguments):
    done = replay(*arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    return done.err


def test_the_first_capture_format_is_read(capture):
    listed = replay("show", capture, "--json").json
    assert [(e["request_id"], e["images"], e["outcome"]) for e in listed["entries"]] == [
        ("photo", 1, "answered"),
        ("broken", 0, "400 invalid_json"),
        ("left", 0, "client left"),
    ]


def test_the_first_bundle_format_is_run(bundle, monkeypatch):
    monkeypatch.setenv(RUNNER_VARIABLE, PLANTED_FAKE)
    done = replay("crash", bundle, "--model", tiny("idefics3"), "--watchdog-timeout", 60, "--json")
    assert (done.status, done.json["request_ids"]) == (1, ["leak", "trip"])


def test_the_second_capture_format_is_read():
    with open_source(SAMPLES / "capture-v2") as source:
        outcomes = [(r.id, source.outcomes[key].end) for key, r in source.requests.items()]
        assert outcomes == [("photo", "answered"), ("response", "answered"), ("stuck", "error")]
        assert {fault.kind for fault in source.incidents} == {"stall"}


def test_the_second_bundle_format_is_run(monkeypatch):
    monkeypatch.setenv(RUNNER_VARIABLE, FAULTY_FAKE)
    flags = ("--model", tiny("idefics3"), "--watchdog-timeout", 60, "--json")
    done = replay("crash", SAMPLES / "bundle-v2", *flags)
    assert (done.status, done.json["fault"], done.json["request_ids"]) == (1, "stall", ["stuck"])


def test_a_gateways_bundle_is_read():
    listed = replay("show", SAMPLES / "traffic-bundle-v2", "--json").json
    assert [entry["request_id"] for entry in listed["entries"]] == ["calm", "guilty"]


def test_a_bundle_is_found_by_the_name_that_an_error_gives(bundle, tmp_path, monkeypatch):
    name = "20261226T123643.586395Z-death-1dd8"
    monkeypatch.setenv("VLSERVE_DATA_DIR", str(tmp_path))
    for command in ("show", "crash"):
        assert f"{name} is not in {tmp_path / 'crashes'}" in refusal(command, name)
    shutil.copytree(bundle, tmp_path / "crashes" / name)
    assert replay("show", name).out == replay("show", bundle).out


def test_a_capture_cut_anywhere_loses_its_last_line_at_most(capture):
    (segment,) = capture.glob("*.jsonl")
    whole = segment.read_bytes()
    for length in range(0, len(whole), 7):
        segment.write_bytes(whole[:length])
        with open_source(capture) as source:
            records = len(source.manifests) + len(source.requests) + len(source.outcomes)
        assert records + len(source.notes) == len(whole[:length].splitlines())


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_that_went_through_an_editor_or_an_archive_are_read(
    capture, bundle, encoding, line_end
):
    expected = [replay("show", folder, "--json").out for folder in (capture, bundle)]
    for path in (*capture.glob("*.jsonl"), *bundle.glob("*.json*")):
        path.write_bytes(path.read_text().replace("\n", line_end).encode(encoding))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7\n")
    assert [replay("show", folder, "--json").out for folder in (capture, bundle)] == expected


@pytest.mark.parametrize(
    ("number", "fields", "cause"),
    [
        (1, {"version": 3, "created": "new"}, "version 3, and this vlserve reads up to 2: upgrade"),
        (3, {"time": "noon"}, "$.time"),
        (3, {"endpoint": "@example.com/v1"}, "$.endpoint"),
        (3, {"body": {}}, "no file at"),
        (3, {"raw": "../../elsewhere"}, "$.raw"),
        (5, {"raw": "0" * 64}, "is missing"),
        (4, {"type": "surprise"}, "$.type"),
    ],
)
def test_a_damaged_capture_is_named_by_file_and_line(capture, number, fields, cause):
    (segment,) = capture.glob("*.jsonl")
    change(segment, number, **fields)
    message = refusal("show", capture)
    assert f"{segment}, line {number}: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("name", "number", "fields", "cause"),
    [
        ("steps.jsonl", 2, {"index": 0}, "out of order"),
        ("steps.jsonl", 1, {"chunks": [{"seq": 77, "start": 0, "count": 1, "blocks": [0]}]}, "77"),
        (
            "steps.jsonl",
            1,
            {"chunks": [{"seq": 1, "start": 0, "count": 1, "blocks": []}]},
            "blocks",
        ),
        ("steps.jsonl", 1, {"chunks": [{"seq": 1, "start": 9, "count": 9, "blocks": [0]}]}, "end"),
        ("sequences.jsonl", 2, {"token_ids": [1]}, "span"),
        ("sequences.jsonl", 2, {"token_ids": [-1]}, "$.token_ids[0]"),
        ("sequences.jsonl", 2, {"sampling": {"max_tokens": 1, "seed": 1 << 64}}, "64 bits"),
        ("sequences.jsonl", 2, {"request": "nobody"}, "nobody"),
    ],
)
def test_a_damaged_bundle_is_named_by_file_and_line(bundle, name, number, fields, cause):
    change(bundle / name, number, **fields)
    message = refusal("crash", bundle)
    assert f"{bundle / name}, line {number}: " in message
    assert cause in message


def test_a_bundle_that_is_newer_cut_or_incomplete_is_refused(bundle):
    steps, manifest = bundle / "steps.jsonl", bundle / "manifest.json"
    steps.write_text("".join(steps.read_text().splitlines(keepends=True)[:-1]))
    assert "the failing step" in refusal("crash", bundle)
    (pixels,) = (bundle / "pixels").iterdir()
    pixels.write_bytes(bytes(pixels.stat().st_size))
    assert f"{pixels} does not match" in refusal("crash", bundle)
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 3'))
    assert "upgrade vlserve" in refusal("crash", bundle)
    manifest.write_text(manifest.read_text().replace('"version": 3', '"version": two'))
    assert f"{manifest}, line 3: " in refusal("show", bundle)
    assert f"the latest bundle in it is {bundle}" in refusal("crash", bundle.parent)


def test_a_link_out_of_the_folder_is_not_followed(bundle, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    (bundle / "stack.txt").unlink()
    (bundle / "stack.txt").symlink_to(tmp_path / "private.txt")
    assert "not a plain file inside" in refusal("show", bundle)


def test_random_damage_never_gives_a_traceback(capture, bundle):
    rng = random.Random(0)
    refused = 0
    for path in (*capture.glob("*.jsonl"), *sorted(bundle.glob("*.json*"))):
        whole = path.read_bytes()
        for _ in range(60):
            at = rng.randrange(len(whole))
            path.write_bytes(
                whole[:at] + rng.choice([b"", b"9", b"\xff", b"[", b"-"]) + whole[at + 1 :]
            )
            try:
                with open_source(path.parent):
                    pass
            except UsageError as error:
                assert str(path.parent) in str(error)
                refused += 1
        path.write_bytes(whole)
    assert refused > 100
