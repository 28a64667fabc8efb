"""`vlserve run-batch` and its output file."""

import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.batches import content, jsonl, line, parse, stand_in_checkpoint
from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, FAULTY_FAKE, ROOT, environment, run_until
from vlserve.batches import results, trouble
from vlserve.batches.identity import identify
from vlserve.batches.offline import run_file
from vlserve.batches.output import Output
from vlserve.config import Settings
from vlserve.engine.interface import RUNNER_VARIABLE
from vlserve.errors import UsageError


def test_run_batch_resumes_after_a_kill_and_after_ctrl_c(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "new/out.jsonl"
    lines = [line(f"页{i}", f"[[slow:0.01]][[say:{i}]]") for i in range(150)]
    source.write_bytes(jsonl([*lines, line("last", "[[say:x]]", temperature=-1)]))
    command = [sys.executable, "-m", "vlserve", "run-batch", "-i", source, "-o", target]
    command += ["--model", tiny("llama"), "--max-num-seqs", "4", "--data-dir", tmp_path]
    brake = Brake(tmp_path, FAKE)
    options = {"env": environment(**brake.env), "stderr": subprocess.PIPE, "text": True}

    def whole_lines():
        return target.read_bytes().split(b"\n")[:-1] if target.exists() else []

    kept = []
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        with brake.holding(after=50):
            ended = run_until(
                lambda kept=kept: len(whole_lines()) > len(kept), number, command, **options
            )
        assert ended == status
        kept = whole_lines()

    run = subprocess.run(command, **options)
    assert run.returncode == 1 and "150 answered, 1 failed" in run.stderr
    assert set(kept) < set(whole_lines())
    *answers, refused = parse(target.read_bytes())
    assert [(a["custom_id"], content(a)) for a in answers] == [
        (f"页{i}", str(i)) for i in range(150)
    ]
    assert refused["response"]["status_code"] == 400


def test_lines_that_keep_breaking_the_engine_end_the_run_with_a_message(tmp_path, monkeypatch):
    monkeypatch.setenv(RUNNER_VARIABLE, FAULTY_FAKE)
    monkeypatch.setattr(trouble, "CONVICTIONS", 1)
    (tmp_path / "in").write_bytes(jsonl([line("a", "[[fault:raise]]")]))
    settings = Settings(model=str(tiny("llama")), data_dir=str(tmp_path))
    with pytest.raises(UsageError, match="broke the engine"):
        run_file(settings, tmp_path / "in", tmp_path / "out")
    assert parse((tmp_path / "out").read_bytes())[0]["response"]["status_code"] == 500


@pytest.mark.parametrize(
    ("data", "cause"), [(None, "does not exist"), (jsonl([line("a")] * 2), "line 2: custom_id 'a'")]
)
def test_a_bad_input_is_refused_before_the_model_is_looked_for(tmp_path, data, cause):
    if data:
        (tmp_path / "in").write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        run_file(Settings(model=str(tmp_path / "none")), tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def run(tmp_path):
    def run(lines, scope="model-a", target="out"):
        """Answers what is left, last line first, and returns what was asked."""
        (tmp_path / "in").write_bytes(jsonl(lines))
        with closing(Output(tmp_path / target, tmp_path / "in", scope, 1000)) as output:
            asked = list(output.unanswered())
            for item in reversed(asked):
                status = 400 if b"wrong" in item.body else 200
                output.save([results.answered(scope, item, "req", status, {})])
            output.put_in_order()
        written = [result["custom_id"] for result in parse((tmp_path / target).read_bytes())]
        assert written == [item["custom_id"] for item in lines]
        return [item.custom_id for item in asked]

    return run


def test_only_new_and_mended_lines_are_run_again(run):
    assert run([line("a"), line("b", "wrong")]) == ["a", "b"]
    assert run([line("a"), line("b", "wrong")]) == []
    assert run([line("c"), line("a"), line("b", "right")]) == ["c", "b"]


@pytest.mark.parametrize(("length", "asked"), [(1, ["b"]), (40, ["b"]), (-1, [])])
def test_an_output_that_was_cut_mid_line_is_mended(run, tmp_path, length, asked):
    run([line("a"), line("b")])
    first, second = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(first + second[:length])
    Output(tmp_path / "out", tmp_path / "in", "model-a", 1000).close()  # a run that dies at once
    assert run([line("a"), line("b"), line("c")]) == [*asked, "c"]


def test_an_output_that_went_through_an_editor_loses_no_answer(run, tmp_path):
    """The way to try a line again is to delete it from the output."""
    lines, out = [line(name) for name in "abc"], tmp_path / "out"
    run(lines)
    a, _, c = out.read_text().splitlines()
    for unreadable in (f"{a}\r{c}\r".encode(), f"{a}{c}".encode(), f"{a}\n{c}".encode("utf-16")):
        out.write_bytes(unreadable)
        with pytest.raises(UsageError, match=r"Line 1 .* UTF-8 with one result a line"):
            run(lines)
        assert out.read_bytes() == unreadable
    out.write_bytes(f"{a}\r\n{c}".encode("utf-8-sig"))
    assert run(lines) == ["b"]


def test_an_output_that_the_first_release_left_half_done_is_taken_up(tmp_path):
    shutil.copytree(ROOT / "tests/samples/run-batch-0.1.0", tmp_path, dirs_exist_ok=True)
    scope = identify(Settings(), stand_in_checkpoint(tmp_path)).fingerprint
    with closing(Output(tmp_path / "out.jsonl", tmp_path / "in.jsonl", scope, 1000)) as output:
        assert [item.custom_id for item in output.unanswered()] == ["left"]
        assert (output.done, output.failed) == (3, 1)


def test_an_output_with_anything_else_in_it_is_left_alone(run, tmp_path):
    run([line("a")])
    before = (tmp_path / "out").read_bytes()
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(UsageError, match="another model"):
        run([line("a")], scope="model-b")
    with pytest.raises(UsageError, match="not in"):
        run([line("a", "another question")])
    for name, cause in (("notes", "Line 1 .* not a result"), ("in", "is the input")):
        with pytest.raises(UsageError, match=cause):
            run([line("a")], target=name)
    with (
        closing(Output(tmp_path / "out", tmp_path / "in", "model-a", 1000)),
        pytest.raises(UsageError, match="Another run"),
    ):
        run([line("a")])
    assert (tmp_path / "out").read_bytes() == before
    assert (tmp_path / "notes").read_text() == "my notes"
