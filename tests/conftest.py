import os
import re
import shutil

import pytest

# Triton reads this when it is first imported, which transformers may do at any time.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# What no install can provide: hardware, and files that are not ours to keep.
EXPECTED_SKIPS = re.compile(
    r"avx(2|512) does not run here|needs a GPU|the published \w+ are not beside the checkout"
    r"|llama-server is not installed"
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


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
