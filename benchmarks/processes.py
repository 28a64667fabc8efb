"""The memory and CPU time that a server's processes take. It reads /proc, and so needs Linux."""

import re
from collections.abc import Iterable
from pathlib import Path

from psutil import Process


def process_tree(pid: int) -> list[Process]:
    root = Process(pid)
    return [root, *root.children(recursive=True)]


def is_media_worker(process: Process) -> bool:
    return "vlserve.multimodal.worker" in process.cmdline()


def media_workers(pid: int) -> list[Process]:
    return list(filter(is_media_worker, Process(pid).children()))


def cpu_seconds(processes: Iterable[Process]) -> float:
    """Of all their threads, in ticks of 10 ms."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main_thread_seconds(pid: int) -> float:
    """Its CPU time, to the nanosecond."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def resident_bytes(pid: int) -> int:
    return Process(pid).memory_info().rss


def peak_bytes(pid: int) -> int:
    """The most that was resident since the process began, or since `reset_peak`."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
