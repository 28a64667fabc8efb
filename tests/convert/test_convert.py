"""`vlserve convert`, mostly against a stand-in that reads a page by its text layer."""

import base64
import io
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from replay.bench import pdf
from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.decoding import orientation
from tests.support.media import case, encode, noise
from tests.support.proxy import Proxy, Response
from tests.support.server import FAKE, ROOT, environment, run_until
from vlserve.config import Settings
from vlserve.convert import reader, remote, run
from vlserve.errors import UsageError
from vlserve.gateway.address import Address


def document(*pages):
    return pdf.write([pdf.text(5, 20, words) for words in pages], page="/MediaBox [0 0 99 50]")


def words_of(call):
    """The page's text layer, or else its size."""
    if prediction := call.body.get("prediction"):
        return prediction["content"]
    url = call.body["messages"][0]["content"][0]["image_url"]["url"]
    return "{}x{}".format(*Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size)


def answer(text, finish_reason="stop"):
    return Response.of(
        {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}
    )


def stand_in(reply=lambda call: answer(words_of(call))):
    listed = Response.of({"data": [{"id": "reader"}]})
    return Proxy(fault=lambda call: reply(call) if call.body else listed)


def asked(server):
    words = sorted(words_of(call) for call in server.calls if call.body)
    server.calls.clear()
    return words


def save(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def written():
    return {str(path.relative_to("out")): path.read_text() for path in Path("out").rglob("*.md")}


async def convert(server, *inputs, model=None, **chosen):
    paths, address = [Path(name) for name in inputs], server and Address.parse(server.url)
    options = {"model": model, "server": address, "concurrency": None, **chosen}
    return await run.convert(paths, Path("out"), Settings(), **options)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_each_document_gets_its_own_file_and_a_bad_one_stops_no_other(monkeypatch):
    monkeypatch.setattr(reader, "MAX_PIXELS", 1000 * 1000)
    save(
        {
            "in/a.pdf": document("one", "two", "three"),
            "in/a.png": encode(noise(2000, 2000)),
            "in/A.jpg": encode(noise(), "JPEG", exif=orientation(6)),
            "in/fax/no ending": case("pages.tif"),
            "in/broken.pdf": b"%PDF-1.7",
            "in/notes.txt": b"passed over",
            "in/._a.pdf": b"hidden",
            "more/a.pdf": document("other"),
            "out/a.md": b"my own notes",
        }
    )
    with stand_in() as server:
        status, report = await convert(server, "in", "more/a.pdf", "in/a.pdf")
    found = written()
    assert found.pop("fax/no ending.md").count("x") == 3
    assert found == {
        "a.md": "my own notes",
        "A.md": "40x60\n",
        "a.pdf.md": "one\n\ntwo\n\nthree\n",
        "a.png.md": "1000x1000\n",
        "a-2.md": "other\n",
    }
    failed = [entry for entry in report["documents"] if entry["status"] != "converted"]
    assert (status, [entry["input"] for entry in failed]) == (1, ["in/broken.pdf"])


async def test_a_page_that_loops_or_is_cut_off_is_tried_again_and_never_passed_off_as_whole():
    def reply(call):
        words, greedy = words_of(call), call.body["temperature"] == 0
        if words == "refused":
            return Response.error(400, "too long")
        looped = words == "loops" and greedy
        return answer(words, "repetition" if looped else "length" if words == "cut" else "stop")

    save({"a.pdf": document("fine", "loops", "cut", "refused")})
    with stand_in(reply) as server:
        status, report = await convert(server, "a.pdf")
        assert asked(server) == ["cut"] * 3 + ["fine", "loops", "loops", "refused"]
    assert (status, list(report["documents"][0]["failed_pages"])) == (1, [3, 4])
    assert written() == {
        "a.incomplete.md": "fine\n\nloops\n\n"
        "> **Page 3 is incomplete:** the answer was cut off\n\ncut\n\n"
        "> **Page 4 is incomplete:** the server answered 400: too long\n"
    }
    with stand_in() as server:
        assert (await convert(server, "a.pdf"))[0] == 0
        assert asked(server) == ["cut", "refused"]
    assert written() == {"a.md": "fine\n\nloops\n\ncut\n\nrefused\n"}


async def test_only_what_has_changed_is_read_again_and_a_false_start_loses_nothing():
    save({"in/a.pdf": document("a"), "in/b.pdf": document("b")})
    with stand_in() as server:
        await convert(server, "in")
        assert asked(server) == ["a", "b"]
        Path("in").rename("moved")
        Path("out/a.md").write_text("corrected")
        Path("out/b.md").unlink()
        await convert(server, "moved", dpi=144.0, max_tokens=9)
        assert (asked(server), written()) == ([], {"a.md": "corrected", "b.md": "b\n"})
        with pytest.raises(UsageError):
            await convert(None, "moved", model="./mistyped")
        save({"moved/b.pdf": document("new")})
        await convert(server, "moved")
        assert (asked(server), written()) == (["new"], {"a.md": "corrected", "b.md": "new\n"})
        await convert(server, "moved", prompt="Another prompt")
        assert asked(server) == ["a", "new"]


async def test_a_folder_of_the_first_version_is_resumed():
    shutil.copytree(ROOT / "tests/samples/convert-v1", ".", dirs_exist_ok=True)
    with stand_in() as server:
        await convert(server, "letter.pdf", prompt="Read this.")
        assert (asked(server), written()) == (["two"], {"letter.md": "as saved\n\ntwo\n"})


async def test_large_pictures_are_not_all_in_flight_at_once(monkeypatch):
    monkeypatch.setattr(reader, "worker_count", lambda: 1)
    monkeypatch.setattr(reader, "PICTURES_SHARE", Settings().max_queued_bytes)
    in_flight = []

    def count(call):
        in_flight.append(call)
        time.sleep(0.05)
        others = len(in_flight) - 1
        in_flight.remove(call)
        return answer(str(others))

    save({"a.pdf": document(*"abcd")})
    with stand_in(count) as server:
        await convert(server, "a.pdf")
    assert written()["a.md"].split() == ["0"] * 4


async def test_a_field_that_the_server_refuses_is_left_out():
    def strict(call):
        extra = sorted(call.body.keys() - {"model", "messages", "temperature", "seed"})
        return Response.error(400, f"Unknown: {extra[0]}") if extra else answer("read")

    save({"a.pdf": document("a", "b")})
    with stand_in(strict) as server:
        await convert(server, "a.pdf")
    assert written() == {"a.md": "read\n\nread\n"}


@pytest.mark.parametrize("status", [401, 503])
async def test_a_server_that_stops_answering_ends_the_run_and_fails_no_page(status, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE", 0.1)
    save({"a.pdf": document("a", "b")})
    server = stand_in(lambda call: Response.error(status))
    with server, pytest.raises(UsageError, match=f"answered {status}"):
        await convert(server, "a.pdf")
    assert written() == {}


def test_with_no_server_it_goes_on_after_a_kill_and_after_ctrl_c(tmp_path):
    save({"a.pdf": document(*["page"] * 12)})
    command = [sys.executable, "-m", "vlserve", "convert", "a.pdf", "--out", "out", "--json"]
    command += ["--model", tiny("qwen2_vl"), "--prompt", "[[slow:0.02]][[say:read]]"]
    command += ["--concurrency", "1", "--data-dir", "data"]
    brake = Brake(tmp_path, FAKE)
    options = {"env": environment(**brake.env), "stderr": subprocess.PIPE, "text": True}
    log = Path("out/.vlserve/a.jsonl")

    def saved():
        return log.read_text().count('"page":') if log.exists() else 0

    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        before = saved()
        with brake.holding(after=5):
            ended = run_until(lambda before=before: saved() > before, number, command, **options)
        assert (ended, written()) == (status, {})
    with log.open("a") as file:
        file.write('{"pa')
    done = subprocess.run(command, stdout=subprocess.PIPE, **options)
    assert (done.returncode, saved()) == (0, 12), done.stderr
    assert json.loads(done.stdout)["documents"][0]["output"] == "out/a.md"
    assert written() == {"a.md": "\n\n".join(["read"] * 12) + "\n"}
