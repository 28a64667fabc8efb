"""`replay crash`, `minimize` and `run` against an engine that is known only by its address."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from replay.sources import open_source
from tests.support.load import noise_url
from tests.support.server import environment
from tests.support.upstreams import StandIn


def replay(*arguments):
    command = [sys.executable, "-m", "vlserve", "replay", *map(str, arguments)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    print(done.stderr)
    done.json = json.loads(done.stdout) if "--json" in arguments and done.stdout else None
    return done


def launching(stand_in):
    return "--url", stand_in.url, "--launch", stand_in.command, "--json"


def log_of(folder, contents, gap=None):
    """A batch file, or with `gap` a log with times."""
    lines = [
        {
            "custom_id": f"r{number}",
            "body": {"model": "m", "messages": [{"role": "user", "content": c}], "max_tokens": 8},
            **({"timestamp": 1.7e9 + number * gap} if gap else {}),
        }
        for number, c in enumerate(contents)
    ]
    (path := folder / "requests.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    return path


def prompts(bundle):
    files = sorted((bundle / "bodies").iterdir())
    return [json.loads(file.read_text())["messages"][0]["content"] for file in files]


def test_a_fatal_pair_in_200_shrinks_to_those_two_and_to_their_fatal_words(tmp_path):
    contents = [f"Request number {number} of many." for number in range(200)]
    for number in (17, 150):
        contents[number] += " And then [[fault:pair]] at last."
    stand_in, out = StandIn(tmp_path, "--step", 0.01), tmp_path / "small"
    done = replay("minimize", log_of(tmp_path, contents), *launching(stand_in), "--out", out)
    assert done.returncode == 0
    assert (done.json["requests_before"], done.json["request_ids"]) == (200, ["r17", "r150"])
    assert prompts(out) == ["[[fault:pair]]"] * 2
    report = (out / "report.md").read_text()
    assert "at the same time" in report and "IndexError: a planted fault" in report
    assert "stand_in.py" not in report + (out / "manifest.json").read_text()
    again = replay("crash", out, *launching(stand_in))
    assert (again.returncode, again.json["fault"]) == (1, "death")
    assert sorted(again.json["request_ids"]) == ["r150", "r17"]
    assert not stand_in.survivors()
    assert "give --url and --launch" in replay("crash", out).stderr


def test_a_flaky_fault_is_tried_again_and_shrinks_as_far(tmp_path):
    log = log_of(tmp_path, ["One", "Two", "[[fault:flaky]]", "Four"])
    stand_in, out = StandIn(tmp_path, "--dialect", "sglang"), tmp_path / "small"
    done = replay("minimize", log, *launching(stand_in), "--out", out)
    assert done.json["request_ids"] == ["r2"]
    assert "flaky" in done.json["notes"][0] and "flaky: it" in (out / "report.md").read_text()


def test_a_fatal_image_becomes_a_blank_one_and_the_text_goes(tmp_path):
    images = [{"type": "image_url", "image_url": {"url": noise_url(1, (w, 40))}} for w in (50, 61)]
    log = log_of(tmp_path, ["Hello", [*images, {"type": "text", "text": "A private letter"}]])
    stand_in, out = StandIn(tmp_path, "--fatal-width", 61), tmp_path / "small"
    done = replay("minimize", log, *launching(stand_in), "--out", out)
    assert (done.json["images_before"], done.json["images_after"]) == (2, 1)
    (image,) = map(Image.open, (out / "media").iterdir())
    assert (image.width, len(image.getcolors())) == (61, 1)
    assert "private" not in (out / "requests.jsonl").read_text()


@pytest.mark.parametrize(
    ("text", "status", "fault"),
    [("[[fault:livelock]]", 1, "hang"), ("[[fault:cut]]", 1, "stall"), ("[[fault:fail]]", 0, None)],
)
def test_crash_says_what_became_of_the_engine(tmp_path, text, status, fault):
    log = log_of(tmp_path, ["Hello", text], gap=3600)  # an idle hour is skipped
    timeout = 2 if fault == "hang" else 30
    flags = (*launching(StandIn(tmp_path)), "--watchdog-timeout", timeout, "--tries", 1)
    done = replay("crash", log, *flags)
    assert (done.returncode, done.json["fault"]) == (status, fault)
    assert done.json["request_ids"] == ["r1"] * status


def test_run_says_when_the_server_died_and_what_was_in_flight(tmp_path):
    log = log_of(tmp_path, ["Hello", "[[fault:fail]]", "[[fault:segv@2]]", "Too late"])
    with StandIn(tmp_path) as stand_in:
        flags = ("--concurrency", 1, "--out", tmp_path / "run", "--json")
        done = replay("run", log, "--url", stand_in.url, *flags)
    assert (done.returncode, done.json["died"]["request_ids"]) == (1, ["r2"])
    assert "The server died after" in done.stderr
    with open_source(tmp_path / "run") as source:
        assert [source.requests[key].id for key in source.suspects] == ["r2"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("crash", "--launch", "x"), "--launch needs --url"),
        (("crash", "--url", "127.0.0.1:1", "--last", 3), "--last is for vlserve's own"),
        (("minimize", "--url", "127.0.0.1:1", "--out", "o"), "--url needs --launch"),
    ],
)
def test_flags_that_do_not_go_together_get_one_line(tmp_path, flags, words):
    done = replay(*flags, log_of(tmp_path, ["Hello"]))
    assert done.returncode == 2 and words in done.stderr
