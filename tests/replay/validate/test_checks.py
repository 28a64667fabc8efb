"""Every check passes on vlserve, and fails on a server that has its fault."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from replay.client import CHAT, Client
from replay.validate.checks import standard
from replay.validate.fetching import fetching_check
from replay.validate.probe import Probe
from replay.validate.run import run_checks, select
from tests.support import server_faults as faults
from tests.support.checkpoints import tiny
from tests.support.proxy import Proxy, Response
from tests.support.server import Server, environment

CHECKS = [*standard(), fetching_check("127.0.0.1")]
DEADLINE = 120
# These faults show only as a wait. It is cut short, and the check's other requests keep their time.
PATIENCE = {
    "still in_progress": DEADLINE - 0.5,  # a batch is polled until this much is left
    "beside a large schema": 0.25,
    "beside a stream": 0.25,
    "still running": 2,
    "of 5 had begun": 1,
    "of 10 had begun": 1,
}
DEADLINES = {"yet /health gives 200": 4}


@pytest.fixture(scope="module")
def server():
    with Server(tiny("idefics3"), "--allowed-media-domains", "127.0.0.1") as server:
        yield server


def validate(*arguments):
    command = [sys.executable, "-m", "vlserve", "validate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment())


async def run(server, fault, *names, deadline=DEADLINE, deterministic=False):
    with Proxy(server.url, fault) as proxy:
        probe = Probe(Client(proxy.url), deadline, deterministic)
        return await run_checks(probe, select(CHECKS, names, ()), lambda result: None)


def test_every_check_passes_on_vlserve(server):
    done = validate("--url", f"{server.url}/v1", "--media-host", "127.0.0.1", "--json")
    report = json.loads(done.stdout)
    assert [check for check in report["checks"] if check["status"] != "pass"] == []
    assert (done.returncode, report["passed"]) == (0, len(CHECKS))
    assert server.health()["restarts"] == 0
    assert server.client.files.list().data == []


def test_every_check_has_a_fault_to_find():
    assert {name for name, _, _ in faults.FAULTS} == {check.name for check in CHECKS}


@pytest.mark.parametrize(
    ("name", "fault", "said"), faults.FAULTS, ids=[f[0] for f in faults.FAULTS]
)
async def test_a_check_finds_its_fault(server, monkeypatch, name, fault, said):
    if said in PATIENCE:
        monkeypatch.setattr(Probe, "patience", PATIENCE[said])
    (result,) = await run(server, fault, name, deadline=DEADLINES.get(said, DEADLINE))
    assert result.status == "fail"
    assert said in result.detail
    assert result.request is not None


async def test_skipping_image_checks_sends_no_image(server):
    chosen = [check.name for check in select(CHECKS, (), ["*image*", "stalled-*", "client-*"])]
    results = await run(server, faults.fails(lambda call: b"image_url" in call.raw), *chosen)
    assert {result.status for result in results} == {"pass"}


@pytest.mark.parametrize(("deterministic", "status"), [(False, "pass"), (True, "fail")])
async def test_rounding_under_load_fails_only_a_deterministic_server(server, deterministic, status):
    fault = faults.shift_logprobs(1e-4, faults.after(1))
    (result,) = await run(server, fault, "greedy-under-load", deterministic=deterministic)
    assert result.status == status


async def test_a_comparison_that_cannot_tell_images_apart_is_no_pass(server):
    (result,) = await run(server, faults.drops_images(0), "image-rotation")
    assert result.status == "skip"


async def test_texts_are_compared_where_there_are_no_logprobs(server):
    def fault(call):
        call.body.pop("logprobs", None), call.body.pop("top_logprobs", None)
        return faults.decodes(faults.last_frame)(call)

    (result,) = await run(server, fault, "image-animation")
    assert (result.status, "off by 1.00" in result.detail) == ("fail", True)


async def test_a_stuck_server_costs_one_deadline_and_not_one_for_each_check(server):
    results = await run(server, faults.hangs, "usage", "stream-*", "health", deadline=1)
    assert [result.status for result in results] == ["fail", "skip", "skip", "fail"]
    assert results[1].detail == "nothing has been served since usage"


async def test_replies_of_any_shape_fail_checks_and_not_the_command(server):
    def nonsense(call):
        choice = {"text": "a", "finish_reason": "stop", "logprobs": {"content": [7]}}
        reply = {"id": [], "choices": [choice], "usage": {"prompt_tokens": 1}}
        return Response.of(reply) if call.method == "POST" else call.forward()

    results = await run(server, nonsense, "usage", "batch-ends", "image-rotation")
    assert [result.status for result in results] == ["fail"] * 3


def test_a_failure_is_printed_saved_and_written_as_junit(server, tmp_path):
    fault = faults.fails(faults.images, 500, "<b>\x1b[31m\uffff&")
    with Proxy(server.url, fault) as proxy:
        done = validate(
            *("--url", proxy.url, "--check", "usage", "--check", "image-seen"),
            *("--junit", tmp_path / "new/junit.xml", "--save-failures", tmp_path),
        )
    assert done.returncode == 1
    assert f"POST {CHAT} " in done.stdout
    assert "\x1b" not in done.stdout
    assert done.stdout.endswith("1 passed, 1 failed, 0 skipped\n")
    suite = ElementTree.parse(tmp_path / "new/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "<b>" in suite.find("testcase[@name='image-seen']/failure").get("message")
    assert server.http.post(CHAT, content=(tmp_path / "image-seen.json").read_bytes()).is_success


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "--url is needed"),
        (["--url", "localhost", "--check", "usge"], "no check is named"),
        (["--list", "--deadline", "nan"], "not a number"),
    ],
)
def test_a_mistake_is_one_line(arguments, said):
    done = validate(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert said in done.stderr
