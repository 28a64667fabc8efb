"""What keeps a machine's NVIDIA GPU from being used, and what to install."""

import ctypes
import os
import re
import shutil
import sysconfig
from importlib import metadata
from pathlib import Path

import torch

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"
NO_DEVICE = 100  # from `cuInit`: there is none, or CUDA_VISIBLE_DEVICES hides them
# The first driver of each major version of CUDA.
FIRST_DRIVERS = {12: 525, 13: 580}


def why_unusable() -> str | None:
    """For when torch finds no GPU: why not, or None if there is none that is meant to be used."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        advice = "install NVIDIA's driver or, in a container, pass the GPU in (--gpus all)"
        return f"its driver is missing; {advice}" if _gpu_on_the_bus() else None
    if (status := driver.cuInit(0)) == NO_DEVICE:
        return None
    if status:
        return f"its driver does not start (CUDA error {status}); reinstall it, or reboot"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    build = f"install a build of torch for CUDA {major}"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; {build}"
    if (needed := int(torch.version.cuda.partition(".")[0])) > major:
        release = f" to {FIRST_DRIVERS[needed]} or later" if needed in FIRST_DRIVERS else ""
        return (
            f"torch {torch.__version__} needs CUDA {needed} and the driver has CUDA {major}; "
            f"upgrade the driver{release}, or {build}"
        )
    return "torch cannot start CUDA; `python -c 'import torch; torch.cuda.init()'` says why"


def _gpu_on_the_bus() -> bool:
    return any(
        vendor.read_text().strip() == NVIDIA
        and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def triton_needs() -> dict[str, str | None]:
    """What Triton needs to launch a kernel on a GPU, each with its problem if it has one."""
    return {"compiler": _compiler(), "python_headers": _headers(), "version": _version()}


def _compiler() -> str | None:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if any(map(shutil.which, names)):
        return None
    return f"there is no C compiler ({' or '.join(names)}); install gcc, or set CC"


def _headers() -> str | None:
    header = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    if header.is_file():
        return None
    return f"{header} is missing; install python{sysconfig.get_python_version()}-dev"


def _version() -> str | None:
    """Each build of torch for CUDA names the Triton that it was tested with."""
    pin = re.search(r"^triton ?([=~]=)([\w.]+)", "\n".join(metadata.requires("torch") or ()), re.M)
    found = next((package.version for package in metadata.distributions(name="triton")), "none")
    if pin is None:
        return None
    wanted = pin[2].split(".")[: -1 if pin[1] == "~=" else None]
    if re.split("[.+]", found)[: len(wanted)] == wanted:
        return None
    return f"torch goes with Triton {pin[2]}, and this is {found}; install triton=={pin[2]}"
