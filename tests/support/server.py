"""A real `vlserve serve` process on a loopback port, or with no model `vlserve gateway`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import httpx

from vlserve.engine.interface import RUNNER_VARIABLE

ROOT = Path(__file__).parents[2]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

FAKE = "tests.support.fake_runner:load"
FAULTY_FAKE = "tests.support.faults:load_fake"
FAULTY = "tests.support.faults:load_real"


def environment(runner=None, **extra):
    """For any vlserve command that a test starts."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("VLSERVE_")}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    if runner:
        env[RUNNER_VARIABLE] = runner
    return env | extra


def wait_for(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} s"
        time.sleep(0.03)
    return value


def run_until(condition, number, command, **options):
    """Then the command gets that signal, and must end with no traceback. Returns its status."""
    with subprocess.Popen(command, **options) as process:
        try:
            wait_for(condition)
            process.send_signal(number)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()  # one that a brake holds would never end
    return process.returncode


class Server:
    """Flags come after the defaults (`--port 0`, a new `--data-dir`), so they override them."""

    def __init__(self, model, *flags, runner=None, env=None, wait=True, show_log=True):
        self._folder = tempfile.TemporaryDirectory(prefix="vlserve-test-")
        self._log = Path(self._folder.name) / "server.log"
        self._wait, self._show_log = wait, show_log
        flags = [str(flag) for flag in flags]
        self.data_dir = Path(self._folder.name) / "data"
        if "--data-dir" in flags:
            self.data_dir = Path(flags[flags.index("--data-dir") + 1])
        self.api_key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else "EMPTY"
        what = ["gateway"] if model is None else ["serve", str(model)]
        command = [sys.executable, "-m", "vlserve", *what, "--port", "0"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "--data-dir", str(self.data_dir), *flags],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment(runner, **(env or {})),
            )
        self.pid = self.process.pid

    def __enter__(self):
        try:
            if self._wait:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()
        if self._show_log:
            print(self.log()[-6000:])  # pytest shows this when the test fails
        self._folder.cleanup()

    def wait_ready(self, seconds=300):
        def ready():
            assert self.process.poll() is None, f"the server exited:\n{self.log()}"
            return re.search(r"ready at (http://[\w.:\[\]]+:\d+)", self.log(), re.I)

        self.url = wait_for(ready, seconds, "the ready line")[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self._log.read_text(errors="replace")

    @cached_property
    def client(self):
        import openai.resources  # left to first use, this import can deadlock between threads

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.api_key, max_retries=0, timeout=300
        )

    @cached_property
    def strict_client(self):
        """It raises on a reply that does not fit its types."""
        return self.client.copy(_extra_kwargs={"_strict_response_validation": True})

    @cached_property
    def anthropic(self):
        import anthropic

        options = {"max_retries": 0, "timeout": 300, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key=self.api_key, **options)

    @cached_property
    def http(self):
        headers = {"authorization": f"Bearer {self.api_key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)

    def health(self):
        return self.http.get("/health").json()

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        found = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert found, f"no metric {name}"
        return sum(found)
