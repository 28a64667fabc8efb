"""The GPU path on whatever is here: a GPU, or else Triton's interpreter and a fake device.

`python -m benchmarks.gpu` runs the tests that use this where there is no pytest, so they are plain
functions without fixtures.
"""

from functools import partial
from pathlib import Path
from unittest import SkipTest, mock

import torch
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves

from vlserve.config import GIB, Settings
from vlserve.engine.runner import loader as runner
from vlserve.engine.runner import memory
from vlserve.engine.runner.cuda_device import Memory
from vlserve.engine.runner.gpu_runner import GpuRunner
from vlserve.kernels import select
from vlserve.kernels.gpu.base import GpuKernels
from vlserve.kernels.quantized import FP8
from vlserve.layers.files import TensorFiles
from vlserve.layers.ranks import SINGLE
from vlserve.layers.weights import Weights
from vlserve.models import build_model

ON_GPU = torch.cuda.is_available() and not select.interpreting()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter computes bfloat16 wrongly.
NARROW_DTYPES = ("bfloat16", "float16") if ON_GPU else ("float16",)


def back_end(name, shapes, dtype, deterministic=False, **settings):
    """None if it is absent, or not made for these shapes."""
    settings = Settings(
        dtype=dtype, deterministic=deterministic, attention_backend=name, **settings
    )
    try:
        return select.create(name, DEVICE, settings, shapes, dtype)
    except select.Broken:
        raise
    except select.Unavailable as error:
        if name == "triton":
            raise SkipTest(f"triton: {error}") from error
        return None


def gpu_runner(checkpoint, cuda=None, ranks=SINGLE, **settings):
    """On the real GPU if there is one, unless a fake one is given."""
    defaults = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 256}
    defaults |= {"kv_cache_memory_bytes": 1 << 21, "max_model_len": 512}
    defaults |= {"speculative_decoding": False}  # it takes graphs of many more sizes
    settings = Settings(**defaults | settings)
    with mock.patch.object(memory, "ENCODER_CACHE_TOKENS", 256), torch.inference_mode():
        if ON_GPU and cuda is None:
            return runner.load(settings, checkpoint, lambda: None)
        kernels = OpaqueAttention(torch.device("cpu"), torch.float32)
        kernels.cache_dtype = kernels.dtype if settings.kv_cache_dtype == "auto" else FP8
        weights = Weights(TensorFiles(Path(checkpoint.folder)), kernels, ranks=ranks)
        model = build_model(checkpoint, weights)
        return GpuRunner(settings, checkpoint, model, cuda or FakeCudaDevice())


class FakeCudaDevice:
    """CUDA's rules, on the CPU. It tests the runner's logic, and says nothing of any kernel.

    A download holds rubbish until its fence is passed. A replay repeats the recorded operations on
    the recorded tensors with the recorded scalars, and runs none of the Python around them.
    """

    def __init__(self, total=80 * GIB, others=0, weights=GIB, working=GIB):
        self.total, self.others, self.weights, self.working = total, others, weights, working
        self.waits = self.replays = 0
        self._copies = []

    def memory(self):
        peak = self.weights + self.working
        return Memory(self.total, self.total - self.others, self.weights, peak)

    def release(self):
        pass

    def download(self, tensor):
        host = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -1)
        self._copies.append((host, tensor.clone()))
        return host

    def fence(self):
        copies, self._copies = self._copies, []

        @torch.inference_mode()
        def wait():
            self.waits += 1
            for host, value in copies:
                host.copy_(value)

        return wait

    def capture(self, runs):
        replays = []
        for run in runs:
            run()
            with Recorder() as recorder:
                run()
            replays.append(partial(self._replay, recorder.calls))
        return replays

    def _replay(self, calls):
        self.replays += 1
        for call, recorded in calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Recorder(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self.record(partial(operation, *args, **kwargs or {}))

    def record(self, call):
        result = call()
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{call.func} reads the device"
        self.calls.append((call, result))
        return result


class OpaqueAttention(GpuKernels):
    """The reference, with the operations that read their tensors recorded as single launches."""

    def rotate_and_cache(self, *args):
        return opaque(partial(super().rotate_and_cache, *args))

    def paged_attention(self, *args):
        return opaque(partial(super().paged_attention, *args))

    def delta_rule(self, *args):
        return opaque(partial(super().delta_rule, *args))

    def experts(self, *args):
        return opaque(partial(super().experts, *args))


def opaque(call):
    recorder = dispatch._get_current_dispatch_mode()
    with dispatch._disable_current_modes():
        return recorder.record(call) if recorder else call()
