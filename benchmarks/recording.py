"""What recording costs: `python -m benchmarks.recording`.

Two SmolVLM-256M servers take the same rounds of ten streams, turn about. One records a capture and
keeps the flight recorder, and the other does neither. Every fifth request has a new image.
Throughput is noisy, so the front end's CPU time, which is where recording works, is given too.
"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import click
import psutil

from benchmarks.processes import cpu_seconds
from tests.support.media import image_part, noise, turn
from tests.support.planted import post
from tests.support.server import SMOLVLM, Server

STREAMS = 10
TOKENS = 64


def round_of(number):
    bodies = []
    for seed in range(number * STREAMS, (number + 1) * STREAMS):
        images = [image_part(noise(640, 480, seed), detail="low")] if seed % 5 == 0 else []
        messages = [turn("user", *images, f"Write story number {seed}.")]
        bodies.append(
            {"messages": messages, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
        )
    return bodies


def timed(server, bodies):
    """Seconds of wall time, and of the front end's CPU."""
    front_end = [psutil.Process(server.pid)]
    wall, cpu = time.monotonic(), cpu_seconds(front_end)
    with ThreadPoolExecutor(STREAMS) as pool:
        for reply in pool.map(lambda body: post(server, body, "timed"), bodies):
            assert '"finish_reason":"length"' in reply.text, reply.text
    return time.monotonic() - wall, cpu_seconds(front_end) - cpu


@click.command(help=__doc__)
@click.option("--rounds", default=10)
def main(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(SMOLVLM, "--max-crash-bundles", "0", wait=False, show_log=False) as off,
        Server(SMOLVLM, "--record", folder, show_log=False) as on,
    ):
        off.wait_ready()
        times = {off: [], on: []}
        for number in range(rounds + 1):
            bodies = round_of(number)
            for server in (off, on) if number % 2 else (on, off):
                times[server].append(timed(server, bodies))
    walls, cpus = {}, {}
    for name, server in (("off", off), ("on", on)):
        walls[name], cpus[name] = zip(*times[server][1:], strict=True)
        rate = STREAMS * TOKENS / statistics.median(walls[name])
        share = sum(cpus[name]) / sum(walls[name])
        print(f"recording {name}: {rate:.0f} tokens/s; the front end takes {share:.2%} of a core")
    losses = [1 - a / b for a, b in zip(walls["off"], walls["on"], strict=True)]
    low, median, high = statistics.quantiles(losses)
    print(f"throughput lost: median {median:.1%}, quartiles {low:.1%} and {high:.1%}")


if __name__ == "__main__":
    main()
