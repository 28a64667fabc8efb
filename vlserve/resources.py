"""The cores, memory and files that this process may use, container limits included."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUPS) -> int:
    """Physical cores, within the affinity mask and any CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for folder in _cgroups(root, own, "cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            # Rounded down: a thread that is throttled stalls the others at every barrier.
            cores = min(cores, math.floor(quota[0] / quota[1]))
    return max(1, cores)


def available_memory(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUPS) -> int:
    """Bytes that can still be taken. Page cache counts as free: the kernel gives it back."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroups(root, own, "memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if limit:
            stat = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
            used = int(stat.get("anon", stat.get("total_rss", 0)))
            used += int(stat.get("total_shmem", stat.get("shmem", 0)))  # tmpfs is not given back
            available = min(available, limit[0] - used)
    return max(0, available)


def raise_file_limit() -> None:
    """The usual soft limit of 1,024 is fewer connections than a queue holds or a replay opens."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _cgroups(root: Path, own: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in cgroup v2 and v1."""
    for line in _read(own).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / controller if controllers else root
            path = Path(name.lstrip("/"))
            yield from (mount / part for part in (path, *path.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Empty for a missing file or an unlimited value."""
    try:
        return [int(word) for word in _read(path).split()]
    except ValueError:
        return []
