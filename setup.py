"""Builds the optional CPU kernels: one plain shared library for each instruction set."""

import os
import platform
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("vlserve/kernels/cpu/native")
AVX2 = ["-mavx2", "-mfma"]
INSTRUCTION_SETS = {
    "avx2": AVX2,
    "avx512": [*AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni", "bf16"))],
}
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-fopenmp",
    "-fvisibility=hidden",
    "-fwrapv",  # int8 sums may wrap before their offset is taken off
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",  # a result's bits must not depend on which loop the compiler fused
    "-Wno-maybe-uninitialized",  # GCC 12 warns about its own intrinsics
    "-Wno-uninitialized",
]


class BuildLibraries(build_ext):
    """The libraries use no Python API, so their names carry no interpreter tag."""

    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".so"

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or len(INSTRUCTION_SETS)

    def copy_file(self, infile, outfile, *args, **kwargs):
        """A server that starts during a rebuild finds the old library or the new one."""
        partial = f"{outfile}.{os.getpid()}"
        shutil.copy(infile, partial)
        os.replace(partial, outfile)
        return outfile, True


def libraries():
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return []
    return [
        Extension(
            ".".join([*SOURCES.parts, f"lib{name}"]),
            sources=[str(SOURCES / f"{name}.cpp")],
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ]


setup(ext_modules=libraries(), cmdclass={"build_ext": BuildLibraries})
