import json
import re
from itertools import islice

import pytest
from click.testing import CliRunner

from replay.bench import pdf, run, workloads
from replay.bench.command import bench
from replay.bench.inputs import Inputs
from replay.bench.pages import pages, word_error_rate
from replay.client import Reply
from tests.support import server_faults as faults
from tests.support.checkpoints import tiny
from tests.support.proxy import Proxy, Response
from tests.support.server import FAKE, Server
from vlserve.errors import UsageError
from vlserve.multimodal.decoders import open_document

SMALL = ["--output-tokens", "8", "--prompt-tokens", "150", "--image-size", "96x64"]
ONCE = ["--repeats", "1", "--warmup", "0"]


@pytest.fixture(scope="module")
def servers():
    first, second = (Server(tiny("idefics3"), runner=FAKE, wait=False) for _ in range(2))
    with first, second:
        first.wait_ready(), second.wait_ready()
        yield first, second


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(run, "SETTLE_SECONDS", 0)


def invoke(urls, *arguments):
    flags = [flag for url in urls for flag in ("--url", url)]
    return CliRunner().invoke(bench, [*flags, *SMALL, *arguments], catch_exceptions=False)


def test_every_workload_is_timed_on_every_server(servers):
    done = invoke([server.url for server in servers], "--repeats", "2", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["problems"]) == (0, [])
    found = {workload["name"]: workload["servers"] for workload in report["workloads"]}
    assert list(found) == ["image", "prompt", "streams-1", "streams-10", "second-turn", "mixed"]
    for first, second in found.values():
        assert first["prompt_tokens"] == second["prompt_tokens"]
        for base, metric in zip(first["metrics"], second["metrics"], strict=True):
            assert len(metric["samples"]) == 2
            # The fake model is so quick that each stream may arrive in one piece.
            unpaused = metric["name"] == "longest pause" and 0 in (base["median"], metric["median"])
            assert metric["ratio"] is None if unpaused else metric["ratio"] > 0
    assert found["prompt"][0]["prompt_tokens"] == pytest.approx(150, rel=0.4)
    assert found["second-turn"][0]["cached_tokens"] > 64 > found["image"][0]["cached_tokens"]
    assert [metric["name"] for metric in found["mixed"][0]["metrics"]] == ["total", "longest pause"]


def test_servers_take_turns_on_the_same_inputs_which_never_repeat(servers):
    order = []

    def noting(name):
        return faults.rewrites(lambda call: faults.images(call) and order.append(name))

    with Proxy(servers[0].url, noting("a")) as a, Proxy(servers[1].url, noting("b")) as b:
        for _ in range(2):
            assert invoke([a.url, b.url], "--workload", "image", "--repeats", "2").exit_code == 0
    assert "".join(order) == "baabba" * 2
    assert [call.body for call in a.calls] == [call.body for call in b.calls]
    urls = [image["url"] for call in a.calls for image in faults.images(call)]
    assert len(set(urls)) == 6
    openings = [" ".join(faults.texts(call).split()[:4]) for call in a.calls if call.body]
    assert len(set(openings)) == len(openings)


def test_a_hundred_streams_are_shown_as_a_table(servers):
    done = invoke([servers[0].url], "--workload", "streams", "--streams", "100", *ONCE)
    assert done.exit_code == 0
    assert "streams-100   total, tokens/s" in done.stdout


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (faults.in_usage(prompt_tokens=3), "3 prompt tokens, but"),
        (faults.in_usage(completion_tokens=5), "generated 5 tokens where 8"),
        (faults.in_usage(prompt_tokens_details={"cached_tokens": 999}), "from its cache"),
        (faults.fails(faults.after(2), 500, "boom"), "HTTP 500: boom"),
    ],
)
def test_unequal_work_gets_no_ratio(servers, fault, said):
    with Proxy(servers[1].url, fault) as proxy:
        done = invoke([servers[0].url, proxy.url], "--workload", "streams", "--streams", "2", *ONCE)
    assert done.exit_code == 1
    assert said in done.stdout
    assert not re.search(r"\dx", done.stdout)


def test_a_server_that_counts_no_tokens_cannot_be_timed(servers):
    with pytest.raises(UsageError, match="no token counts"):
        invoke([servers[0].url], "--extra-body", '{"stream_options": null}')


def test_one_server_is_not_compared_with_its_own_cache(servers):
    with pytest.raises(UsageError, match="named twice"):
        invoke([servers[0].url, f"{servers[0].url}/v1"])


def test_figures_follow_from_the_times():
    def reply(started, times, tokens):
        usage = {"prompt_tokens": 100, "completion_tokens": tokens}
        return Reply(started=started, times=times, elapsed=times[-1], usage=usage)

    slow, fast = reply(0, [2, 3, 6], 3), reply(1, [0.5, 1, 1.5], 9)
    assert workloads.PREFILL.of([slow]) == 50
    assert workloads.DECODE.of([slow]) == 0.5
    assert workloads.TOTAL.of([slow, fast]) == 2
    assert workloads.LONGEST_PAUSE.of([slow, fast]) == 3
    for metric in (workloads.FIRST_TOKEN, workloads.PREFILL):
        assert run.figures(metric, run.Timed([[fast]]), run.Timed([[slow]]))["ratio"] == 4
    assert run.percentiles(list(range(1, 201))) == {"p50": 100, "p90": 180, "p99": 198, "max": 200}


@pytest.mark.parametrize(
    ("times", "base_times", "ratio"),
    [([1, 2], [1, 4], 3), ([1, 1], [1, 4], None), ([1, 2], [4, 4], None), ([1], [4], None)],
)
def test_pauses_are_compared_only_if_both_servers_paused(times, base_times, ratio):
    timed, baseline = (run.Timed([[Reply(times=each)]]) for each in (times, base_times))
    assert run.figures(workloads.LONGEST_PAUSE, timed, baseline)["ratio"] == ratio


def test_pages_end_by_themselves_and_only_scans_lack_the_text_layer():
    truth = next(Inputs(seed=1).pages()).text

    def reads(left_out, finish_reason="stop"):
        def reply(call):
            text, prompt = truth.split()[left_out:], len(str(call.body.get("messages")))
            choice = {"delta": {"content": " ".join(text)}, "finish_reason": finish_reason}
            usage = {"prompt_tokens": prompt, "completion_tokens": len(text)}
            return Response.events({"choices": [choice], "usage": usage}, "[DONE]")

        return Proxy(fault=reply)

    flags = ["--model", "docling", "--seed", "1", "--json", *ONCE, "--workload", "pages"]
    with reads(0) as right, reads(5) as near, reads(99) as short, reads(0, "length") as cut:
        done = invoke([s.url for s in (right, near, short, cut)], *flags, "--workload", "scans")
    page, scan = (call.body for call in right.calls[-2:])
    assert page["prediction"]["content"] == truth and "prediction" not in scan
    assert "ignore_eos" not in page and page["messages"][0]["content"][1]["text"].endswith(
        "docling."
    )
    for workload in json.loads(done.stdout)["workloads"]:
        servers = workload["servers"]
        assert [s["word_error_rate"] * len(truth.split()) for s in servers] == pytest.approx(
            [0, 5, 99, 0]
        )
        assert [bool(s["metrics"][0]["ratio"]) for s in servers] == [True, True, False, False]


def test_a_pages_true_text_is_its_text_layer_and_markup_is_no_error():
    for page in islice(pages(seed=2), 3):
        assert open_document(pdf.write([page.content])).text(0) == page.text
    assert word_error_rate("a b c d", "<text><loc_1>a</text> ## x | c |---| d e") == 0.5
