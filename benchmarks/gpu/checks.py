"""The checks of `vlserve doctor` and the tests that use a GPU, run without pytest."""

import importlib
import traceback
from collections.abc import Iterator
from unittest import SkipTest

from benchmarks.gpu.parts import Row
from vlserve.engine import diagnosis
from vlserve.kernels.select import choose_device

TESTS = (
    "tests.kernels.gpu.test_kernels",
    "tests.kernels.gpu.test_hybrid_kernels",
    "tests.kernels.gpu.test_fp8_cache",
    "tests.kernels.gpu.test_quantized_kernels",
    "tests.engine.test_gpu_runner",
)


def machine() -> Iterator[Row]:
    yield diagnosis.environment(choose_device("auto"))


def doctor() -> Iterator[Row]:
    device = choose_device("auto")
    yield from (row._asdict() for row in diagnosis.machine_checks(device, "auto"))
    yield from (row._asdict() for row in diagnosis.gpu_checks(device, diagnosis.DEFAULT_SHAPES))


def tests(module: str) -> Iterator[Row]:
    for name, test in vars(importlib.import_module(module)).items():
        if not name.startswith("test_"):
            continue
        try:
            test()
        except SkipTest as reason:
            yield {"name": name, "status": "skip", "detail": str(reason)}
        except Exception:
            yield {"name": name, "status": "fail", "detail": traceback.format_exc()}
        else:
            yield {"name": name, "status": "pass"}
