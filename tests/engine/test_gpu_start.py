"""How the GPU runner sizes its memory, checks its graphs and compiles, on a fake device."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec import structs

from tests.support.engines import Driver, mixed_requests, tiny_checkpoint
from tests.support.gpu import FakeCudaDevice, OpaqueAttention, gpu_runner
from vlserve.config import GIB, MIB, Settings
from vlserve.engine.diagnosis import check_graphs
from vlserve.engine.runner import gpu_runner as module
from vlserve.engine.runner import profile_run
from vlserve.engine.runner.graphs import DecodeGraphs, buckets
from vlserve.errors import UsageError
from vlserve.kernels.samples import Shapes
from vlserve.kernels.selfcheck import Mismatch
from vlserve.layers.weights import RandomWeights
from vlserve.models import build_model

LLAMA = "llama"
BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4
MEASURED = {"kv_cache_memory_bytes": None, "max_model_len": None, "enforce_eager": True}


def start(cuda, family=LLAMA, **settings):
    return gpu_runner(tiny_checkpoint(family), cuda, **settings)


def gpu_with(spare, **memory):
    """One that leaves this many bytes for the cache at a utilisation of a half."""
    return FakeCudaDevice(total=2 * (2 * GIB + module.HEADROOM + spare), **memory)


def test_the_cache_gets_what_the_largest_step_leaves_of_the_fraction():
    capacity = start(gpu_with(4 * MIB), gpu_memory_utilization=0.5, **MEASURED).capacity
    assert capacity.num_blocks == 4 * MIB // BLOCK_BYTES


def test_memory_that_another_process_holds_is_not_counted_on():
    cuda = gpu_with(4 * MIB)
    cuda.others = cuda.total // 2 + 3 * MIB
    capacity = start(cuda, **MEASURED).capacity
    assert capacity.num_blocks == MIB // BLOCK_BYTES
    assert capacity.max_model_len == 16 * capacity.num_blocks


def test_a_long_context_does_not_take_more_than_the_fraction():
    settings = MEASURED | {"gpu_memory_utilization": 0.5, "max_model_len": 4096}
    with pytest.raises(UsageError, match="use --max-model-len 2048"):
        start(gpu_with(MIB), **settings)
    start(gpu_with(MIB), **settings | {"kv_cache_memory_bytes": 2 * MIB})


def test_a_model_that_cannot_fit_says_so_with_the_numbers():
    cuda = FakeCudaDevice(total=16 * GIB, weights=14 * GIB)
    numbers = r"has 16.0 GiB.* use 14.4 GiB.* weights take 14.0 GiB .* largest step 1.2 GiB"
    with pytest.raises(UsageError, match=numbers):
        start(cuda, **MEASURED)


def test_running_out_of_memory_in_the_profile_run_is_the_same_refusal(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(OpaqueAttention, "logits", fail)
    with pytest.raises(UsageError, match=r"weights take 1\.0 GiB and the largest step more than"):
        start(FakeCudaDevice())


def test_an_image_that_does_not_fit_lowers_the_limit(monkeypatch):
    encode = profile_run.encode_largest

    def limited(tower, tokens):
        if tokens > 64:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return encode(tower, tokens)

    monkeypatch.setattr(profile_run, "encode_largest", limited)
    monkeypatch.setattr(module.memory, "SMALLEST_ENCODER_CACHE", 16)
    capacity = start(FakeCudaDevice(total=16 * GIB), "qwen2_vl", **MEASURED).capacity
    assert capacity.encoder_cache_tokens == 64
    assert capacity.encoder_budget == 1024 * capacity.encoder_stages


def test_the_reference_profiles_no_longer_a_context_than_the_gpu_could_cache(monkeypatch):
    monkeypatch.setattr(OpaqueAttention, "capturable", False)
    step = mock.Mock(wraps=profile_run.largest_step)
    monkeypatch.setattr(profile_run, "largest_step", step)
    monkeypatch.setattr(module, "HEADROOM", 0)
    cuda = FakeCudaDevice(total=2 * (GIB + 10 * BLOCK_BYTES), working=BLOCK_BYTES)
    capacity = start(cuda, gpu_memory_utilization=0.5, **MEASURED).capacity
    assert (step.call_args.args[-1], capacity.max_model_len) == (10 * 16, 9 * 16)


def test_every_batch_size_has_a_bucket_that_wastes_little():
    for most in (1, 3, 8, 100, 256, 1000):
        sizes = buckets(most)
        assert sizes == sorted(set(sizes)) and sizes[-1] == min(most, 256)
        assert all(step <= min(size, 16) for size, step in zip(sizes, np.diff(sizes), strict=False))


@pytest.mark.parametrize("failing", [0, 1])
def test_a_capture_that_fails_leaves_an_eager_runner(failing, caplog):
    cuda, captures = FakeCudaDevice(), iter(range(2))
    capture = cuda.capture

    def fail(runs):
        if next(captures) == failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return capture(runs)

    cuda.capture = fail
    runner = start(cuda)
    assert runner.capacity.details["decode"] == "eager"
    assert "RUNNING WITHOUT CUDA GRAPHS" in caplog.text
    assert len(Driver(runner).run(mixed_requests(LLAMA)[0])[0]) == 20


def test_a_graph_that_keeps_a_value_from_its_capture_is_caught(monkeypatch, caplog):
    kernels, shapes = OpaqueAttention(torch.device("cpu"), torch.float32), Shapes(32, 4, 2, 16)
    assert check_graphs(kernels, shapes, FakeCudaDevice()) == 0
    batch = DecodeGraphs._batch

    def stale(graphs, host, rotation):
        return replace(batch(graphs, host, rotation), lengths=torch.from_numpy(host.lengths))

    monkeypatch.setattr(DecodeGraphs, "_batch", stale)
    with pytest.raises(Mismatch):
        check_graphs(kernels, shapes, FakeCudaDevice())
    assert start(FakeCudaDevice()).graphs is None
    assert "relative error" in caplog.text


class MetaDevice(FakeCudaDevice):
    """For the meta device, whose tensors have no values: reading one on the host raises."""

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def capture(self, runs):
        for run in runs:
            run()
        return runs


@pytest.mark.parametrize(
    ("family", "deterministic"), [("qwen2_5_vl", False), ("qwen3_vl", True), ("qwen3_5_moe", False)]
)
def test_serving_reads_nothing_from_the_device_and_compiles_nothing_new(
    family, deterministic, monkeypatch
):
    jit = pytest.importorskip("triton.runtime.jit")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    from vlserve.kernels.gpu.triton_backend import TritonKernels

    backend, binders, compiled = make_backend(GPUTarget("cuda", 90, 32)), {}, set()

    def launch(kernel, grid, *args, **constants):
        """Notes the key under which Triton would look for compiled code."""
        if kernel.fn not in binders:
            twin = (
                jit.JITFunction(kernel.fn, **kernel.kwargs) if hasattr(kernel, "kwargs") else kernel
            )
            binders[kernel.fn] = jit.create_function_from_signature(
                twin.signature, twin.params, backend
            )
        _, specialization, options = binders[kernel.fn](*args, **constants)
        compiled.add(f"{kernel.fn.__name__} {specialization} {options}")

    kernels = TritonKernels(torch.device("meta"), torch.bfloat16, deterministic)
    kernels.launch = launch
    monkeypatch.setattr(DecodeGraphs, "verify", lambda _: 0.0)
    checkpoint, settings = tiny_checkpoint(family), Settings(max_num_seqs=4)
    with torch.inference_mode():
        model = build_model(checkpoint, RandomWeights(kernels))
        runner = module.GpuRunner(settings, checkpoint, model, MetaDevice())
    loaded = set(compiled)
    compiled.clear()
    runner.capacity = structs.replace(runner.capacity, max_num_batched_tokens=48)
    requests = mixed_requests(family, max_tokens=3, temperature=1.0, top_k=9, presence_penalty=1.0)
    assert [len(row) for row in Driver(runner).run(*requests)] == [3] * len(requests)
    Driver(runner).run(requests[2])  # Triton would specialise on a count of one
    assert len(compiled) >= 8 and compiled <= loaded
