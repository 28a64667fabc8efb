"""Ranks joined by torch.distributed: NCCL between GPUs, and gloo on a CPU."""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlserve.config import MIB, Settings
from vlserve.kernels.select import choose_device
from vlserve.layers.ranks import Ranks

T = TypeVar("T")

# Neither library asks who connects, so whatever the environment says, both keep to this machine.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # a diagnostic service on a fixed port
}
# Never reached: the supervisor's watchdog decides what is a hang.
TIMEOUT = timedelta(days=1)
REPORT_SECONDS = 5.0


def connect(settings: Settings, rank: int, rendezvous: int) -> Ranks:
    """Waits for all ranks. They meet through an open file, which needs no port and has no name."""
    os.environ.update(LOOPBACK)
    os.environ.pop("NCCL_COMM_ID", None)  # an address to meet at
    device, size = choose_device(settings.device), settings.tensor_parallel_size
    on_gpu = device.type == "cuda"
    store = dist.FileStore(f"/proc/self/fd/{rendezvous}", size)  # type: ignore[attr-defined]
    store.set_timeout(TIMEOUT)
    with _connected():
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            timeout=TIMEOUT,
            world_size=size,
            rank=rank,
            store=store,
            device_id=device if on_gpu else None,
        )
    # The CPU's kernels give a token the same bits in any batch, and so must its sums.
    ranks = Ranks(rank, size, _Distributed(), ordered=settings.deterministic or not on_gpu)
    if on_gpu:
        # NCCL takes an algorithm's memory on first use, which must come before the cache is sized.
        for count in (1, 8 * MIB):
            x = ranks.sum(ranks.broadcast(torch.zeros(1, count, device=device)))
            ranks.join(x, count * size)
    return ranks


@contextlib.contextmanager
def first_cause() -> Iterator[None]:
    """A lost connection usually means that another rank has failed: let that be reported first."""
    try:
        yield
    except ConnectionError:
        time.sleep(REPORT_SECONDS)
        raise


class _Distributed:
    def all_reduce(self, x: Tensor) -> None:
        with _connected():
            dist.all_reduce(x)

    def all_gather(self, x: Tensor, parts: list[Tensor]) -> None:
        with _connected():
            dist.all_gather(parts, x)

    def broadcast(self, x: Tensor) -> None:
        with _connected():
            dist.broadcast(x, 0)

    def exchange(self, value: T) -> list[T]:
        values: list[Any] = [None] * dist.get_world_size()
        with _connected(), torch.inference_mode(False):
            dist.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"the ranks cannot talk: {error}") from error
