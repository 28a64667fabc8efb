"""What is handed to FlashInfer. None of its kernels runs here, so nothing here vouches for one."""

import importlib
import inspect
import os
import sys
import sysconfig
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from vlserve.kernels.interface import Batch, LayerCache
from vlserve.kernels.quantized import FP8
from vlserve.kernels.reference import Kernels
from vlserve.kernels.samples import Shapes
from vlserve.kernels.selfcheck import Check, attend

pytest.importorskip("triton")

MODULE = "vlserve.kernels.gpu.flashinfer_backend"
PREFILL, DECODE = "BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"
SHAPES = Shapes(hidden=32, heads=7, kv_heads=1, head_dim=64)
MIXED, DECODES = [(0, 5), (15, 1), (14, 3), (40, 8)], [(0, 1), (15, 1), (16, 1), (70, 1)]


class Wrapper:
    """Attends by the planned tables alone, read as FlashInfer documents them."""

    def __init__(self, calls, kind, *args, **options):
        self.calls, self.kind, self.options = calls, kind, options
        calls.append((self, "__init__", args, options))

    def plan(self, *args, **options):
        self.calls.append((self, "plan", args, options))
        if self.kind == DECODE:
            args = (torch.arange(len(args[0]), dtype=torch.int32), *args)
        assert self.kind == DECODE or options["causal"]
        assert all(tensor.dtype == torch.int32 for tensor in args[:4])
        self.planned, self.dtypes = args, (options["q_data_type"], options["kv_data_type"])

    def run(self, q, cache):
        self.calls.append((self, "run", (q, cache), {}))
        queries, starts, pages, last, heads, kv_heads, head_dim, page_size = self.planned
        assert q.shape[1:] == (heads, head_dim) and (q.dtype, cache[0].dtype) == self.dtypes
        assert cache[0].shape[1:] == (page_size, kv_heads, head_dim)
        assert last.min() >= 1 and last.max() <= page_size and starts[-1] == len(pages)
        counts = starts.diff()
        tables = torch.nn.utils.rnn.pad_sequence(pages.split(counts.tolist()), batch_first=True)
        batch = Batch(queries, (counts - 1) * page_size + last, tables, None, None, 0, 0)
        out = Kernels(q.device, q.dtype).paged_attention(q, LayerCache(*cache, page_size), batch)
        return out.view(q.shape)


@pytest.fixture
def backend(monkeypatch):
    """The back end's module over `Wrapper`, with the calls that it makes in `.calls`."""
    calls = []
    library = SimpleNamespace(
        **{kind: lambda *a, k=kind, **o: Wrapper(calls, k, *a, **o) for kind in (PREFILL, DECODE)}
    )
    with monkeypatch.context() as importing:
        importing.setitem(sys.modules, "flashinfer", library)
        importing.delitem(sys.modules, MODULE, raising=False)
        module = importlib.import_module(MODULE)
        del sys.modules[MODULE]
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(module, "WORKSPACE_BYTES", 16)
    monkeypatch.setenv("PATH", os.defpath)
    module.calls = calls
    return module


def make(backend):
    kernels = backend.FlashInferKernels(torch.device("cpu"), torch.float16)
    assert kernels.fall_back("rotate_and_cache")
    return kernels


def step(kernels, spans):
    Check("", ("paged_attention",), lambda inputs: attend(inputs, spans)).compare(kernels, SHAPES)


@pytest.mark.parametrize("spans", [MIXED, DECODES])
def test_page_tables_name_the_slots_that_the_reference_reads(backend, spans):
    step(make(backend), spans)
    assert backend.calls[-1][0].kind == (PREFILL if spans is MIXED else DECODE)


def test_a_cache_of_8_bit_floats_is_planned_as_one(backend):
    kernels = make(backend)
    kernels.cache_dtype = FP8
    step(kernels, MIXED)
    assert backend.calls[-1][0].dtypes == (torch.float16, FP8)


def test_blocks_held_beyond_a_sequences_length_are_left_out(backend):
    host = SimpleNamespace(
        lengths=np.array([16, 17, 1], np.int32),
        block_tables=np.array([[5, 9, 0], [0, 3, 8], [7, 0, 0]], np.int32),
    )
    table = backend.page_table(host, 16)
    assert [part.tolist() for part in table] == [[0, 1, 3, 4], [5, 0, 3, 7], [16, 1, 1]]


def test_a_reserved_size_has_its_own_wrapper_and_plans_outside_the_capture(backend, monkeypatch):
    kernels = make(backend)
    kernels.reserve_decode(4, 5)
    step(kernels, DECODES)
    wrapper = backend.calls[-1][0]
    assert wrapper.options["use_cuda_graph"] and wrapper.options["use_tensor_cores"]
    backend.calls.clear()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    step(kernels, DECODES)
    assert [call[:2] for call in backend.calls] == [(wrapper, "run")]


def test_a_plan_waits_until_the_last_one_has_left_pinned_memory(backend):
    kernels = make(backend)
    event = kernels._plan_copied
    event.synchronize = lambda: backend.calls.append((None, "wait"))
    event.record = lambda: backend.calls.append((None, "record"))
    backend.calls.clear()
    for _ in range(2):
        step(kernels, DECODES)
    assert [call[1] for call in backend.calls] == ["wait", "plan", "record", "run"] * 2


def test_builds_find_the_tools_of_an_environment_that_is_not_activated(backend):
    make(backend)
    assert sysconfig.get_path("scripts") in os.get_exec_path()


def test_the_first_plan_ticks_while_it_compiles(backend, monkeypatch):
    kernels, ticked, plan = make(backend), threading.Event(), Wrapper.plan

    def slow_plan(*args, **options):
        ticked.clear()
        assert ticked.wait(60)
        plan(*args, **options)

    kernels.tick = ticked.set
    monkeypatch.setattr(Wrapper, "plan", slow_plan)
    step(kernels, DECODES)


def test_every_call_fits_the_installed_packages_signatures(tmp_path, monkeypatch, request):
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    flashinfer = pytest.importorskip("flashinfer")
    backend = request.getfixturevalue("backend")
    kernels = make(backend)
    kernels.reserve_decode(4, 5)
    for spans in (MIXED, DECODES, DECODES[1:]):
        step(kernels, spans)
    assert len(backend.calls) == 9
    for wrapper, method, args, options in backend.calls:
        real = getattr(flashinfer, wrapper.kind)
        # A decode's `plan` accepts any keyword, and passes it on to this.
        name = "_plan_impl" if (wrapper.kind, method) == (DECODE, "plan") else method
        bound = inspect.signature(getattr(real, name)).bind(None, *args, **options).arguments
        assert not {"args", "kwargs"} & bound.keys()
        if method == "plan":
            head_dim = bound.get("head_dim") or bound["head_dim_qk"]
            assert (bound["num_qo_heads"], bound["num_kv_heads"], head_dim) == (7, 1, 64)
            assert bound["page_size"] == 16
            tables = [name.removeprefix("paged_kv_") for name in bound if name != "qo_indptr"]
            assert tables[1:4] == ["indptr", "indices", "last_page_len"]
