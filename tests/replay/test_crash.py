"""From a fault in a real server to a minimal bundle."""

import base64
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from replay.bundles import read_bundle
from replay.crash import machine, rig
from replay.crash.faults import Observed
from replay.crash.machine import Overrides
from replay.crash.reduce import reduce
from replay.crash.search import Search
from tests.support import planted
from tests.support.checkpoints import tiny
from tests.support.fake_runner import load_tokenizer
from tests.support.media import Host, encode, image_part, turn
from tests.support.planted import PLANTED_FAKE, PLANTED_UNFORKABLE, bury, mixed_body, post
from tests.support.recordings import question, replay
from tests.support.server import FAKE, FAULTY_FAKE, Server, environment, wait_for
from vlserve.checkpoint import load_checkpoint
from vlserve.engine.interface import RUNNER_VARIABLE

# Long enough that a busy machine is not taken for a hang.
WATCHDOG = ("--watchdog-timeout", "3")


@pytest.fixture(scope="module")
def server():
    with Server(tiny("idefics3"), *WATCHDOG, runner=PLANTED_FAKE) as server:
        yield server


@pytest.fixture(scope="module")
def pair_bundle(server):
    """Most answers are of one token, so all 200 fit the recorded steps even if none share one."""
    for number in range(24, 200):
        assert post(server, mixed_body(number) | {"max_tokens": 1}, "brief").status_code == 200
    return bury(server, "apple", "pear", 24)


@pytest.fixture(autouse=True)
def runner(monkeypatch):
    monkeypatch.setenv(RUNNER_VARIABLE, PLANTED_FAKE)
    return lambda path: monkeypatch.setenv(RUNNER_VARIABLE, path)


def bundle_of(server, reply):
    assert reply.status_code == 500
    name = reply.json()["error"]["message"].rpartition(" ")[2].rstrip(".")
    assert name in server.log()
    return server.data_dir / "crashes" / name


def bodies_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("bodies/*.json"))]


def texts_in(folder):
    contents = [m["content"] for body in bodies_in(folder) for m in body["messages"]]
    return sorted(part["text"] for parts in contents for part in parts)


def edited(bundle, folder, **changes):
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    for name, value in changes.items():
        manifest[name] = manifest[name] | value if isinstance(value, dict) else value
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_each_request_is_harmless_alone(server, pair_bundle):
    restarts = server.health()["restarts"]
    for name, body in (*planted.culprit_bodies("apple", "pear").items(),) * 2:
        assert post(server, body, name).status_code == 200
    assert server.health()["restarts"] == restarts


def test_a_bug_of_two_requests_and_a_cache_hit_comes_back_and_names_them(pair_bundle):
    children = psutil.Process().children(recursive=True)
    done = replay("crash", pair_bundle, "--json")
    assert done.status == 1
    assert (done.json["reproduced"], done.json["fault"]) == (True, "exception")
    assert sorted(done.json["request_ids"]) == ["apple", "pear"]
    assert done.json["differences"] == []
    assert set(psutil.Process().children(recursive=True)) <= set(children)


def test_a_fixed_engine_passes(pair_bundle, runner):
    runner(FAKE)
    done = replay("crash", pair_bundle, "--json")
    assert (done.status, done.json["reproduced"], done.json["request_ids"]) == (0, False, [])


def test_minimize_leaves_two_requests_and_their_cache_hit(pair_bundle, tmp_path):
    small = tmp_path / "small"
    done = replay("minimize", pair_bundle, "--out", small, "--json")
    assert done.status == 0
    assert done.json["requests_before"] > 150
    assert (done.json["requests_after"], done.json["steps_after"]) == (2, 1)
    assert texts_in(small) == ["<<apple>>", "<<pear>>"]
    assert {path.name for path in small.iterdir() if path.is_dir()} == {"bodies"}
    assert (small / "report.md").read_text().count("send it once beforehand") == 1
    assert not [path for path in (small, *small.rglob("*")) if path.stat().st_mode & 0o077]
    again = replay("crash", small)
    assert again.status == 1
    assert "IndexError" in again.out
    refused = replay("minimize", pair_bundle, "--out", small)
    assert refused.status == 2
    assert "already exists" in refused.err


def test_a_hang_is_minimized(server, tmp_path):
    bundle = bury(server, "fig", "plum", 12)
    assert "wait_for_ever" in (bundle / "stack.txt").read_text()
    # The time limit passes at once, so the first bundle that hangs is the result.
    flags = ("--out", tmp_path / "small", "--time-limit", "0.01", "--json")
    done = replay("minimize", bundle, *flags, "--watchdog-timeout", "1")
    assert (done.status, done.json["fault"], done.json["steps_after"]) == (0, "hang", 1)
    assert "time limit" in done.json["notes"][0]
    done = replay("crash", tmp_path / "small", "--json", "--watchdog-timeout", "1")
    assert (done.status, sorted(done.json["request_ids"])) == (1, ["fig", "plum"])


@pytest.fixture(scope="module")
def leak_bundle(server):
    known = set((server.data_dir / "crashes").glob("*"))
    for number, name in enumerate([None, "leak", None, None, "trip"]):
        assert post(server, mixed_body(number, name), name or "other").status_code in (200, 500)
    return min(set((server.data_dir / "crashes").glob("*")) - known)


@pytest.mark.parametrize("path", [PLANTED_FAKE, PLANTED_UNFORKABLE])
def test_no_trial_inherits_the_state_of_another(leak_bundle, path, runner):
    runner(path)
    bundle = read_bundle(leak_bundle)
    checkpoint = machine.find_checkpoint(bundle, None)
    with rig.Rig(machine.settings_to_try(bundle, checkpoint, Overrides()), checkpoint, 60) as held:
        search = Search(bundle, held)
        assert search.isolate()
    assert [request.id for request in search.best.requests.values()] == ["leak", "trip"]
    assert held.loads == 1 if path == PLANTED_FAKE else 1 < held.loads < search.trials


def test_the_pixels_that_matter_are_found_with_no_fetch(server, tmp_path):
    image = planted.picture(1, (192, 192))
    image.paste((255, 0, 0), (130, 20, 180, 70))
    parts = [image_part(planted.picture(2)), "What is the total?", image_part(image)]
    body = {"messages": [turn("user", *parts)], "user": "someone@example.com", "max_tokens": 2}
    bundle = bundle_of(server, post(server, body, "red"))
    assert replay("minimize", bundle, "--out", tmp_path / "small").status == 0
    (small,) = bodies_in(tmp_path / "small")
    (part,) = small["messages"][0]["content"]
    kept = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
    assert max(kept.size) < 64
    assert (255, 0, 0) in [colour for _, colour in kept.getcolors(4096)]
    assert "user" not in small
    assert post(server, small, "again").status_code == 500

    with Host() as host:
        host.routes["/red.png"] = encode(image)
        folder = edited(
            bundle, tmp_path / "edited", settings={"allowed_media_domains": ["127.0.0.1"]}
        )
        lines = (folder / "requests.jsonl").read_text().splitlines()
        request = json.loads(next(line for line in lines if '"id":"red"' in line))
        request["body"]["messages"] = [turn("user", image_part(f"{host.url}/red.png"))]
        lines = [json.dumps(request | {"media": []}) if '"id":"red"' in x else x for x in lines]
        (folder / "requests.jsonl").write_text("\n".join(lines))
        done = replay("minimize", folder, "--out", tmp_path / "other")
        assert "not in the bundle" in done.out
        assert host.seen == []


def test_a_bundle_from_a_gpu_runs_here_and_says_what_differs(pair_bundle, tmp_path):
    folder = edited(
        pair_bundle,
        tmp_path / "gpu",
        model="someone/elsewhere",
        engine={"device": "cuda:0", "backend": "flashinfer"},
        fault={"detail": "AcceleratorError: CUDA error: an illegal memory access"},
        limits={"num_blocks": 900_000},
    )
    steps = [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]
    for chunk in (chunk for step in steps for chunk in step.get("chunks", ())):
        chunk["blocks"] = [block + 800_000 for block in chunk["blocks"]]
    (folder / "steps.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    done = replay("crash", folder, "--model", tiny("idefics3"), "--last", "20")
    assert done.status == 1
    assert "device: cuda:0 then, cpu now" in done.out
    assert "renumbered" in done.out
    assert "Reproduced in step" in done.out


def test_another_fault_is_no_verdict(pair_bundle, tmp_path):
    folder = edited(pair_bundle, tmp_path / "other", fault={"detail": "KeyError: 7"})
    done = replay("crash", folder, "--last", "1", "--json")
    assert (done.status, done.json["reproduced"]) == (2, False)
    assert "another fault ended the run: exception (IndexError" in done.err
    done = replay("minimize", folder, "--out", tmp_path / "small")
    assert done.status == 2
    assert "does not come back" in done.err
    assert not (tmp_path / "small").exists()


def test_a_model_that_cannot_run_the_bundle_is_refused(pair_bundle, tmp_path):
    done = replay("crash", pair_bundle, "--model", tiny("llama"))
    assert done.status == 2
    assert "takes no images" in done.err
    done = replay("crash", edited(pair_bundle, tmp_path / "b", model=str(tmp_path / "gone")))
    assert done.status == 2
    assert "pass --model" in done.err


def test_no_path_or_template_is_taken_from_a_bundle(pair_bundle, tmp_path):
    named = {
        "chat_template": "x.jinja",
        "allowed_local_media_path": "x",
        "record": "x",
        "host": "x",
    }
    bundle = read_bundle(edited(pair_bundle, tmp_path / "b", settings=named))
    for settings in machine.settings_to_try(
        bundle, machine.find_checkpoint(bundle, None), Overrides()
    ):
        assert all(getattr(settings, name) != value for name, value in named.items())


def test_the_debugger_stops_at_the_failing_step(pair_bundle):
    command = [sys.executable, "-m", "vlserve", "replay", "crash", pair_bundle, "--pdb"]
    typed = "p list(self.names.values())\nc\np sorted(present)\nc\n"
    done = subprocess.run(
        command, input=typed, env=environment(PLANTED_FAKE), capture_output=True, text=True
    )
    assert done.returncode == 1
    before, after = done.stdout.split("raise IndexError")
    assert "['apple']" in before
    assert "(Pdb) ['apple', 'pear']" in after


@pytest.fixture(scope="module")
def faulty():
    with Server(tiny("llama"), runner=FAULTY_FAKE) as server:
        yield server


@pytest.mark.parametrize(
    ("directive", "kind"), [("segv@5", "death"), ("thread", "exception"), ("nan@3", "non_finite")]
)
def test_each_kind_of_fault_comes_back(faulty, directive, kind, runner):
    runner(FAULTY_FAKE)
    calm = question("[[slow:0.005]]", max_tokens=40)
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(post, faulty, calm, "neighbour") for _ in range(3)]
        reply = post(faulty, question(f"[[fault:{directive}]]", max_tokens=9), "poison")
        assert [other.result().status_code for other in others] == [200] * 3
    done = replay("crash", bundle_of(faulty, reply), "--json", "--last", "8")
    assert (done.status, done.json["fault"], done.json["request_ids"]) == (1, kind, ["poison"])


def test_a_real_model_with_a_bad_weight(tmp_path, monkeypatch):
    monkeypatch.delenv(RUNNER_VARIABLE)
    good = tiny("idefics3")
    bad = shutil.copytree(good, tmp_path / "bad")
    (token,) = load_tokenizer(load_checkpoint(str(good))).encode("~", add_special_tokens=False).ids
    for shard in bad.glob("*.safetensors"):
        weights = load_file(shard)
        for name in (name for name in weights if "embed_tokens" in name):
            weights[name][token] = float("nan")
        save_file(weights, shard)
    with Server(bad, "--threads", "1", "--data-dir", tmp_path / "data") as server:
        calm = {"temperature": 0, "max_tokens": 1}
        for number in range(4):
            assert post(server, mixed_body(number) | calm, "calm").status_code == 200
        body = mixed_body(3) | calm | {"stream": False}
        body["messages"][-1]["content"][-1]["text"] += " about ~ 3 pages"
        bundle = bundle_of(server, post(server, body, "tilde"))
    done = replay("minimize", bundle, "--out", tmp_path / "small", "--json")
    assert (done.json["requests_before"], done.json["request_ids"]) == (5, ["tilde"])
    assert texts_in(tmp_path / "small") == ["~"]
    # With two threads, since OpenMP's do not survive the fork that each trial runs in.
    gpu = edited(bundle, tmp_path / "gpu", engine={"device": "cuda:0"}, settings={"threads": 2})
    done = replay("crash", gpu, "--json", "--last", "1")
    assert (done.status, done.json["fault"], done.json["request_ids"]) == (
        1,
        "non_finite",
        ["tilde"],
    )


def test_two_requests_that_each_suffice_are_both_named(faulty, runner, tmp_path):
    runner(FAULTY_FAKE)
    bundle = bundle_of(faulty, post(faulty, question("[[fault:raise]]", max_tokens=2), "one"))
    folder = shutil.copytree(bundle, tmp_path / "two")

    twin = {"seq": 999, "request": "twin"}

    def add_twin(name, change):
        records = [json.loads(line) for line in (folder / name).read_text().splitlines()]
        change(records)
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    def twin_chunk(steps):
        steps[-1]["chunks"].append(steps[-1]["chunks"][0] | {"seq": 999, "blocks": [90, 91, 92]})

    def twin_request(records):
        records.append(
            next(r for r in records if r.get("id") == "one") | {"key": "twin", "id": "two"}
        )

    add_twin("requests.jsonl", twin_request)
    add_twin("sequences.jsonl", lambda records: records.append(records[-1] | twin))
    add_twin("steps.jsonl", twin_chunk)
    suspects = [*read_bundle(bundle).manifest.fault.seqs, 999]
    done = replay("crash", edited(folder, tmp_path / "b", fault={"seqs": suspects}), "--json")
    assert sorted(done.json["request_ids"]) == ["one", "two"]


@pytest.mark.parametrize("needed", [{0}, {199}, {3, 150}, {10, 11, 12, 90}])
def test_delta_debugging_finds_the_least_in_few_trials(needed):
    trials = []
    kept = reduce(range(200), lambda items: trials.append(items) or needed <= set(items))
    assert set(kept) == needed
    assert len(trials) < 25 * len(needed)


def test_an_exception_is_the_same_by_its_type_and_its_place_or_words():
    def raised(detail, function):
        stack = f'  File "/a/x.py", line 1, in main\n  File "/b/y.py", line 9, in {function}\n'
        return Observed("exception", detail, stack)

    recorded = raised("IndexError: index 3 of 2", "positions")
    assert recorded.is_like(raised("IndexError: list index out of range", "positions"))
    assert recorded.is_like(raised("IndexError: index 17 of 5", "renamed"))
    assert not recorded.is_like(raised("IndexError: pop from empty list", "sample"))
    assert not recorded.is_like(raised("KeyError: index 3 of 2", "positions"))


def test_a_kill_from_outside_does_not_come_back(faulty, runner, tmp_path):
    runner(FAULTY_FAKE)
    restarts = faulty.health()["restarts"]
    psutil.Process(faulty.health()["engine_pid"]).kill()
    wait_for(lambda: faulty.health()["restarts"] > restarts and faulty.health()["status"] == "ok")
    bundle = max((faulty.data_dir / "crashes").iterdir())
    done = replay("crash", bundle, "--json")
    assert (done.status, done.json["fault"], done.json["request_ids"]) == (0, "death", [])
    assert "OOM killer" in done.json["notes"][0]
    assert replay("show", bundle, "--html", tmp_path / "page.html").status == 0
