"""What the engine loop needs of a model, and how it gets one."""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import Protocol

from vlserve.config import Settings
from vlserve.messages import Capacity, Crashed, Refused, Sample, Step
from vlserve.spec import Checkpoint
from vlserve.types import Prompt, SamplingParams

# An internal setting: `module:function` with the signature of `load_runner`. Tests inject faults
# through it. It is read from the environment alone, never from a bundle or a request.
RUNNER_VARIABLE = "VLSERVE_INTERNAL_RUNNER"
DEFAULT_RUNNER = "vlserve.engine.runner.loader:load"


class RankFailed(Exception):
    """Another rank of this engine has ended, or stands still."""

    def __init__(self, report: Refused | Crashed) -> None:
        super().__init__(report)
        self.report = report


class Runner(Protocol):
    """Runs steps. It holds the weights, both caches and each sequence's tokens."""

    capacity: Capacity

    def add(self, seq: int, prompt: Prompt, params: SamplingParams, output: Sequence[int]) -> None:
        """Learn a sequence. Light: work that can fail on the request's account waits for a step."""

    def remove(self, seq: int) -> None:
        """Forget a sequence, which may still be in a launched step."""

    def launch(self, step: Step) -> None:
        """Start a step; on a CPU, run it whole.

        A drawn token is appended to its sequence unless that position is already known, so a
        replay forces its recorded tokens by passing them all to `add`. Running out of memory
        raises `MemoryError`, here and not in `collect`, and appends nothing.
        """

    def collect(self) -> list[Sample]:
        """Wait for the oldest launched step.

        There is one sample for each chunk that samples, and one more for each token of its draft
        up to the first that was not drawn. Any other chunk whose result is not finite has one with
        `error` set.
        """


def load_runner(settings: Settings, checkpoint: Checkpoint, tick: Callable[[], None]) -> Runner:
    """Load the model and size its memory, or raise `UsageError`.

    The runner calls `tick` after every bounded piece of work (a few seconds at most), while
    loading and within steps: that is how the watchdog tells slow from stuck.
    """
    return import_loader()(settings, checkpoint, tick)


def import_loader() -> Callable[[Settings, Checkpoint, Callable[[], None]], Runner]:
    """It takes seconds, and leaves the device alone."""
    # Read when torch is imported. By default an idle OpenMP thread spins for milliseconds, on a
    # core that the front end needs between steps.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    module, _, function = os.environ.get(RUNNER_VARIABLE, DEFAULT_RUNNER).partition(":")
    return getattr(importlib.import_module(module), function)  # type: ignore[no-any-return]
