import os
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny
from tests.support.server import ROOT
from vlserve.errors import UsageError
from vlserve.kernels import cpu
from vlserve.kernels.cpu import library

BUILDS = (sys.platform, platform.machine()) == ("linux", "x86_64") and shutil.which("c++")
PACKAGES = ("vlserve", "replay")
BYTECODE = "__pycache__"  # where other processes' temporary files come and go
SELECT = """
import logging, sys, vlserve
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.kernels.select import select_kernels
logging.basicConfig()
print(vlserve.__file__, select_kernels(Settings(device="cpu"), load_checkpoint(sys.argv[1])).name)
"""


def python(code, folder, *arguments, **env):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Made from a copy that has built libraries in it, as a developer's checkout does."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns(BYTECODE))
    python("from setuptools import build_meta; build_meta.build_sdist('dist')", folder)
    return next(folder.glob("dist/*.tar.gz"))


def files_of(root):
    """What is needed at run time: modules, pages, scripts and templates."""
    paths = [path for package in PACKAGES for path in (root / package).rglob("[!.]*.*")]
    paths = [path for path in paths if path.parent.name != BYTECODE]
    return {p.relative_to(root) for p in paths if p.suffix not in (".so", ".h", ".cpp")}


def install_and_select(sdist, folder, **env):
    """The back end that a wheel built from the sdist chooses, and what it logs."""
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    source, site = next(folder.iterdir()), folder / "site"
    python("from setuptools import build_meta; build_meta.build_wheel('dist')", source, **env)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert files_of(site) >= files_of(ROOT)
    done = python(SELECT, site, tiny("llama"), PYTHONPATH=str(site))
    path, backend = done.stdout.rsplit(maxsplit=1)
    assert Path(path).is_relative_to(site)
    return backend, done.stderr


def test_a_wheel_built_from_the_sdist_has_the_native_kernels(sdist, tmp_path):
    if not (BUILDS and cpu.instruction_sets()):
        pytest.skip("the native kernels are not built here")
    assert install_and_select(sdist, tmp_path)[0] == "cpu"


def test_with_no_compiler_the_install_runs_on_torch_and_says_so(sdist, tmp_path):
    missing = str(tmp_path / "no-such-compiler")
    backend, log = install_and_select(sdist, tmp_path, CC=missing, CXX=missing)
    assert backend == "torch"
    assert "compiler" in log


@pytest.mark.skipif(not BUILDS, reason="the native kernels are not built here")
def test_every_instruction_set_that_the_processor_has_is_usable():
    """Otherwise a broken build would only make the other tests skip."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512bw", "avx512_vnni"}, "avx2": {"avx2", "fma"}}
    assert cpu.instruction_sets() == [name for name in needs if needs[name] <= flags]


def test_the_environment_can_choose_the_instruction_set(instruction_set, monkeypatch):
    monkeypatch.setenv(cpu.VARIABLE, instruction_set)
    assert cpu.create("auto", None, False).describe()["instruction_set"] == instruction_set
    monkeypatch.setenv(cpu.VARIABLE, "sse2")
    with pytest.raises(UsageError, match=f"sse2 cannot be used; use .*{instruction_set}"):
        cpu.create("auto", None, False)


def test_int8_refuses_to_pass_for_float32():
    with pytest.raises(UsageError, match="--dtype auto"):
        cpu.create("float32", "int8", False)


def test_a_stale_or_damaged_library_is_left_alone(instruction_set, monkeypatch, tmp_path, caplog):
    load = library.load.__wrapped__
    monkeypatch.setattr(library, "ABI_VERSION", -1)
    assert load(instruction_set) is None and "install vlserve again" in caplog.text
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    (tmp_path / f"lib{instruction_set}.so").write_text("cut short")
    assert load(instruction_set) is None and "do not load" in caplog.text
