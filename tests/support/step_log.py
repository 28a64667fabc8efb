"""A wrapper that shows a test the size of each step of a server's runner."""

import os
import time
from pathlib import Path

from tests.support import fake_runner

VARIABLE = "VLSERVE_TEST_STEPS"
LOGGED_FAKE = "tests.support.step_log:load_fake"
LOGGED = "tests.support.step_log:load_real"


class StepLog:
    """The test's side. Steps are slow until `together` sequences have shared one."""

    def __init__(self, folder, together):
        self._path = Path(folder) / "steps"
        self.env = {VARIABLE: f"{together}:{self._path}"}

    def largest(self):
        """The most sequences, and the most tokens, in any step."""
        steps = [map(int, line.split()) for line in self._path.read_text().splitlines()]
        return tuple(map(max, zip(*steps, strict=True)))


def _logged(runner):
    together, _, path = os.environ[VARIABLE].partition(":")
    launch, most = runner.launch, 0

    def launch_and_log(step):
        nonlocal most
        most = max(most, len(step.chunks))
        if most < int(together):
            time.sleep(0.02)
        with open(path, "a") as file:
            print(len(step.chunks), sum(chunk.count for chunk in step.chunks), file=file)
        launch(step)

    runner.launch = launch_and_log
    return runner


def load_fake(*arguments):
    return _logged(fake_runner.load(*arguments))


def load_real(*arguments):
    from vlserve.engine.runner.loader import load

    return _logged(load(*arguments))
