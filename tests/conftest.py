import os
import re
import shutil
from pathlib import Path

import pytest

# Triton reads this when it is first imported, which transformers may do at any time.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests that share the cores would spend them on waiting for each other's threads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SLOW = tuple(re.findall(r"^tests/.*", Path(__file__).with_name("slow.txt").read_text(), re.M))

# What no install can provide: hardware, and files that are not ours to keep.
EXPECTED_SKIPS = re.compile(
    r"avx(2|512) does not run here|needs a GPU|the published \w+ are not beside the checkout"
    r"|llama-server is not installed"
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")
    parser.addoption("--slow", action="store_true", help="also run those in tests/slow.txt")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[x for x in items if x.nodeid.startswith(SLOW)])
        items[:] = [x for x in items if not x.nodeid.startswith(SLOW)]


def fail_unexpected_skip(config, report):
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not EXPECTED_SKIPS.search(reason):
            report.outcome, report.longrepr = "failed", f"This skip is not expected. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip(collector.config, (yield))
