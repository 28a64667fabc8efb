"""Record a real server, and send the capture to others."""

import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from replay.run import Pace
from replay.sources import open_source
from tests.support.checkpoints import tiny
from tests.support.media import Host, encode, image_part, turn
from tests.support.planted import mixed_body, picture, post
from tests.support.proxy import Proxy, Response
from tests.support.recordings import CHAT, answered, question, replay, write_capture
from tests.support.server import FAKE, FAULTY_FAKE, Server, wait_for
from vlserve.journal.records import Request

KEY = "SECRET-key"


def read(folder):
    with open_source(folder) as source:
        return source


def by_id(folder):
    source = read(folder)
    return {r.id: (r, source.outcomes.get(key)) for key, r in source.requests.items()}


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        host.routes["/a.png?signature=SECRET"] = encode(picture(1))
        host.routes["/a.pdf"] = b"%PDF-1.7"
        yield host


@pytest.fixture(scope="module")
def capture(tmp_path_factory, host):
    """Its server is killed with -9 while `open` is still running."""
    folder = tmp_path_factory.mktemp("capture") / "recorded"
    flags = ("--record", folder, "--api-key", KEY, "--allowed-media-domains", "127.0.0.1")
    with Server(tiny("idefics3"), *flags, runner=FAKE) as server:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: post(server, mixed_body(n), "repeated"), range(12)))
        sampled = {"temperature": 1.0, "max_tokens": 6}
        fetched = {"messages": [turn("user", image_part(f"{host.url}/a.png?signature=SECRET"))]}
        assert post(server, fetched | sampled | {"n": 2}, "fetched").status_code == 200
        refused = {"messages": [turn("user", image_part(f"{host.url}/a.pdf"))]}
        assert post(server, refused, "no-image").status_code == 400
        absent = {"messages": [turn("user", image_part(f"{host.url}/b.png?signature=SECRET"))]}
        assert post(server, absent, "absent").status_code == 400
        server.http.post(CHAT, content=b"{not json", headers={"x-request-id": "broken"})
        completion = {"prompt": "Once", **sampled}
        server.http.post("/v1/completions", json=completion, headers={"x-request-id": "plain"})
        endless = question("[[slow:0.01]]", stream=True, temperature=1.0, max_tokens=3000)
        with server.http.stream("POST", CHAT, json=endless, headers={"x-request-id": "left"}) as r:
            next(line for number, line in enumerate(r.iter_lines()) if number > 6)
        wait_for(lambda: by_id(folder)["left"][1])
        endless |= {"messages": question("[[slow:0.3]]")["messages"], "max_tokens": 2}
        with server.http.stream("POST", CHAT, json=endless, headers={"x-request-id": "open"}):
            server.kill()
    return folder


@pytest.fixture(scope="module")
def other():
    flags = ("--max-num-seqs", "3", "--served-model-name", "upgraded")
    with Server(tiny("idefics3"), *flags, runner=FAULTY_FAKE) as server:
        yield server


def test_everything_is_recorded_but_secrets(capture):
    found = by_id(capture)
    assert len(read(capture).requests) == 19
    assert {
        name: outcome and (outcome.end, outcome.status)
        for name, (_, outcome) in found.items()
        if name != "open"
    } == {
        "repeated": ("answered", None),
        "fetched": ("answered", None),
        "no-image": ("error", 400),
        "absent": ("error", 400),
        "broken": ("error", 400),
        "plain": ("answered", None),
        "left": ("left", None),
    }
    assert [name for name, (request, _) in found.items() if request.incomplete] == ["absent"]
    manifest = read(capture).manifests[-1]
    assert (manifest.model, manifest.engine["backend"]) == (str(tiny("idefics3")), "fake")
    for path in (capture, *capture.rglob("*")):
        assert path.stat().st_mode & 0o077 == 0
        assert path.is_dir() or b"SECRET" not in path.read_bytes()


def test_a_replay_gets_the_same_answers_and_fetches_nothing(capture, other, host, tmp_path):
    host.seen.clear()
    done = replay("run", capture, "--url", other.url, "--speed", "20", "--out", tmp_path, "--json")
    assert done.status == 0
    counts = {name: done.json[name] for name in ("requests", "failed", "different", "skipped")}
    assert counts == {"requests": 19, "failed": 0, "different": 0, "skipped": 1}
    assert done.json["identical"] >= 17
    assert host.seen == []
    recorded, replayed = by_id(capture)["left"][1], by_id(tmp_path)["left"][1]
    assert replayed.end == "left"
    assert replayed.choices[0].token_ids == recorded.choices[0].token_ids
    again = replay("diff", capture, tmp_path, "--json")
    assert (again.status, again.json["identical"]) == (0, done.json["identical"])


def test_the_first_token_that_differs_is_reported(other, tmp_path):
    body = question("[[say:abcdef]]", return_token_ids=True)
    tokens = post(other, body, "probe").json()["choices"][0]["token_ids"]
    changed = answered("abcXef", (*tokens[:3], 0, *tokens[4:]))
    write_capture(
        tmp_path, ("same", body, answered("abcdef", tuple(tokens))), ("changed", body, changed)
    )
    done = replay("run", tmp_path, "--url", f"{other.url}/v1", "--concurrency", "2", "--json")
    assert (done.status, done.json["identical"], done.json["different"]) == (1, 1, 1)
    (finding,) = done.json["findings"]
    assert (finding["request_id"], finding["first_different_token"]) == ("changed", 3)
    text = replay("run", tmp_path, "--url", other.url).out
    assert "from token 3: 'Xef' became 'def'" in text
    assert "recorded" in text
    assert "p99" in text


def test_failures_and_hangs_are_reported(other, tmp_path):
    requests = [question("[[slow:0.2]]", max_tokens=500), question("[[fault:nan]]")]
    write_capture(tmp_path, *((f"r{n}", body, answered("a")) for n, body in enumerate(requests)))
    done = replay("run", tmp_path, "--url", other.url, "--deadline", "2", "--json")
    assert (done.status, done.json["failed"]) == (1, 2)
    assert done.json["findings"][0]["reason"].startswith("hung")


def test_a_bundle_and_a_file_of_bodies_are_sources_too(other, tmp_path):
    assert post(other, question("calm", temperature=1.0, max_tokens=5), "calm").status_code == 200
    assert post(other, question("[[fault:nan@2]] two"), "poison").status_code == 500
    bundle = max((other.data_dir / "crashes").iterdir())
    lines = (bundle / "requests.jsonl").read_text().splitlines()
    listed = replay("show", bundle).out
    assert "suspect" in next(line for line in listed.splitlines() if " poison " in line)
    keys = [json.loads(x)["key"] for x in lines if '"id":"calm"' in x or '"id":"poison"' in x]
    manifest = json.dumps({"type": "manifest", "version": 1, "created": 0, "source": "serve"})
    kept = [line for line in lines if json.loads(line)["key"] in keys]
    (tmp_path / "two.jsonl").write_text("\n".join([manifest, *kept]))
    done = replay("run", tmp_path / "two.jsonl", "--url", other.url, "--json")
    assert (done.json["identical"], done.json["failed"]) == (1, 1)
    (tmp_path / "bodies.jsonl").write_text(json.dumps(question("hi", max_tokens=2)) + "\n")
    done = replay("run", tmp_path / "bodies.jsonl", "--url", other.url, "--json")
    assert (done.status, done.json["requests"], done.json["unchecked"]) == (0, 1, 1)


def test_sampled_traffic_replays_token_for_token_under_other_batch_limits(tmp_path):
    model, same = tiny("qwen2_5_vl"), ("--deterministic", "--threads", "1")
    limits = ("--max-num-seqs", "3", "--max-num-batched-tokens", "37", "--block-size", "32")
    with (
        Server(model, *same, "--record", tmp_path, wait=False) as first,
        Server(model, *same, *limits) as second,
    ):
        first.wait_ready()
        with ThreadPoolExecutor(8) as pool:
            list(
                pool.map(lambda n: post(first, mixed_body(n) | {"max_tokens": 24}, "r"), range(24))
            )
        wait_for(lambda: len(read(tmp_path).outcomes) == 24)
        done = replay("run", tmp_path, "--url", second.url, "--concurrency", "5", "--json")
    assert (done.status, done.json["identical"]) == (0, 24)
    answers = {outcome.choices[0].token_ids for outcome in read(tmp_path).outcomes.values()}
    assert len(answers) == 24


def serving(refusal, seen):
    """A server with no token ids. `refusal` may give a body's error; `seen` gets the others."""

    def answer(call):
        if not call.raw:
            return Response.of({"data": [{"id": "first"}, {"id": "second"}]})
        if message := refusal(call.body):
            return Response.error(400, message)
        seen.append((time.monotonic(), call.body))
        return Response.of({"choices": [{"message": {"content": "abcd"}, "finish_reason": "stop"}]})

    return Proxy(fault=answer)


def test_a_server_with_no_token_ids_is_compared_by_text(tmp_path):
    write_capture(
        tmp_path,
        ("a", question("a", model="second"), answered("abcd", (1, 2))),
        ("b", question("b", model="gone"), answered("abXd", (1, 3))),
        gap=2.0,
    )
    seen, began = [], time.monotonic()
    with serving(lambda body: "return_token_ids" in body and "No return_token_ids", seen) as server:
        done = replay("run", tmp_path, "--url", server.url, "--speed", "4")
    assert "from character 2" in done.out
    assert "1 identical, 1 different" in done.out
    assert sorted(body["model"] for _, body in seen) == ["first", "second"]
    assert seen[-1][0] - began >= 0.49


def test_a_refusal_that_quotes_the_body_does_not_end_the_asking_for_token_ids(tmp_path):
    bodies, seen = (question("a", max_tokens=-1), question("b")), []
    write_capture(tmp_path, *((f"r{n}", body, answered("a")) for n, body in enumerate(bodies)))
    with serving(lambda body: body.get("max_tokens") == -1 and f"Invalid: {body}", seen) as server:
        replay("run", tmp_path, "--url", server.url, "--concurrency", "1")
    assert [body.get("return_token_ids") for _, body in seen] == [True]


def test_a_replay_raises_a_low_limit_on_open_files(other, tmp_path):
    write_capture(tmp_path, ("a", question("a", max_tokens=1), answered("a")))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        replay("run", tmp_path, "--url", other.url)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 512
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_recorded_timing_is_scaled_and_long_pauses_are_cut():
    requests = [Request(key="k", id="i", endpoint=CHAT, time=t) for t in (100, 101, 101, 3701)]
    assert Pace(speed=2).offsets(requests) == [0, 0.5, 0.5, 1800.5]
    assert Pace(max_gap=5).offsets(requests) == [0, 1, 1, 6]
    assert Pace(concurrency=2).offsets(requests) is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--speed", "nan"), "finite"),
        (("--speed", "2", "--concurrency", "2"), "--concurrency"),
        (("--out", "."), "already exists"),
        (("--out", f"{__file__}/capture"), "Not a directory"),
        (("--html", "absent/page.html"), "cannot write absent/page.html"),
    ],
)
def test_a_mistake_gets_one_line(capture, other, flags, cause):
    done = replay("run", capture, "--url", other.url, *flags)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err
