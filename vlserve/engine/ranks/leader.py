"""Rank 0: it starts the other ranks, tells them all that its runner is told, and watches them."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait

import torch
from msgspec import Struct, structs

from vlserve import stack_dump
from vlserve.channel import Channel
from vlserve.children import describe_exit, is_frozen, start_child
from vlserve.config import Settings
from vlserve.engine.interface import RankFailed, Runner
from vlserve.engine.ranks.group import connect, first_cause
from vlserve.errors import UsageError
from vlserve.kernels.select import choose_device
from vlserve.layers.ranks import Ranks
from vlserve.messages import Abort, Crashed, Heartbeat, Refused, Sample, Start, Step, Submit
from vlserve.spec import Checkpoint
from vlserve.types import Prompt, SamplingParams

FromFollower = Heartbeat | Refused | Crashed
Tick = Callable[[], None]

POLL_SECONDS = 0.1
# Of the watchdog's timeout. A frozen rank is reported just before the whole engine would be.
FROZEN_SHARE = 0.8


def lead(
    settings: Settings,
    checkpoint: Checkpoint,
    tick: Tick,
    load: Callable[[Settings, Checkpoint, Tick, Ranks], Runner],
) -> "Leader":
    """`load` makes this rank's own runner, while the followers make theirs."""
    own, *others = settings_by_rank(settings)
    rendezvous = os.memfd_create("rendezvous")  # in use for as long as the process lives
    with first_cause():
        followers = [
            _Follower(rank, Start(theirs, checkpoint), rendezvous, tick)
            for rank, theirs in enumerate(others, 1)
        ]
        runner = load(own, checkpoint, tick, connect(own, 0, rendezvous))
    return Leader(runner, [follower.channel.send for follower in followers])


def settings_by_rank(settings: Settings) -> list[Settings]:
    """Each has a GPU of its own, counting from `--device`, and its share of the threads."""
    size, flag = settings.tensor_parallel_size, "--tensor-parallel-size"
    if sys.platform != "linux":
        raise UsageError(f"{flag} {size} needs Linux")
    first, devices = choose_device(settings.device), ["cpu"] * size
    if first.type == "cuda":
        if (count := torch.cuda.device_count() - first.index) < size:
            raise UsageError(
                f"{flag} {size} needs {size} GPUs, and from {first} on there are {count}"
            )
        devices = [f"cuda:{first.index + rank}" for rank in range(size)]
    threads = max(1, (settings.threads or 1) // size)
    return [structs.replace(settings, device=device, threads=threads) for device in devices]


class Leader:
    """A `Runner`. The followers need no tokens from it: each step's are broadcast on the device."""

    def __init__(self, runner: Runner, followers: Sequence[Callable[[Struct], None]]) -> None:
        self._runner = runner
        self._followers = followers
        details = runner.capacity.details | {"ranks": str(1 + len(followers))}
        self.capacity = structs.replace(runner.capacity, details=details)

    def add(self, seq: int, prompt: Prompt, params: SamplingParams, output: Sequence[int]) -> None:
        self._tell(Submit(seq, prompt, params))
        self._runner.add(seq, prompt, params, output)

    def remove(self, seq: int) -> None:
        self._tell(Abort(seq))
        self._runner.remove(seq)

    def launch(self, step: Step) -> None:
        self._tell(step)
        try:
            with first_cause():
                self._runner.launch(step)
        except MemoryError as error:  # The others are part of the way through the step.
            raise RuntimeError(f"rank 0 ran out of memory: {error}") from error

    def collect(self) -> list[Sample]:
        return self._runner.collect()

    def _tell(self, message: Struct) -> None:
        with first_cause():
            for send in self._followers:
                send(message)


class _Follower:
    """A thread watches it, since rank 0 may be waiting for it where nothing can interrupt.

    With that thread, the engine's process is never kept as a zygote, whose forks would lack ranks.
    """

    def __init__(self, rank: int, start: Start, rendezvous: int, tick: Tick) -> None:
        self._name = f"rank {rank}"
        self._tick = tick
        self._patience = FROZEN_SHARE * start.settings.watchdog_timeout
        self._stacks = os.memfd_create("stacks")
        ours, theirs = socket.socketpair()
        fds = (theirs.fileno(), self._stacks, rendezvous)
        with theirs:
            self._process = start_child("vlserve.engine.follower", fds, rank)
        self.channel = Channel[FromFollower](ours, FromFollower)
        threading.Thread(target=self._watch, name=self._name, daemon=True).start()
        self.channel.send(start)

    def _watch(self) -> None:
        """An exception in any thread ends the engine."""
        raise RankFailed(self._failure())

    def _failure(self) -> Refused | Crashed:
        while self._speaks():
            try:
                message = self.channel.receive()
            except ConnectionError:
                cause = describe_exit(self._process.wait())
                stack = stack_dump.take(self._stacks)
                detail = f"{self._name} ended with {cause}"
                return Crashed(detail, stack, "death", outside=cause == "SIGKILL")
            match message:
                case Heartbeat():
                    self._tick()
                case Refused(reason):
                    return Refused(f"{reason} (in {self._name})")
                case Crashed(error):
                    return structs.replace(message, error=f"{error} (in {self._name})")
        return Crashed(f"{self._name} is frozen", "", "hang", outside=True)

    def _speaks(self) -> bool:
        """Waits for a message or for its end. False if it stays frozen."""
        running_at = time.monotonic()
        while not wait([self.channel.socket], POLL_SECONDS):
            if not is_frozen(self._process.pid):
                running_at = time.monotonic()
            elif time.monotonic() - running_at > self._patience:
                return False
        return True
