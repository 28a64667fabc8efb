"""A GPU that cannot be used is explained. The driver is a library built here, with its ABI."""

import ctypes
import subprocess
import sysconfig
from unittest.mock import Mock

import pytest
import torch

from vlserve.engine import diagnosis
from vlserve.errors import UsageError
from vlserve.kernels import select
from vlserve.kernels.gpu import machine

DRIVER = """
int status, version;
int cuInit(unsigned flags) { return status; }
int cuDriverGetVersion(int *out) { *out = version; return 0; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=DRIVER, text=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def pretend(library, monkeypatch, tmp_path):
    def set_up(status=0, version=13000, built_for="13.0", gpu=True):
        def load(name):
            if status is None:
                raise OSError(name)
            ctypes.c_int.in_dll(library, "status").value = status
            ctypes.c_int.in_dll(library, "version").value = version
            return library

        (device := tmp_path / "0000:01:00.0").mkdir()
        (device / "vendor").write_text("0x10de\n" if gpu else "0x8086\n")
        (device / "class").write_text("0x030200\n")
        monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ({"version": 12040}, "upgrade the driver to 580 or later, or install a build of .* 12"),
        ({"built_for": None}, "built without CUDA; install a build of torch for CUDA 13"),
        ({"status": 803}, "driver does not start"),
        ({"status": None}, "driver is missing"),
    ],
)
def test_the_cpu_is_never_chosen_in_silence(pretend, caplog, setup, cause):
    pretend(**setup)
    device = select.choose_device("auto")
    with pytest.raises(UsageError, match=cause) as refusal:
        select.choose_device("cuda")
    row = next(diagnosis.machine_checks(device, "auto"))
    assert (device.type, row.name, row.status) == ("cpu", "gpu/usable", "fail")
    assert "USING THE CPU" in caplog.text
    assert row.detail in caplog.text and row.detail in str(refusal.value)


@pytest.mark.parametrize("setup", [{"status": None, "gpu": False}, {"status": machine.NO_DEVICE}])
def test_nothing_is_said_where_there_is_no_gpu(pretend, caplog, setup):
    pretend(**setup)
    assert select.choose_device("auto").type == "cpu" and not caplog.text


def test_doctor_names_all_that_triton_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    monkeypatch.setattr(machine.metadata, "requires", lambda _: ["sympy", "triton==3.0.0; x"])
    rows = list(diagnosis.machine_checks(torch.device("cuda"), "auto"))
    for row, lack in zip(rows, ("C compiler", "Python.h", "install triton==3.0.0"), strict=True):
        assert row.status == "fail" and lack in row.detail
    assert {row.status for row in diagnosis.machine_checks(torch.device("cpu"), "cpu")} == {"skip"}


@pytest.mark.parametrize(
    ("pin", "found", "fits"),
    [("==3.7.1", "3.7.1+git0", True), ("==3.7.1", "3.7.10", False), ("~=3.8.0", "3.8.2", True),
     ("~=3.8.0", "3.9.0", False)],
)  # fmt: skip
def test_triton_is_held_to_the_pin_of_torch(monkeypatch, pin, found, fits):
    monkeypatch.setattr(machine.metadata, "requires", lambda _: [f"triton{pin}; x"])
    monkeypatch.setattr(machine.metadata, "distributions", lambda name: [Mock(version=found)])
    assert (machine.triton_needs()["version"] is None) == fits
