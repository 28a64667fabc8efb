import logging
import subprocess
import sys

import pytest
import torch

from tests.support.engines import tiny_checkpoint
from tests.support.server import environment
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.kernels import cpu, select
from vlserve.kernels.gpu.base import GpuKernels
from vlserve.kernels.reference import Kernels
from vlserve.kernels.samples import Shapes

CPU = torch.device("cpu")
SHAPES = Shapes(32, 4, 2, 16, vision_heads=2, vision_head_dims=(16,))
native = pytest.mark.skipif(not cpu.instruction_sets(), reason="no native library")


def choose(**settings):
    return select.select_kernels(
        Settings(**{"device": "cpu"} | settings), tiny_checkpoint("qwen2_vl")
    )


@pytest.fixture
def no_library(monkeypatch):
    monkeypatch.setattr(cpu, "create", lambda *_: None)


@native
def test_a_cpu_gets_the_native_back_end_unless_torch_is_named(caplog):
    assert choose().name == "cpu"
    assert type(choose(attention_backend="torch")) is Kernels
    assert not caplog.records


def test_without_the_library_the_reference_serves_and_the_log_says_why(no_library, caplog):
    assert type(choose()) is Kernels
    [record] = caplog.records
    assert record.levelno == logging.WARNING and "no native library" in record.getMessage()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"attention_backend": "cpu"},
            "--attention-backend cpu cannot be used: there is no native",
        ),
        ({"quantization": "int8"}, "int8 needs the cpu back end"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8 is for GPUs"),
        ({"deterministic": True}, "cannot honour --deterministic"),
        ({"attention_backend": "triton"}, "needs an NVIDIA GPU, or TRITON_INTERPRET=1"),
        ({"attention_backend": "flashinfer"}, "needs an NVIDIA GPU"),
        ({"device": "tpu"}, "not one of auto, cpu, cuda and cuda:N"),
        ({"device": "cuda:x"}, "not one of"),
        ({"device": "cuda:99"}, "--device cuda:99"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(
    no_library, monkeypatch, settings, cause
):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UsageError, match=cause):
        choose(**settings)


def test_a_gpu_that_runs_nothing_is_refused_in_one_line(monkeypatch):
    def full(_):
        raise torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", full)
    with pytest.raises(UsageError, match="cuda:0 cannot be used: CUDA error: out of memory; "):
        choose(device="auto")


def test_the_interpreter_is_refused_bfloat16(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UsageError, match="use --dtype float16"):
        choose(attention_backend="triton", dtype="bfloat16")


@pytest.mark.parametrize(
    ("products", "stored", "dtype"),
    [
        (True, "bfloat16", torch.bfloat16),
        (False, "bfloat16", torch.float32),
        (True, "float32", torch.float32),
    ],
)
def test_a_cpu_uses_bfloat16_only_where_it_multiplies_it(monkeypatch, products, stored, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": products})
    assert select.choose_dtype("auto", stored, CPU) == dtype


@native
def test_a_native_kernel_that_is_wrong_is_not_used(monkeypatch, caplog):
    right = cpu.CpuKernels.fuse_vision

    def wrong(kernels, layer):
        return lambda *args: right(kernels, layer)(*args) * 1.05

    monkeypatch.setattr(cpu.CpuKernels, "fuse_vision", wrong)
    assert type(choose()) is Kernels
    assert "vision_block kernel failed the self-check" in caplog.text
    with pytest.raises(UsageError, match="vision_block kernel failed the self-check"):
        choose(attention_backend="cpu")


def faulty(operation, spoil, replaceable=True):
    def wrong(*args):
        right = getattr(Kernels, operation)(*args)
        return right if operation in args[0].replaced else spoil(right, *args)

    members = {
        operation: wrong,
        "replaceable": {operation, "paged_attention"} if replaceable else set(),
    }
    return type("Faulty", (GpuKernels,), members | {"name": "faulty"})(CPU, torch.float32)


def does_not_compile(*_):
    raise RuntimeError("at line 1\n  some source\nout of resource: shared memory")


def loses_values(queries, kernels, qkv, heads, cache, batch):
    cache.values.flatten(0, 1)[batch.slots.long()] = 0
    return queries


@pytest.mark.parametrize(
    ("operation", "spoil", "replaced"),
    [
        ("norm", lambda x, *_: x * 1.001, "norm"),
        ("linear", does_not_compile, "linear"),
        (
            "vision_attention",
            lambda x, *_: x.index_fill(0, torch.tensor(139), torch.nan),
            "vision_attention",
        ),
        ("paged_attention", lambda x, *_: x[:-1], "paged_attention"),
        ("rotate_and_cache", loses_values, "paged_attention,rotate_and_cache"),
    ],
)
def test_a_gpu_kernel_that_fails_gives_way_alone_and_loudly(operation, spoil, replaced, caplog):
    kernels = faulty(operation, spoil)
    select.verify(kernels, SHAPES, deterministic=False, repair=True)
    assert kernels.describe()["replaced_by_torch"] == replaced
    assert kernels.capturable == ("paged" not in replaced)
    assert f"USING TORCH FOR {operation}" in caplog.text
    assert all("\n" not in record.getMessage() for record in caplog.records)
    for kernels, repair in [
        (faulty(operation, spoil), False),
        (faulty(operation, spoil, False), True),
    ]:
        with pytest.raises(select.Unavailable, match="failed the self-check"):
            select.verify(kernels, SHAPES, deterministic=False, repair=repair)


def test_the_least_dependence_on_the_batch_fails_a_deterministic_start():
    kernels = faulty("linear", lambda x, *_: x * (1 + 1e-7 * len(x)))
    select.verify(kernels, SHAPES, deterministic=False, repair=False)
    with pytest.raises(select.Unavailable, match=r"linear_invariance .* depends on its batch"):
        select.verify(kernels, SHAPES, deterministic=True, repair=True)


def test_on_a_gpu_flashinfer_gives_way_to_triton(monkeypatch, caplog):
    made = {
        "flashinfer": faulty("paged_attention", lambda x, *_: x * 2, replaceable=False),
        "triton": GpuKernels(CPU, torch.float32),
    }
    monkeypatch.setattr(select, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(select, "create", lambda name, *_: made[name])
    assert choose() is made["triton"]
    assert "USING THE TRITON BACK END in place of flashinfer: its paged_prefill" in caplog.text


def test_a_cpu_start_imports_no_gpu_library():
    code = (
        "import sys; from tests.support.engines import load, tiny_checkpoint;"
        "load(tiny_checkpoint('qwen2_vl'));"
        "sys.exit('triton' in sys.modules or 'flashinfer' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0
