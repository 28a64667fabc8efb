"""Describe this installation and machine."""

import contextlib
import functools
import platform
import time
from importlib import metadata
from pathlib import Path

import msgspec
import psutil

import vlserve
from vlserve.config import GIB, Settings
from vlserve.journal.records import VERSION, Manifest
from vlserve.resources import usable_cores
from vlserve.served import RemoteModel, Served

PACKAGES = ("torch", "triton", "flashinfer-python", "transformers", "tokenizers", "pillow")


def tool_manifest(source: str, model: str | None = None) -> Manifest:
    """For a capture of a server that is known only from the outside."""
    versions = {"vlserve": vlserve.__version__}
    return Manifest(
        version=VERSION, created=time.time(), source=source, model=model, versions=versions
    )


def server_manifest(settings: Settings, checkpoint: Served, engine: dict[str, str]) -> Manifest:
    if isinstance(checkpoint, RemoteModel):  # this machine and its packages say nothing of it
        manifest = tool_manifest("gateway", checkpoint.name)
        kept = {"watchdog_timeout": settings.watchdog_timeout}
        return msgspec.structs.replace(manifest, settings=kept, engine=engine)
    # A folder is named in full, so that a replay finds it from any working directory.
    local = Path(checkpoint.name).expanduser()
    return Manifest(
        version=VERSION,
        created=time.time(),
        source="serve",
        model=str(local.absolute()) if local.is_dir() else checkpoint.name,
        revision=checkpoint.revision,
        settings=msgspec.to_builtins(settings.without_secrets()),
        versions=_versions(),
        hardware=_hardware(),
        engine=engine,
    )


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"vlserve": vlserve.__version__, "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@functools.cache
def _hardware() -> dict[str, str]:
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _field(Path("/proc/cpuinfo"), "model name") or platform.machine(),
        "cores": str(usable_cores()),
        "memory": f"{psutil.virtual_memory().total / GIB:.0f} GiB",
    }
    cards = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    if cards:
        hardware["gpu"] = ", ".join(_field(card, "Model") or "unknown" for card in cards)
    return hardware


def _field(path: Path, name: str) -> str | None:
    with contextlib.suppress(OSError), path.open(errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None
