"""Ranks as threads of this process, so that none imports torch anew. Only the transport differs."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from tests.support.gpu import opaque
from vlserve.config import Settings
from vlserve.engine.follower import follow
from vlserve.engine.ranks.leader import Leader
from vlserve.engine.runner.loader import load_rank
from vlserve.layers.ranks import Ranks


class ThreadGroup:
    """A fake CUDA device records each operation as one launch, as a real one records NCCL's."""

    def __init__(self, rank, values, barrier):
        self.rank, self.values, self.barrier = rank, values, barrier

    def exchange(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values

    def all_reduce(self, x):
        opaque(lambda: x.copy_(self._stack(x).sum(0)))

    def all_gather(self, x, parts):
        opaque(lambda: [*map(torch.Tensor.copy_, parts, self._stack(x))])

    def broadcast(self, x):
        opaque(lambda: x.copy_(self._stack(x)[0]))

    def _stack(self, x):
        assert x.is_contiguous()
        return torch.stack(self.exchange(x.clone()))


def split(checkpoint, size, **settings):
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "threads": 1} | settings
    return together(size, partial(load_rank, Settings(**settings), checkpoint, lambda: None))


@contextlib.contextmanager
def together(size, load, ordered=True):
    """Gives the `Leader` and every rank's runner. `load` makes a runner from its `Ranks`."""
    values, barrier = [None] * size, threading.Barrier(size, timeout=120)
    inboxes = [queue.SimpleQueue() for _ in range(size - 1)]

    def guarded(work, *args):
        try:
            return work(*args)
        except threading.BrokenBarrierError:
            return None  # the rank that broke it has the cause
        except BaseException:
            barrier.abort()
            raise

    def start(rank):
        return guarded(load, Ranks(rank, size, ThreadGroup(rank, values, barrier), ordered))

    with ThreadPoolExecutor(size) as threads:
        runners = list(threads.map(start, range(size)))
        followers = [
            threads.submit(guarded, follow, runner, iter(inbox.get, None))
            for runner, inbox in zip(runners[1:], inboxes, strict=True)
        ]
        try:
            yield Leader(runners[0], [inbox.put for inbox in inboxes]), runners
        except BaseException:
            barrier.abort()
            raise
        finally:
            for inbox, follower in zip(inboxes, followers, strict=True):
                inbox.put(None)
                follower.result()
