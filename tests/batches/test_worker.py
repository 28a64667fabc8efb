import asyncio
import shutil
import threading
import time

import pytest

from tests.support.batches import content, jsonl, line, serving, until
from vlserve.batches import worker
from vlserve.batches.records import DAY
from vlserve.errors import ApiError

HALF_HELD = [line("a"), line("b"), line("hold-1"), line("hold-2")]


async def test_a_batch_reports_its_answers_counts_and_usage(api):
    odd = "页\u2028 \x85\n1"
    created = await api.submit([line("a"), line(odd)], metadata={"run": "7"})
    assert created["status"] == "validating"
    batch = await api.wait(created)
    assert (batch["status"], batch["model"], batch["metadata"]) == (
        "completed",
        "model-a",
        {"run": "7"},
    )
    assert batch["request_counts"] == {"total": 2, "completed": 2, "failed": 0}
    assert batch["usage"] == {
        "input_tokens": 6,
        "output_tokens": 4,
        "total_tokens": 10,
        "input_tokens_details": {"cached_tokens": 2},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    times = [batch[f"{name}_at"] for name in ("created", "in_progress", "finalizing", "completed")]
    assert times == sorted(times) and batch["expires_at"] == times[0] + DAY
    assert batch["error_file_id"] is None
    results = await api.results(batch)
    assert {key: content(result) for key, result in results.items()} == {"a": "A", odd: odd.upper()}


async def test_bad_lines_go_to_the_error_file_and_the_rest_go_on(tmp_path):
    async with serving(tmp_path, max_request_bytes=1000) as api:
        api.model.failures = {"fault": [ApiError(500, "engine_fault", "x")], "bug": [KeyError()]}
        lines = [line("fault"), line("bug"), {"custom_id": "empty"}, line("big", "x" * 1000)]
        batch = await api.wait(
            await api.submit([*lines, line("get") | {"method": "GET"}, line("a")])
        )
        assert batch["status"] == "completed"
        assert batch["request_counts"] == {"total": 6, "completed": 1, "failed": 5}
        errors = await api.results(batch, "error")
    assert {key: error["response"]["status_code"] for key, error in errors.items()} == {
        "fault": 500,
        "bug": 500,
        "empty": 400,
        "big": 413,
        "get": 400,
    }
    assert errors["fault"]["response"]["body"]["error"]["code"] == "engine_fault"


async def test_a_busy_server_is_asked_again_and_a_timeout_only_so_often(api):
    api.model.failures = {
        "busy": [ApiError(status, "", "") for status in (429, 503, 504, 429, 503, 429)],
        "endless": [ApiError(504, "timeout", "")] * 10,
    }
    batch = await api.wait(await api.submit([line("busy"), line("endless")]))
    assert content((await api.results(batch))["busy"]) == "BUSY"
    assert (await api.results(batch, "error"))["endless"]["response"]["status_code"] == 504
    assert api.model.asked.count("endless") == 3


async def test_a_file_that_cannot_be_a_batch_fails_and_runs_nothing(api):
    batch = await api.wait(await api.submit([line("a"), line("b"), line("a")]))
    assert batch["status"] == "failed" and batch["failed_at"]
    assert [(e["code"], e["line"]) for e in batch["errors"]["data"]] == [("duplicate_custom_id", 3)]
    assert api.model.asked == []


async def test_cancel_keeps_what_was_finished_and_stops_the_rest(api):
    batch = await api.wait_completed(await api.submit(HALF_HELD), 2)
    assert (await api.cancel(batch))["status"] == "cancelling"
    batch = await api.wait(batch)
    assert batch["status"] == "cancelled" and batch["cancelled_at"] >= batch["cancelling_at"]
    assert set(await api.results(batch)) == {"a", "b"}
    assert api.model.open == 0
    assert (await api.cancel(batch))["status"] == "cancelled"


async def test_cancel_during_validation_is_not_overwritten(api, monkeypatch):
    entered, go_on, survey = threading.Event(), threading.Event(), worker.survey
    monkeypatch.setattr(worker, "survey", lambda *a: (entered.set(), go_on.wait(), survey(*a))[2])
    batch = await api.submit(HALF_HELD)
    await until(entered.is_set)
    await api.cancel(batch)
    go_on.set()
    assert (await api.wait(batch))["status"] == "cancelled"


async def test_a_batch_that_waits_behind_others_can_be_cancelled(api, monkeypatch):
    monkeypatch.setattr(worker, "MAX_RUNNING", 1)
    await api.wait_completed(await api.submit(HALF_HELD), 2)
    cancelled, last = await api.submit([line("x")]), await api.submit([line("y")])
    await api.cancel(cancelled)
    assert (await api.wait(cancelled))["status"] == "cancelled"
    api.model.release.set()
    assert (await api.wait(last))["status"] == "completed"
    assert "x" not in api.model.asked


async def test_an_ended_batch_cannot_be_cancelled(api):
    batch = await api.wait(await api.submit([line("a")]))
    assert (await api.http.post(f"/v1/batches/{batch['id']}/cancel")).status_code == 400
    assert await api.wait(batch) == batch


async def test_expiry_keeps_answers_and_lists_the_lines_that_did_not_run(tmp_path):
    now = [time.time()]
    async with serving(tmp_path, clock=lambda: now[0]) as api:
        batch = await api.wait_completed(await api.submit(HALF_HELD), 2)
        now[0] += DAY
        batch = await api.wait(batch)
        assert batch["status"] == "expired" and batch["expired_at"]
        assert batch["request_counts"] == {"total": 4, "completed": 2, "failed": 2}
        assert set(await api.results(batch)) == {"a", "b"}
        errors = await api.results(batch, "error")
    assert {key: (e["response"], e["error"]["code"]) for key, e in errors.items()} == {
        "hold-1": (None, "batch_expired"),
        "hold-2": (None, "batch_expired"),
    }


async def test_an_input_file_deleted_meanwhile_lasts_until_its_batch_ends(tmp_path):
    async with serving(tmp_path) as api:
        batch = await api.wait_completed(await api.submit(HALF_HELD), 2)
        await api.ok("DELETE", f"/v1/files/{batch['input_file_id']}")
    async with serving(tmp_path) as api:
        api.model.release.set()
        batch = await api.wait(batch)
        assert batch["request_counts"]["completed"] == 4
        assert sorted(api.model.asked) == ["hold-1", "hold-2"]
    assert [path.name for path in api.contents.iterdir()] == [batch["output_file_id"]]


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda source, output: source.unlink(), "file_missing"),
        (lambda source, output: source.write_bytes(jsonl(HALF_HELD[:2])), "file_damaged"),
        (lambda source, output: output.unlink(), "file_damaged"),
    ],
)
async def test_files_that_changed_on_the_disk_fail_the_batch(tmp_path, damage, code):
    async with serving(tmp_path) as api:
        batch = await api.wait_completed(await api.submit(HALF_HELD), 2)
    damage(api.contents / batch["input_file_id"], next(api.contents.glob("*-output")))
    async with serving(tmp_path) as api:
        batch = await api.wait(batch)
    assert (batch["status"], batch["errors"]["data"][0]["code"]) == ("failed", code)


async def test_another_model_says_why_it_waits_and_the_right_one_resumes(tmp_path):
    async with serving(tmp_path) as api:
        batch = await api.wait_completed(await api.submit(HALF_HELD), 2)
        doomed = await api.wait_completed(await api.submit(HALF_HELD), 2)
    async with serving(tmp_path, "model-b") as api:
        (problem,) = (await api.wait(batch, lambda batch: batch["errors"]))["errors"]["data"]
        assert problem["code"] == "model_mismatch"
        assert "model-a" in problem["message"] and "model-b" in problem["message"]
        await api.cancel(doomed)
        assert set(await api.results(await api.wait(doomed))) == {"a", "b"}
        assert api.model.asked == []
    async with serving(tmp_path) as api:
        api.model.release.set()
        batch = await api.wait(batch)
    assert (batch["status"], batch["errors"]) == ("completed", None)


async def test_a_batch_whose_model_never_returns_expires(tmp_path):
    async with serving(tmp_path) as api:
        batch = await api.wait_completed(await api.submit(HALF_HELD), 2)
    async with serving(tmp_path, "model-b", lambda: time.time() + DAY) as api:
        assert (await api.wait(batch))["status"] == "expired"
        assert api.model.asked == []


async def test_a_second_server_can_cancel_a_batch_but_not_run_it(tmp_path):
    async with serving(tmp_path) as first:
        batch = await first.wait_completed(await first.submit(HALF_HELD), 2)
        async with serving(tmp_path) as second:
            await asyncio.sleep(5 * worker.POLL_SECONDS)
            await second.cancel(batch)
            assert (await second.wait(batch))["status"] == "cancelled"
            assert second.model.asked == []


@pytest.mark.parametrize(
    ("limits", "padding", "most"),
    [({"concurrency": 5}, "", 5), ({"max_queued_bytes": 100_000}, "x" * 3000, 3)],
    ids=["lines", "bytes"],
)
async def test_lines_in_flight_are_bounded_over_all_batches(tmp_path, limits, padding, most):
    lines = [line(str(number), f"hold{padding}") for number in range(20)]
    async with serving(tmp_path, **limits) as api:
        first, second = await api.submit(lines), await api.submit(lines)
        await api.wait(second, lambda batch: batch["status"] == "in_progress")
        await until(lambda: api.model.open >= most)
        await asyncio.sleep(0.05)
        assert api.model.open == most
        await api.cancel(first)
        await api.wait(first)
        await until(lambda: api.model.open == most)
        api.model.release.set()
        assert (await api.wait(second))["request_counts"]["completed"] == 20


@pytest.mark.parametrize("removed", ["", "batches/store.sqlite3", "batches/files", "output"])
async def test_a_store_that_vanishes_fails_its_batch_and_keeps_what_comes_later(tmp_path, removed):
    async with serving(tmp_path) as api:
        lost = await api.wait_completed(await api.submit(HALF_HELD), 2)
        await until(lambda: api.model.open == 2)
        path = next(api.contents.glob("*-output")) if removed == "output" else tmp_path / "data"
        path = path if removed == "output" else path / removed
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        api.model.release.set()
        lost = await api.wait(lost)
        assert (lost["status"], lost["output_file_id"]) == ("failed", None)
        assert lost["errors"]["data"][0]["code"] == "file_missing"
        later = await api.wait(await api.submit([line("c")]))
    async with serving(tmp_path) as api:
        assert await api.wait(lost) == lost
        assert content((await api.results(await api.wait(later)))["c"]) == "C"
