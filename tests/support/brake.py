"""A wrapper with which a test keeps an engine in another process from running ahead of it."""

import os
import pkgutil
import time
from contextlib import contextmanager
from pathlib import Path

from vlserve.engine.interface import RUNNER_VARIABLE

SLOW_STEP = 0.5

# On import, so that a spare engine process has done the wrapped runner's imports too.
load_wrapped = pkgutil.resolve_name(
    os.environ.get("VLSERVE_TEST_BRAKED", "tests.support.fake_runner:load")
)


class Brake:
    """The test's end. It acts on each engine that is started with `env`."""

    def __init__(self, folder, runner):
        self._folder = folder
        self.env = {
            RUNNER_VARIABLE: f"{__name__}:Braked",
            "VLSERVE_TEST_BRAKE": str(folder),
            "VLSERVE_TEST_BRAKED": runner,
        }

    def slowing(self):
        """Requests crawl through the second half of their `max_tokens`, so they stay open."""
        return self._flag("slowing")

    def holding(self, after=0):
        """Holds every step with a sequence numbered above `after`. Canaries count as sequences."""
        return self._flag("holding", str(after))

    @contextmanager
    def _flag(self, name, text=""):
        (self._folder / name).write_text(text)
        try:
            yield
        finally:
            (self._folder / name).unlink()


class Braked:
    def __init__(self, settings, checkpoint, tick):
        self.runner = load_wrapped(settings, checkpoint, tick)
        self.capacity, self.collect = self.runner.capacity, self.runner.collect
        self.folder = Path(os.environ["VLSERVE_TEST_BRAKE"])
        self.tick = tick
        self.halfway = {}

    def add(self, seq, prompt, params, output):
        self.halfway[seq] = len(prompt.token_ids) + params.max_tokens // 2
        self.runner.add(seq, prompt, params, output)

    def remove(self, seq):
        del self.halfway[seq]
        self.runner.remove(seq)

    def launch(self, step):
        until = time.monotonic() + SLOW_STEP
        while self.held(step) or (self.slowed(step) and time.monotonic() < until):
            time.sleep(0.01)
            self.tick()
        self.runner.launch(step)

    def held(self, step):
        try:
            after = int((self.folder / "holding").read_text() or 0)
        except FileNotFoundError:
            return False
        return any(seq > after for seq in step.seqs)

    def slowed(self, step):
        late = any(chunk.start >= self.halfway[chunk.seq] for chunk in step.chunks)
        return late and (self.folder / "slowing").exists()
