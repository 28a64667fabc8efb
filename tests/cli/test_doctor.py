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
PRODUCTS = {"paged_prefill", "vision_attention_80", "delta_rule", "experts", "fp8_by_row"}


def report(*flags, program=("-m", "vlserve")):
    command = [sys.executable, *program, "doctor", "--json", *flags]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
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


def test_real_shapes_compile_for_the_card_with_the_least_shared_memory_and_no_fp8():
    rows = report("--compile-for", "sm_86")
    assert set(rows.values()) == {"pass"}
    kernels = KERNELS | SAMPLER | PRODUCTS | {f"vision_attention_{size}" for size in (64, 72)}
    assert rows.keys() >= {f"triton-sm_86/{kernel}" for kernel in kernels}


def test_products_also_compile_to_an_h100s_own_instructions():
    """Nothing else is lowered differently there, and a whole architecture takes a minute."""
    only_products = (
        "from vlserve.cli import main; from vlserve.engine import diagnosis as d; all = d.checks;"
        f"d.checks = lambda *args: [c for c in all(*args) if c.name in {PRODUCTS}]; main()"
    )
    rows = report("--compile-for", "sm_90", program=("-c", only_products))
    assert rows == {f"triton-sm_90/{kernel}": "pass" for kernel in PRODUCTS}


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
