"""Lines as the servers print them.

The two `*-classes.log` files are what vLLM 0.35.0's and SGLang 1.0.1's own request classes and
loggers printed for the bodies in `sent.json`, then for token counts, an embedding and a fatal step.
"""

import json
from pathlib import Path

import pytest

from replay.sources import open_source
from tests.support.recordings import question, replay
from tests.support.server_logs import vllm_old
from vlserve.journal import bodies

LOGS = Path(__file__).with_name("logs")


def imported(path):
    with open_source(path) as source:
        return source, [bodies.join(request, source.file) for request in source.requests.values()]


def written(tmp_path, *lines):
    (tmp_path / "a.log").write_text("".join(f"{line}\n" for line in lines))
    return tmp_path / "a.log"


def test_vllms_classes_give_back_the_clients_bodies_and_nothing_else():
    assert imported(LOGS / "vllm-classes.log")[1] == json.loads((LOGS / "sent.json").read_text())


def test_sglangs_classes_give_back_the_clients_bodies_and_nothing_else():
    sent = json.loads((LOGS / "sent.json").read_text())
    sent[0]["messages"][0]["content"][0]["image_url"]["detail"] = "auto"
    # A completion's sampling defaults are not the checkpoint's, so they stay.
    sent[3] |= {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert imported(LOGS / "sglang-classes.log")[1] == sent


def test_what_a_client_set_is_kept(tmp_path):
    _, (schema, regex) = imported(LOGS / "sglang-schema-and-regex.log")
    assert schema["response_format"] == imported(LOGS / "vllm-schema.log")[1][0]["response_format"]
    assert schema["response_format"]["json_schema"].keys() == {"name", "schema", "strict"}
    assert regex.keys() == {"messages", "model", "max_tokens", "regex"}
    body = {"prompt": "a", "logprobs": 0, "n": 2, "return_token_ids": True, "stream": True}
    assert imported(written(tmp_path, f"Receive OpenAI: obj={body}"))[1] == [body]


def test_a_probe_is_no_request_and_takes_no_ones_body():
    source, found = imported(LOGS / "sglang-health-probe.log")
    assert found == [question("Name a colour", model="m", max_tokens=4)]
    assert [outcome.choices[0].text for outcome in source.outcomes.values()] == ["Blue"]


@pytest.mark.parametrize("lines", [1, 2, 3])
def test_a_token_count_is_no_request_wherever_the_log_ends(tmp_path, lines):
    log = (LOGS / "vllm-tokenize.log").read_text().splitlines()[:lines]
    assert imported(written(tmp_path, '{"prompt": "a"}', *log))[1] == [{"prompt": "a"}]


def test_a_fatal_step_makes_its_requests_suspects(tmp_path):
    shown = replay("show", LOGS / "vllm-classes.log", "--json").json
    assert [entry["suspect"] for entry in shown["entries"]] == [True, False, False, True]
    assert [fault["kind"] for fault in shown["faults"]] == ["exception"]
    alone = replay("show", LOGS / "vllm-fatal-step.log").out
    assert alone.splitlines()[1].split()[1:3] == ["chatcmpl-r3", "suspect"]
    cut = (LOGS / "vllm-fatal-step.log").read_text().partition("sampling_params")[0]
    source, _ = imported(written(tmp_path, vllm_old("chatcmpl-r3", "Hi"), cut))
    assert source.suspects == set(source.requests) and len(source.requests) == 1


@pytest.mark.parametrize(
    "time",
    [1772359205.5, "1772359205.5", 1772359205500, "1772359205500000", 1772359205500000000],
)
def test_a_time_may_count_from_the_epoch(tmp_path, time):
    lines = [
        json.dumps({"ts": time, "prompt": "a"}),
        f"{time} host: Receive OpenAI: obj={question('b')}",
    ]
    source, _ = imported(written(tmp_path, *lines))
    assert [request.time for request in source.requests.values()] == [1772359205.5] * 2


def test_epoch_times_keep_their_distance(capsys):
    first, second = imported(LOGS / "epoch-times.jsonl")[0].requests.values()
    assert (second.time - first.time, capsys.readouterr().err) == (5.5, "")


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        ('{"timestamp": "01/03/2026 10:00", "prompt": "a"}', "'01/03/2026 10:00'"),
        ('{"time": 5.5, "prompt": "a"}', "'5.5'"),
        ("[01.03.2026 10:00:00] Receive OpenAI: obj={'prompt': 'a'}", "'01.03.2026 10:00:00'"),
    ],
)
def test_a_time_in_another_form_is_quoted_in_one_warning(tmp_path, capsys, line, quoted):
    imported(written(tmp_path, line, line))
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"a.log:1: the time {quoted}" in warning and "2 requests have none" in warning
