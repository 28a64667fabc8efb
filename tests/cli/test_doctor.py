import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.support.checkpoints import tiny
from tests.support.server import environment
from vlserve.cli.doctor import doctor
from vlserve.engine import diagnosis
from vlserve.errors import UsageError
from vlserve.kernels import cpu

pytest.importorskip("triton")

KERNELS = {
    "add_rms_norm",
    "gated_silu",
    "linear",
    "rotate_and_cache",
    "paged_prefill",
    "paged_decode",
}
SAMPLER = {"penalize", "mask", "draw"}


def run(*flags):
    command = [sys.executable, "-m", "vlserve", "doctor", *flags]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


def report(*flags):
    result = run("--json", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)
    statuses = [check["status"] for check in found["checks"]]
    assert [found["passed"], found["failed"], found["skipped"]] == [
        statuses.count(status) for status in ("pass", "fail", "skip")
    ]
    return {check["name"]: check["status"] for check in found["checks"]}


def test_without_a_gpu_or_weights_every_back_end_has_its_rows(tmp_path):
    shutil.copy(tiny("qwen2_vl") / "config.json", tmp_path)
    rows = report("--device", "cpu", "--model", str(tmp_path))
    for name in ("triton", *(f"cpu-{name}" for name in cpu.instruction_sets())):
        for kernel in KERNELS | {"vision_attention_16", "attention_invariance"}:
            assert rows[f"{name}/{kernel}"] == "pass"
    assert {rows[f"triton/{kernel}"] for kernel in SAMPLER} == {"pass"}
    assert rows["flashinfer/paged_decode"] == rows["triton/graph_replay"] == "skip"


def test_real_shapes_compile_in_bfloat16_for_a100_and_h100_within_shared_memory():
    rows = report("--compile-for", "sm_80", "--compile-for", "sm_90")
    assert set(rows.values()) == {"pass"}
    kernels = KERNELS | SAMPLER | {f"vision_attention_{size}" for size in (64, 72, 80)}
    assert rows.keys() >= {f"triton-sm_{arch}/{kernel}" for arch in (80, 90) for kernel in kernels}


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that the command's own setting is undone
    monkeypatch.setattr("vlserve.cli.doctor.setup_logging", lambda: None)
    monkeypatch.setattr(diagnosis, "gpu_checks", lambda *_: ())
    return lambda *flags: CliRunner().invoke(doctor, ["--device", "cpu", *flags])


@pytest.mark.skipif(not cpu.instruction_sets(), reason="no native library")
def test_a_wrong_kernel_fails_its_row_and_the_command(in_process, monkeypatch):
    right = cpu.CpuKernels.vision_attention
    monkeypatch.setattr(cpu.CpuKernels, "vision_attention", lambda *args: -right(*args))
    result = in_process("--model", str(tiny("qwen2_vl")))
    failed = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("fail")]
    assert failed == [f"cpu-{name}/vision_attention_16" for name in cpu.instruction_sets()]
    assert "backend=torch" in result.stdout and result.exit_code == 1


def test_an_unknown_architecture_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match="h100 is not one of sm_80, "):
        diagnosis.compile_checks("h100", diagnosis.DEFAULT_SHAPES)
