"""Bury two bugs in mixed traffic and dig them out: `python -m benchmarks.crash_replay`.

One raises when two particular requests share a step after a cache hit, and the other hangs. Both
are planted in the runner by tests/support/planted.py.
"""

import json
import subprocess
import sys
import tempfile
import time

import click

from tests.support.checkpoints import tiny
from tests.support.planted import PLANTED, PLANTED_FAKE, bury, culprit_bodies, post
from tests.support.server import Server, environment

BUGS = {"exception": ("apple", "pear"), "hang": ("fig", "plum")}


def replay(runner, *arguments):
    command = [sys.executable, "-m", "vlserve", "replay", *map(str, arguments), "--json"]
    began = time.monotonic()
    done = subprocess.run(command, env=environment(runner), capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), time.monotonic() - began


@click.command(help=__doc__)
@click.option("--model", help="Default: a tiny Idefics3 with random weights.")
@click.option("--fake", is_flag=True, help="Use the runner that needs no torch.")
@click.option("--bug", "bugs", type=click.Choice(BUGS), multiple=True, default=list(BUGS))
@click.option("--requests", default=200)
@click.option("--repeats", default=20)
@click.option("--watchdog-timeout", default=5.0)
def main(model, fake, bugs, requests, repeats, watchdog_timeout):
    runner = PLANTED_FAKE if fake else PLANTED
    for bug in bugs:
        names = BUGS[bug]
        with tempfile.TemporaryDirectory() as folder:
            flags = ("--data-dir", folder, "--watchdog-timeout", watchdog_timeout)
            with Server(model or tiny("idefics3"), *flags, runner=runner, show_log=False) as server:
                bundle = bury(server, *names, requests)
                restarts = server.health()["restarts"]
                for name, body in (*culprit_bodies(*names).items(),) * 2:
                    assert post(server, body, name).status_code == 200
                assert server.health()["restarts"] == restarts, "one request alone set it off"
            runs = [replay(runner, "crash", bundle) for _ in range(repeats)]
            right = sum(
                r["fault"] == bug and sorted(r["request_ids"]) == list(names) for r, _ in runs
            )
            slowest = max(seconds for _, seconds in runs)
            print(f"{bug}: crash was right {right} times of {repeats}, in {slowest:.0f} s at most")
            small, seconds = replay(runner, "minimize", bundle, "--out", f"{folder}/small")
            sizes = ", ".join(
                f"{name} {small[f'{name}_before']} -> {small[f'{name}_after']}"
                for name in ("requests", "steps", "images", "tokens")
            )
            print(f"{bug}: minimize took {seconds:.0f} s: {sizes}", flush=True)


if __name__ == "__main__":
    main()
