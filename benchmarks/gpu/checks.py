"""The checks of `vlserve doctor` and the tests that use a card, run without pytest."""

import importlib
import traceback
from unittest import SkipTest

from vlserve.engine import diagnosis
from vlserve.kernels.select import choose_device

TESTS = (
    "tests.kernels.gpu.test_kernels",
    "tests.kernels.gpu.test_quantized_kernels",
    "tests.engine.test_gpu_runner",
)


def show_machine() -> None:
    for key, value in diagnosis.environment(choose_device("auto")).items():
        print(f"{key:<18} {value}")


def run_doctor() -> int:
    """Gives the number that failed."""
    failed = 0
    for row in diagnosis.gpu_checks(choose_device("auto"), diagnosis.DEFAULT_SHAPES):
        print(f"{row.status}  {row.name:<33} {row.detail}")
        failed += row.status == "fail"
    return failed


def run_tests() -> int:
    """Gives the number that failed."""
    failed = 0
    for module in map(importlib.import_module, TESTS):
        for name, test in vars(module).items():
            if not name.startswith("test_"):
                continue
            try:
                test()
            except SkipTest as reason:
                print(f"skip  {name}: {reason}")
            except Exception:
                print(f"fail  {name}\n{traceback.format_exc()}")
                failed += 1
            else:
                print(f"pass  {name}")
    return failed
