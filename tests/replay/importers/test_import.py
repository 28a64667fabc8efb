import gzip
import json
import random
import subprocess
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from replay.client import CHAT, COMPLETIONS
from replay.importers import lines as log_lines
from replay.importers.convert import convert
from replay.sources import open_source
from tests.support import server_logs as logs
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, Server, environment
from tests.support.server_logs import PLACE, PNG, URL, ImageData, chat, chatml, engine_request
from vlserve.errors import UsageError
from vlserve.journal import bodies

AWKWARD = "It's \"here\"\\n\n\t é🦩\x00), out={'a': 1} Receive: obj=GenerateReqInput(rid='x')"
both = pytest.mark.parametrize("sglang", [logs.sglang_text, logs.sglang_json])


@pytest.fixture
def read(tmp_path_factory):
    """Imports lines, or a file's bytes, and opens the capture again."""

    def read(log):
        folder = tmp_path_factory.mktemp("import")
        data = log if isinstance(log, bytes) else "".join(f"{line}\n" for line in log).encode()
        (folder / "server.log").write_bytes(data)
        read.counts = convert([folder / "server.log"], folder / "capture")
        with open_source(folder / "capture") as source:
            return [
                SimpleNamespace(
                    **{name: getattr(r, name) for name in ("id", "endpoint", "time", "incomplete")},
                    body=bodies.join(r, source.file),
                    outcome=source.outcomes.get(key),
                    text=source.outcomes[key].choices[0].text if key in source.outcomes else None,
                )
                for key, r in source.requests.items()
            ]

    return read


@both
def test_sglangs_three_lines_are_one_request(read, sglang):
    obj = engine_request("r1", chatml(PLACE + AWKWARD), [ImageData(URL)])
    log = [sglang("Receive OpenAI", chat(AWKWARD, URL)), sglang("Receive", obj)]
    (request,) = read([*log, sglang("Finish", obj, logs.engine_output(AWKWARD))])
    assert (request.body, request.text) == (chat(AWKWARD, URL), AWKWARD)
    assert (request.outcome.duration, request.outcome.choices[0].token_ids) == (1.5, (5, 6))
    assert int(request.time) == datetime(2026, 3, 1, 10).timestamp()
    assert read.counts == {"requests": 1, "incomplete": 0, "skipped_lines": 0}


@both
def test_a_cut_answer_is_left_out_with_a_warning(read, sglang, capsys):
    obj = engine_request("r1", chatml("Hi"))
    (request,) = read([sglang("Receive", obj), sglang("Finish", obj, logs.engine_output("a"))[:-9]])
    assert (request.incomplete, request.outcome) == (None, None)
    assert "server.log:2: the line is cut short" in capsys.readouterr().err


@both
def test_interleaved_and_refused_requests_keep_their_own_answers(read, sglang):
    texts = ["refused", "cat", "a cat sat", "dog"]
    log = [sglang("Receive OpenAI", chat(text)) for text in texts]
    objs = [engine_request(text, chatml(text)) for text in ("a cat sat", "dog", "cat")]
    log += [sglang("Receive", obj) for obj in objs]
    log += [sglang("Finish", obj, logs.engine_output(obj["rid"])) for obj in reversed(objs)]
    assert [request.text for request in read(log)] == [None, *texts[1:]]


@both
@pytest.mark.parametrize("kind", ["Receive", "Finish"])
def test_a_rendered_prompt_becomes_the_chat_that_it_was(read, sglang, kind):
    obj = engine_request("r1", chatml(f"{PLACE}What is <|image_pad|>?"), [ImageData(URL)])
    (request,) = read([sglang(kind, obj)])
    assert request.body == chat("What is <|image_pad|>?", URL) | {"temperature": 0}
    assert (request.id, request.endpoint, request.incomplete) == ("r1", CHAT, None)


@pytest.mark.parametrize("image", [URL, [URL], [[URL]], URL.partition(",")[2], PNG])
def test_sglangs_ways_of_giving_an_image(read, image):
    prompt = "<|im_start|>User:<image>Hi<end_of_utterance>\nAssistant:"
    (request,) = read([logs.sglang_text("Receive", engine_request("r", prompt, image))])
    picture, text = request.body["messages"][0]["content"]
    assert picture["image_url"]["url"].partition(",")[2] == URL.partition(",")[2]
    assert (text["text"], request.incomplete) == ("Hi", None)


def test_level_2_keeps_an_image_only_in_a_text_logs_list(read):
    listed, bare = (engine_request("r", chatml(PLACE), images) for images in ([URL], URL))
    log = [logs.sglang_text("Receive", obj, level=2) for obj in (listed, bare)]
    log += [logs.sglang_json("Receive", listed, level=2)]
    log += [logs.sglang_json("Receive OpenAI", chat("Hi", URL), level=2)]
    cut = "the log cut out the middle of an image"
    assert [request.incomplete for request in read(log)] == [None, cut, cut, cut]


@both
def test_a_batch_is_one_request_for_each_prompt(read, sglang):
    params = [{"n": 2, "max_new_tokens": 3, "regex": "a+"}] * 4
    obj = engine_request(list("abcd"), ["One", "Two"] * 2, [None] * 4, sampling_params=params)
    piece = engine_request("new id", "One", sampling_params=params[0])
    first, second = read([sglang("Receive", obj), sglang("Finish", piece, logs.engine_output("a"))])
    assert (first.body["prompt"], second.body["prompt"]) == ("One", "Two")
    assert (second.endpoint, second.body["structured_outputs"]) == (COMPLETIONS, {"regex": "a+"})


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (logs.sglang_text("Receive", {"rid": "r", "stream": True}), "no prompt"),
        (logs.sglang_text("Receive", {"rid": "r", "text": chatml(PLACE)}), "left out"),
        (logs.sglang_text("Receive", engine_request("r", chatml(PLACE), ["/a/b.png"])), "left out"),
        (logs.sglang_text("Receive", engine_request("r", chatml(PLACE), [object()])), "left out"),
        (logs.sglang_text("Receive", engine_request("r", chatml(PLACE * 2), [URL])), "not match"),
        (logs.sglang_text("Receive", engine_request("r", "USER: <image>", [URL])), "template"),
        (logs.sglang_text("Receive", engine_request("r", chatml("a" * 3000)), level=2), "middle"),
        (logs.sglang_json("Receive", engine_request("r", chatml("a" * 3000)), level=2), "middle"),
        (logs.sglang_text("Receive", {"rid": "r", "input_ids": [1] * 3000}, level=2), "middle"),
        (logs.sglang_text("Receive", engine_request("r", "Hi", video_data=["a.mp4"])), "video"),
        (logs.vllm_old("chatcmpl-1", chatml(PLACE + "Hi")), "left out"),
        (logs.vllm_old("chatcmpl-1", "<start_of_turn>user <start_of_image>"), "left out"),
        (logs.vllm_old("chatcmpl-1", chatml("Hello")[:20]), "--max-log-len"),
        (logs.vllm_old("chatcmpl-1", None, [1, 2]), "only token ids"),
        (logs.vllm_request("chatcmpl-1", chatml("Hi"))[0], "cut short"),
        (logs.vllm_request("chatcmpl-1", chatml("Hi"))[1], "no prompt"),
        (logs.vllm_body("1", chat("Hi", URL), keep=500), "cut short"),
        (json.dumps(chat("Hi", URL[:100] + "...")), "middle of an image"),
        (json.dumps(chat("\ud83e")), "not UTF-8"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_a_log_lost_makes_a_request_incomplete(read, line, why, capsys):
    (request,) = read([line])
    assert why in request.incomplete
    assert read.counts["incomplete"] == 1
    assert "server.log:1: request " in capsys.readouterr().err


@pytest.mark.parametrize("keep", [-1, None], ids=["no closing brace", "whole"])
@pytest.mark.parametrize("name", ["chatcmpl-abc", "chatcmpl-from-a-header"])
def test_vllms_lines_are_one_request(read, keep, name):
    body = chat(AWKWARD, URL) | {"stream_options": {"include_usage": True}}
    log = [logs.vllm_body("abc", body, keep), *logs.vllm_request(name, chatml(PLACE + AWKWARD))]
    log += [logs.vllm_answer(name, "A", " (streaming delta)")]
    log += [logs.vllm(f"Generated response {name} details: output_token_ids: [3, 4]")]
    (request,) = read([*log, logs.vllm_answer(name, "A cat", " (streaming complete)")])
    assert (request.body, request.incomplete, request.text) == (body, None, "A cat")
    assert (request.outcome.duration, request.outcome.choices[0].token_ids) == (2, (3, 4))


def test_vllm_without_bodies_gives_prompts_and_parameters(read):
    log = [*logs.vllm_request("chatcmpl-1", chatml(AWKWARD)), logs.vllm_old("cmpl-2-0", "<image>")]
    new, old, ids = read([*log, logs.vllm_old("cmpl-3-0", None, [0, 5])])
    assert new.body == chat(AWKWARD) | logs.FIELDS
    assert (old.endpoint, old.body) == (COMPLETIONS, {"prompt": "<image>"} | logs.FIELDS)
    assert (ids.body["prompt"], read.counts["incomplete"]) == ([0, 5], 0)


def test_a_body_cut_by_max_log_len_is_not_mended_with_a_brace(read):
    body = {"prompt": "Hi", "max_tokens": 128}
    start = logs.vllm("non-default args: {'model': 'm', 'max_log_len': 29}")
    (request,) = read([start, logs.vllm_body("1", body, keep=29)])
    assert "--max-log-len" in request.incomplete


SAMPLES = [
    logs.sglang_text("Receive", engine_request("r", chatml(PLACE + "Hi"), [ImageData(URL[:62])])),
    logs.sglang_text("Receive OpenAI", chat("Hi", URL[:62])),
    logs.sglang_json("Receive", engine_request("r", chatml("Hi"))),
    logs.vllm_body("1", chat("Hi")),
    logs.vllm_old("cmpl-1-0", "Hi"),
    json.dumps({"custom_id": "a", "method": "POST", "url": CHAT, "body": chat("Hi")}),
]


@pytest.mark.parametrize("line", SAMPLES, ids=range(len(SAMPLES)))
def test_a_last_line_cut_anywhere_is_never_another_whole_request(read, line):
    (whole,) = read([line])
    for end in range(1, len(line), 7):
        *_, last = read(f'{{"prompt": "first"}}\n{line[:end]}'.encode())
        assert last.incomplete or last.body in (whole.body, {"prompt": "first"})


def test_damage_of_any_kind_gives_a_capture_that_opens(read):
    draw, log = random.Random(1), []
    finish = [logs.sglang_json, logs.sglang_text]
    lines = SAMPLES + [
        f("Finish", engine_request("r", "a"), logs.engine_output("b")) for f in finish
    ]
    junk = [
        "",
        "[",
        "]",
        "None",
        "null",
        "{}",
        "[]",
        "-1",
        "1e999",
        "'",
        '"',
        "\\",
        "[[1]]",
        "9" * 30,
    ]
    for _ in range(1500):
        words = draw.choice(lines).replace("=", "= ").split(" ")
        at = draw.randrange(len(words))
        words[at] = draw.choice(junk) + draw.choice(["", ",", words[at]])
        log.append(" ".join(words).replace("= ", "="))
    assert len(read(log)) == read.counts["requests"] > 500


def docker(line):
    stamp = {"stream": "stderr", "time": "2026-03-01T09:00:00.123456789Z"}
    return [json.dumps({"log": piece} | stamp) for piece in (line[:90], line[90:] + "\n")]


def containerd(line):
    stamp = "2026-03-01T09:00:00.123456789Z"
    return [
        f"{stamp} stderr P {line[:90]}",
        f"{stamp} stdout F noise",
        f"{stamp} stderr F {line[90:]}",
    ]


def compose(line):
    return [f"\x1b[36mllm-1  |\x1b[0m 2026-03-01T10:00:00.123+01:00 [wrapper] INFO {line}\x1b[0m"]


@pytest.mark.parametrize("wrap", [docker, containerd, compose])
@pytest.mark.parametrize("line", SAMPLES[:5], ids=range(5))
def test_prefixes_and_wrappers_change_nothing_but_the_time(read, wrap, line):
    (plain,), (wrapped,) = read([line]), read(wrap(line))
    assert (wrapped.body, wrapped.incomplete) == (plain.body, None)
    if wrap is not compose or not line.startswith("{"):
        assert int(wrapped.time) == datetime(2026, 3, 1, 9, tzinfo=UTC).timestamp()


def test_tracebacks_and_other_lines_are_skipped(read):
    noise = [
        logs.sglang_json(
            "Receive", engine_request("e", "a", sampling_params={"max_new_tokens": 0})
        ),
        "Traceback (most recent call last):",
        '    f"Receive: obj={_dataclass_to_string_truncated(obj, max_length)}"',
        '    "Received request %s: prompt: %r, "',
        logs.vllm(
            "Received request embd-1: prompt: 'a', params: PoolingParams(), lora_request: None."
        ),
        '{"custom_id": "e", "url": "/v1/embeddings", "body": {"model": "m", "input": "a"}}',
    ]
    read([*noise, "", SAMPLES[0]])
    assert read.counts == {"requests": 1, "incomplete": 0, "skipped_lines": 6}


BODIES = [chat(AWKWARD, URL), {"prompt": "Once"}]
LINES = "".join(json.dumps(body, ensure_ascii=False) + "\n" for body in BODIES)


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.replace("\n", "").encode(),
        gzip.compress(LINES.encode("utf-16")),
        bytes(70_001) + LINES.encode(),
        json.dumps(BODIES).encode(),
        json.dumps(BODIES, indent=2).encode(),
        "\n".join(json.dumps(body, indent=2) for body in BODIES).encode(),
        "\n".join(json.dumps({"custom_id": "same", "body": body}) for body in BODIES).encode(),
    ],
    ids=[
        "lines",
        "windows",
        "no breaks",
        "gzip",
        "hole",
        "array",
        "pretty array",
        "pretty",
        "batch",
    ],
)
def test_files_of_bodies(read, data):
    found = [(request.endpoint, request.body, request.incomplete) for request in read(data)]
    assert found == [(CHAT, BODIES[0], None), (COMPLETIONS, BODIES[1], None)]


def test_a_cut_gzip_file_gives_what_it_has_and_names_the_place(read, capsys):
    text = "".join(json.dumps({"prompt": f"{number} {URL}"}) + "\n" for number in range(100))
    data = gzip.compress(text.encode())
    assert 10 < len(read(data[: len(data) * 3 // 4])) < 100
    assert (
        f"server.log:{read.counts['requests'] + 1}: the file is damaged" in capsys.readouterr().err
    )


def test_an_overlong_line_is_incomplete_and_the_next_is_read(read, monkeypatch):
    monkeypatch.setattr(log_lines, "MAX_LINE", 1000)
    assert [bool(request.incomplete) for request in read(LINES.encode())] == [True, False]


def test_when_nothing_is_found_the_flags_are_named_and_nothing_is_written(tmp_path):
    (tmp_path / "a.log").write_text('INFO: "POST /v1/chat/completions HTTP/1.1" 200 OK\n')
    with pytest.raises(UsageError, match=r"a\.log.*--log-requests-level 3.*--enable-log-requests"):
        convert([tmp_path / "a.log"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_rotated_log_is_imported_and_its_whole_requests_are_served(tmp_path):
    def replay(*arguments):
        command = [sys.executable, "-m", "vlserve", "replay", *map(str, arguments), "--json"]
        done = subprocess.run(command, capture_output=True, env=environment(), cwd=tmp_path)
        return json.loads(done.stdout)

    details, received = logs.vllm_request("chatcmpl-1", chatml("Hi"))
    rest = [received, SAMPLES[2], SAMPLES[4], logs.vllm_old("chatcmpl-2", chatml(PLACE)), "noise"]
    (tmp_path / "a.log.1.gz").write_bytes(gzip.compress(f"{details}\n".encode()))
    (tmp_path / "a.log").write_text("\n".join(rest))
    with Server(tiny("idefics3"), runner=FAKE) as server:
        counts = replay("import", "a.log.1.gz", "a.log", "--out", "capture")
        assert counts == {"requests": 4, "incomplete": 1, "skipped_lines": 1}
        assert replay("run", "capture", "--url", server.url, "--concurrency", 2)["failed"] == 0
        assert server.metric("vllm:request_success_total") == 3
