"""The chaos soak through a gateway, in front of stand-ins for vLLM that it launches.

It fails if a request hangs, an innocent one fails or gets other tokens than in a calm run, a poison
one is not refused, or a process of an engine outlives the gateway.
"""

import contextlib
import itertools
import os
import random
import signal
import tempfile
import time
from functools import partial

import click

from benchmarks.soak import Soak
from tests.support.upstreams import StandIn, gateway

MEMORY_MIB = 1024


class GatewaySoak(Soak):
    poisons = ("raise", "livelock", "half@2", "broken", "stall@3", "segv", "cut@2", "raise@3")

    def striker(self, period: float) -> None:
        rng = random.Random(0)
        for blow in itertools.cycle((signal.SIGKILL, signal.SIGSTOP)):
            if not self.rest(period):
                return
            while (upstream := rng.choice(self.server.health()["upstreams"]))["status"] != "ok":
                time.sleep(0.1)
            with contextlib.suppress(ProcessLookupError):
                os.kill(upstream["pid"], blow)
                self.counts[blow.name] += 1


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--upstreams", default=2)
@click.option("--seconds", default=600.0)
@click.option("--clients", default=8)
@click.option("--pause", default=1.0, help="A client's longest rest.")
@click.option("--period", default=15.0, help="Seconds between blows.")
def main(upstreams: int, seconds: float, clients: int, pause: float, period: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        engines = [StandIn(folder, "--step", 0.004, "--workers") for _ in range(upstreams)]
        with gateway(*engines, flags=("--watchdog-timeout", 3), show_log=False) as server:
            soak = GatewaySoak(server, seconds, pause)
            parts = [partial(soak.client, seed) for seed in range(clients)]
            parts += [partial(soak.poisoner, period * 0.6), partial(soak.striker, period)]
            soak.run([*parts, partial(soak.watcher, MEMORY_MIB)])
            restarts = server.health()["restarts"]
        time.sleep(5)  # the gateway has had kill -9
        if left := [pid for engine in engines for pid in engine.survivors()]:
            soak.counts["BAD: processes left"] = len(left)
    click.echo(f"{dict(soak.counts)}; {restarts} restarts")
    click.echo(f"front end: {soak.memory[0]:.0f} MiB at first, {soak.memory[-1]:.0f} at last")
    raise SystemExit(any(outcome.startswith("BAD") for outcome in soak.counts))


if __name__ == "__main__":
    main()
