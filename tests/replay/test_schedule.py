"""Faults that need the scheduler, from a real server's bundle to their replay."""

import json
import shutil
import subprocess
import sys

import pytest
from msgspec import structs

from replay.bundles import read_bundle
from replay.crash import edits
from replay.crash.schedule import Playback, write_schedule
from tests.support.checkpoints import tiny
from tests.support.fake_runner import FakeRunner
from tests.support.load import Stream
from tests.support.recordings import RecordedEngine, replay
from tests.support.server import FAKE, FAULTY_FAKE, Server, environment, wait_for
from tests.support.simulation import ALPHABET, World
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.engine.interface import RUNNER_VARIABLE
from vlserve.messages import Fault
from vlserve.types import SamplingParams

FAULTS = {"spin": "stall", "starve": "starvation", "intake": "exception", "commit": "exception"}


@pytest.fixture(scope="module")
def faults():
    """For each kind, the first bundle and the request that brought it about, among two others."""
    found = {}
    # A stall is taken for a hang if the engine is silent for half of the timeout.
    with Server(tiny("llama"), "--watchdog-timeout", 2.5, runner=FAULTY_FAKE) as server:
        folder = server.data_dir / "crashes"
        for name in FAULTS:
            known = set(folder.glob("*"))
            older = Stream(server, "[[slow:0.01]]", max_tokens=40)
            wait_for(lambda older=older: older.tokens)
            guilty = Stream(server, f"[[fault:{name}]]")
            while guilty.is_alive():
                assert Stream(server, "[[slow:0.01]] newer", max_tokens=60).wait().error is None
            assert (guilty.error.code, older.wait().error) == ("engine_fault", None)
            found[name] = min(set(folder.glob("*")) - known), guilty.request_id
        yield found


@pytest.mark.parametrize("name", FAULTS)
def test_it_comes_back_and_a_mended_engine_passes(faults, name, monkeypatch):
    bundle, guilty = faults[name]
    monkeypatch.setenv(RUNNER_VARIABLE, FAULTY_FAKE)
    done = replay("crash", bundle, "--json", "--watchdog-timeout", 60)
    assert (done.status, done.json["observed"]["kind"]) == (1, FAULTS[name])
    assert guilty in done.json["request_ids"]
    # One that is passed over takes another that overtakes it.
    assert len(done.json["request_ids"]) == (2 if name == "starve" else 1)
    monkeypatch.setenv(RUNNER_VARIABLE, FAKE)
    assert replay("crash", bundle, "--watchdog-timeout", 60).status == 0


def test_a_stall_is_minimized_even_from_a_bundle_that_does_not_say_when_requests_came(
    faults, tmp_path, monkeypatch
):
    monkeypatch.setenv(RUNNER_VARIABLE, FAULTY_FAKE)
    old = shutil.copytree(faults["spin"][0], tmp_path / "old")
    sequences = map(json.loads, (old / "sequences.jsonl").read_text().splitlines())
    lines = [json.dumps(sequence | {"joined": None, "left": None}) for sequence in sequences]
    (old / "sequences.jsonl").write_text("\n".join(lines))
    patient = ("--watchdog-timeout", 60)
    done = replay("minimize", old, "--out", tmp_path / "small", "--json", *patient)
    assert (done.status, done.json["request_ids"]) == (0, [faults["spin"][1]])
    assert "no request advanced" in replay("crash", tmp_path / "small", *patient).out


def test_the_debugger_stops_in_the_turn_that_advances_nothing(faults):
    command = [sys.executable, "-m", "vlserve", "replay", "crash", faults["spin"][0], "--pdb"]
    done = subprocess.run(
        command,
        input="p self.scheduler.plan(), len(self.scheduler.sequences) > 0\nc\n",
        env=environment(FAULTY_FAKE),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "(None, True)" in done.stdout


@pytest.mark.parametrize("seed", range(12))
async def test_the_recorded_steps_are_planned_again_and_no_part_of_them_looks_stuck(seed, tmp_path):
    world = World(seed, recurrent=seed % 2 == 1, drafts=False)
    capacity, rng = structs.replace(world.capacity, block_size=16, num_blocks=6), world.random
    settings = Settings(crash_dump_folder=str(tmp_path))
    live = RecordedEngine(
        FakeRunner(capacity, ALPHABET), settings, load_checkpoint(str(tiny("llama")))
    )
    for seq in range(1, 20):
        while (prompt := world.new_prompt()).spans:
            pass
        live.submit(seq, prompt, SamplingParams(max_tokens=rng.choice([2, 30])))
        for _ in range(rng.randint(1, 8)):
            live.engine.step()
        if rng.random() < 0.2:
            live.abort(seq)
    bundle = read_bundle(await live.recorder.write_bundle(Fault(kind="stall", detail="")))

    def steps_of(bundle):
        roomier = structs.replace(capacity, num_blocks=60, lookahead=False)
        runner, steps = FakeRunner(roomier, ALPHABET), []
        launch = runner.launch
        runner.launch = lambda step: steps.append(step) or launch(step)
        assert Playback(runner, write_schedule(bundle, roomier), lambda _: None).run() is None
        assert not runner.sequences
        return steps

    assert steps_of(bundle)[: len(live.steps)] == live.steps
    assert steps_of(edits.last(bundle, 10))
