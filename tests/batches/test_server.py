"""Real server processes, through the `openai` client."""

import base64
import contextlib
import io
import random
import re
import time

import openai
import psutil
import pytest
from PIL import Image

from tests.support.batches import CHAT, FINAL, content, jsonl, line, parse
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, FAULTY_FAKE, ROOT, Server, wait_for


@pytest.fixture(scope="module")
def server():
    with Server(tiny("idefics3"), "--api-key", "secret", runner=FAULTY_FAKE) as server:
        yield server


def submit(client, lines, endpoint=CHAT):
    data = lines if isinstance(lines, bytes) else jsonl(lines)
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def wait(client, batch, condition=lambda batch: batch.status in FINAL):
    return wait_for(lambda: condition(seen := client.batches.retrieve(batch.id)) and seen)


def results(client, file_id):
    return parse(client.files.content(file_id).read())


def numbered(count):
    return [line(f"n{i}", f"[[slow:0.004]][[say:{i}]]") for i in range(count)]


def assert_each_answered_once(client, batch, count):
    assert batch.status == "completed"
    assert batch.request_counts.to_dict() == {"total": count, "completed": count, "failed": 0}
    found = results(client, batch.output_file_id)
    answers = sorted((result["custom_id"], content(result)) for result in found)
    assert answers == sorted((f"n{i}", str(i)) for i in range(count))
    used = sum(result["response"]["body"]["usage"]["total_tokens"] for result in found)
    assert batch.usage.total_tokens == used


def test_lines_get_the_answers_and_errors_of_live_requests(server):
    client = server.client
    picture = io.BytesIO()
    Image.new("RGB", (90, 60), "teal").save(picture, "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    lines = [
        line("текст", "привет", max_tokens=8, temperature=0),
        line("图", [{"type": "image_url", "image_url": {"url": url}}], max_tokens=8, temperature=0),
        line("streamed", "[[say:whole]]", stream=True),
        line("invalid", temperature=-1),
        line("fault", "[[fault:raise]]", max_tokens=8),
    ]
    batch = wait(client, submit(client, jsonl(lines).decode().encode("utf-16")))
    openai.types.Batch.model_validate(batch.to_dict())
    output = client.files.wait_for_processing(batch.output_file_id)
    assert openai.types.FileObject.model_validate(output.to_dict()).purpose == "batch_output"

    answers = {result["custom_id"]: content(result) for result in results(client, output.id)}
    live = {
        item["custom_id"]: client.chat.completions.create(model="", **item["body"])
        for item in lines[:2]
    }
    expected = {key: reply.choices[0].message.content for key, reply in live.items()}
    assert answers == expected | {"streamed": "whole"}
    errors = {e["custom_id"]: e["response"] for e in results(client, batch.error_file_id)}
    assert errors["invalid"]["body"] == server.http.post(CHAT, json=lines[3]["body"]).json()
    assert errors["fault"]["body"]["error"]["code"] == "engine_fault"


def test_the_client_pages_cancels_and_deletes(server):
    client = server.client
    plain = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "[[say:hi]]"}}
    done = wait(client, submit(client, [plain], "/v1/completions"))
    (result,) = results(client, done.output_file_id)
    assert result["response"]["body"]["choices"][0]["text"] == "hi"

    endless = submit(client, [line("a", "[[slow:0.1]]")])
    wait_for(lambda: server.metric("vllm:num_requests_running") == 1)
    client.batches.cancel(endless.id)
    assert wait(client, endless).status == "cancelled"
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)

    assert [batch.id for batch in client.batches.list(limit=1)][:2] == [endless.id, done.id]
    deleted = [client.files.delete(file.id).id for file in client.files.list(limit=1)]
    assert {done.input_file_id, done.output_file_id, endless.input_file_id} <= set(deleted)
    assert client.files.list().data == []
    with pytest.raises(openai.NotFoundError):
        client.files.content(done.output_file_id)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").batches.list()


def test_the_example_in_the_docs_runs(server, tmp_path, monkeypatch, capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/batches.md").read_text(), re.S)[1]
    (tmp_path / "photos").mkdir()
    Image.new("L", (200, 280), 255).save(tmp_path / "photos/photo 1.tiff")
    (tmp_path / "photos/notes.txt").write_text("not a photo")
    monkeypatch.chdir(tmp_path)
    code = code.replace("http://127.0.0.1:8000", server.url).replace("EMPTY", server.api_key)
    code = code.replace("this photo.", "[[say:A white wall]]")

    def saved():
        return {path.name: path.read_text() for path in tmp_path.glob("answers/*")}

    exec(code.replace("512", "2"), {})
    assert "photo 1.tiff was cut off: length" in capsys.readouterr().out and not saved()
    exec(code, {})
    assert saved() == {"photo 1.tiff.txt": "A white wall"}
    assert "notes.txt failed:" in capsys.readouterr().out


def test_kill_9_at_any_moment_loses_and_repeats_nothing(tmp_path):
    moments, count = random.Random(6), 400

    def start():
        return Server(tiny("llama"), "--data-dir", tmp_path, "--max-num-seqs", 8, runner=FAKE)

    def counted():
        return server.client.batches.retrieve(batch.id).request_counts.completed

    def on_disk():
        return b"".join(path.read_bytes() for path in tmp_path.glob("batches/files/*-output"))

    with start() as server:
        batch = submit(server.client, numbered(count))
    kept = []
    for mark in sorted(moments.sample(range(1, count), 4)):
        with start() as server:
            assert counted() >= len(kept)
            wait_for(lambda mark=mark: counted() >= mark)
            seen = counted()
            time.sleep(moments.uniform(0, 0.03))
            server.kill()
        kept = on_disk().splitlines()[:seen]
        assert len(kept) == seen

    with start() as server:
        batch = wait(server.client, batch)
        assert_each_answered_once(server.client, batch, count)
        # Request ids are new at each attempt, so equal bytes mean that no line ran again.
        assert on_disk().splitlines()[: len(kept)] == kept
        assert server.metric("vllm:request_success_total") <= count - len(kept)


def test_two_servers_on_one_folder_share_no_line_and_one_takes_over(tmp_path):
    def start():
        flags = ("--data-dir", tmp_path, "--max-num-seqs", 4)
        return Server(tiny("llama"), *flags, runner=FAKE, wait=False)

    def answered(server):
        return server.metric("vllm:request_success_total")

    with start() as first, start() as second:
        first.wait_ready()
        second.wait_ready()
        batch = wait(second.client, submit(first.client, numbered(100)))
        assert_each_answered_once(second.client, batch, 100)
        assert answered(first) + answered(second) == 100

        before = answered(first)
        batch = submit(first.client, numbered(100))
        wait(second.client, batch, lambda batch: batch.request_counts.completed > 0)
        owner, other = (first, second) if answered(first) > before else (second, first)
        owner.kill()
        assert_each_answered_once(other.client, wait(other.client, batch), 100)


@pytest.mark.skipif(not psutil.LINUX, reason="sets a limit on another process")
def test_writes_that_the_system_refuses_pause_the_batch_and_corrupt_nothing(server):
    client, process, room = server.client, psutil.Process(server.pid), 300_000
    lines = [line(f"{i:04}" * 1000, "hello", max_tokens=1) for i in range(100)]
    file = client.files.create(file=jsonl(lines), purpose="batch")
    with contextlib.ExitStack() as limited:
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        limited.callback(process.rlimit, psutil.RLIMIT_FSIZE, limits)
        process.rlimit(psutil.RLIMIT_FSIZE, (room, limits[1]))
        with pytest.raises(openai.APIStatusError, match=r"507.* is full"):
            client.files.create(file=b"x" * 10 * room, purpose="batch")
        create = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
        batch = wait(client, client.batches.create(**create), lambda batch: batch.errors)
        assert (batch.status, batch.errors.data[0].code) == ("in_progress", "disk_full")
        assert server.http.post(CHAT, json=lines[0]["body"]).status_code == 200
    client.files.delete(file.id)  # any deletion makes it try again at once
    kept = results(client, wait(client, batch).output_file_id)
    assert sorted(result["custom_id"] for result in kept) == [item["custom_id"] for item in lines]


def test_stored_files_have_a_bound_and_an_accepted_batch_waits_for_room():
    with Server(tiny("llama"), "--max-stored-file-bytes", "2M", runner=FAKE) as server:
        client = server.client
        ballast = client.files.create(file=b"x" * 1_200_000, purpose="user_data")
        with pytest.raises(openai.APIStatusError, match=r"413.*--max-stored-file-bytes"):
            client.files.create(file=b"x" * 1_200_000, purpose="user_data")
        batch = submit(client, [line(f"{i:04}" * 5000, "hi", max_tokens=1) for i in range(25)])
        batch = wait(client, batch, lambda batch: batch.errors)
        assert (batch.status, batch.errors.data[0].code) == ("in_progress", "storage_full")
        client.files.delete(ballast.id)
        batch = wait(client, batch)
        assert len(results(client, batch.output_file_id)) == batch.request_counts.completed == 25


def test_a_data_folder_that_cannot_be_written_does_not_stop_chat(tmp_path):
    (tmp_path / "file").touch()
    with Server(tiny("llama"), "--data-dir", tmp_path / "file/data", runner=FAKE) as server:
        reply = server.client.chat.completions.create(model="", **line("[[say:hi]]")["body"])
        assert reply.choices[0].message.content == "hi"
        with pytest.raises(openai.InternalServerError, match="--data-dir"):
            server.client.files.create(file=b"x", purpose="batch")
