"""A chaos soak: mixed load on a real server whose engine is frozen or killed again and again.

Poison requests and costly grammars are mixed in, beside a crowd of idle and trickling connections,
under a low limit on open files. It fails if the server exits or passes its memory cap, a request
hangs, an innocent one fails or gets other tokens than in a calm run, or a hostile one is answered.
"""

import asyncio
import contextlib
import itertools
import os
import random
import resource
import signal
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import psutil

from benchmarks.crowd import Crowd
from tests.support.chats import CHAT, user
from tests.support.checkpoints import tiny
from tests.support.load import Stream
from tests.support.server import FAULTY, Server

POISONS = ("raise", "segv", "hang", "nan", "raise@3", "kill", "thread", "nan@2")
KINDS_OF_REQUEST = 40
DEADLINE = 120
SOUND_GRAMMAR = {"regex": "([a-c]{3}[0-9]){5}"}


def innocent(server: Server, number: int) -> Stream:
    text = f"Request {number}. " + "Tell me more. " * (number % 7 * 10)
    image = number if number % 2 else None
    return Stream(server, text, image=image, max_tokens=20 + number % 5 * 40, seed=number)


class Soak:
    poisons: tuple[str, ...] = POISONS

    def __init__(self, server: Server, seconds: float, pause: float) -> None:
        self.server, self.pause = server, pause
        self.calm = [innocent(server, n).wait().tokens for n in range(KINDS_OF_REQUEST)]
        self.counts: Counter[str] = Counter()
        self.memory: list[float] = []  # the front end's, in MiB
        self.peak = 0.0  # of all the server's processes
        self.until = time.monotonic() + seconds

    def rest(self, seconds: float) -> bool:
        """False once the soak is over."""
        time.sleep(max(0, min(seconds, self.until - time.monotonic())))
        return time.monotonic() < self.until

    def client(self, seed: int) -> None:
        rng = random.Random(seed)
        while self.rest(rng.random() * self.pause):
            number = rng.randrange(KINDS_OF_REQUEST)
            stream = innocent(self.server, number)
            stream.join(DEADLINE)
            if stream.is_alive():
                self.counts["BAD: hung"] += 1
            elif stream.error is not None:
                self.counts[f"BAD: innocent failed: {stream.error.message}"] += 1
            elif stream.tokens != self.calm[number]:
                self.counts["BAD: tokens changed"] += 1
            else:
                self.counts["served"] += 1

    def poisoner(self, period: float) -> None:
        for number, kind in enumerate(itertools.cycle(self.poisons)):
            if not self.rest(period):
                return
            stream = Stream(self.server, f"[[fault:{kind}]] {number}", image=number)
            stream.join(DEADLINE)
            refused = stream.error is not None and stream.error.code == "engine_fault"
            self.counts["poison refused" if refused else f"BAD: {kind} not refused"] += 1

    def striker(self, period: float) -> None:
        for blow in itertools.cycle((signal.SIGKILL, signal.SIGSTOP)):
            if not self.rest(period):
                return
            while (health := self.server.health())["status"] != "ok":
                time.sleep(0.1)
            os.kill(health["engine_pid"], blow)
            self.counts[blow.name] += 1

    def grammarian(self, period: float) -> None:
        """Each costly grammar is new, and turns slow at once or too late for the first check."""

        def ask(grammar: dict[str, str]) -> int:
            body = {"messages": user("Go."), "structured_outputs": grammar, "max_tokens": 200}
            return self.server.http.post(CHAT, json=body, timeout=DEADLINE).status_code

        for number in itertools.count():
            if not self.rest(period):
                return
            regex = f"[01]{{{100 if number % 2 else 2}}}" + "2?3?" * (20_000 + number)
            with ThreadPoolExecutor() as pool:
                costly, sound = pool.map(ask, [{"regex": regex + "4"}, SOUND_GRAMMAR])
            self.counts["grammar refused" if costly == 400 else f"BAD: grammar got {costly}"] += 1
            self.counts["grammar served" if sound == 200 else f"BAD: innocent got {sound}"] += 1

    def watcher(self, cap: float) -> None:
        """A server whose processes together pass `cap` MiB is killed, as a container would be."""
        front = psutil.Process(self.server.pid)
        while self.rest(1) and self.server.process.poll() is None:
            with contextlib.suppress(psutil.Error):  # one of them has just ended
                self.memory.append(front.memory_info().rss / 2**20)
                everyone = (front, *front.children(recursive=True))
                total = sum(process.memory_full_info().pss for process in everyone) / 2**20
                self.peak = max(self.peak, total)
                if total > cap:
                    self.server.kill()
        if self.server.process.poll() is not None:
            self.counts["BAD: the server ended"] += 1
            self.until = 0

    def run(self, parts: list[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(len(parts)) as pool:
            for part in [pool.submit(part) for part in parts]:
                if error := part.exception():
                    self.counts[f"BAD: {error!r}"] += 1


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", help="Default: a small Qwen2-VL with random weights.")
@click.option("--seconds", default=600.0)
@click.option("--clients", default=8)
@click.option("--pause", default=2.0, help="A client's longest rest.")
@click.option("--period", default=30.0, help="Seconds between blows.")
@click.option("--connections", default=5000, help="The size of the crowd.")
@click.option("--files", default=1024, help="The server's limit on open files.")
@click.option("--memory", default=2048, help="The cap on the server's memory, in MiB.")
@click.option("--cgroup", type=Path, help="The folder of a cgroup to put the server in.")
def main(
    model: str | None,
    seconds: float,
    clients: int,
    pause: float,
    period: float,
    connections: int,
    files: int,
    memory: int,
    cgroup: Path | None,
) -> None:
    flags = ("--deterministic", "--watchdog-timeout", "5")
    server = Server(model or tiny("qwen2_vl"), *flags, runner=FAULTY, show_log=False)
    psutil.Process(server.pid).rlimit(resource.RLIMIT_NOFILE, (files, files))
    if cgroup:
        (cgroup / "cgroup.procs").write_text(str(server.pid))
    with server:
        soak, crowd = Soak(server, seconds, pause), Crowd(server.http.base_url.port)
        soak.run(
            [
                *(partial(soak.client, seed) for seed in range(clients)),
                partial(soak.poisoner, period * 0.7),
                partial(soak.grammarian, period * 0.4),
                partial(soak.striker, period),
                partial(soak.watcher, memory),
                lambda: asyncio.run(crowd.run(connections, seconds)),
            ]
        )
        click.echo(dict(soak.counts))
        click.echo(f"crowd: {crowd.opened} opened, {crowd.most} at once; {dict(crowd.dropped)}")
        click.echo(f"all processes: {soak.peak:.0f} MiB at most")
        if server.process.poll() is None:
            name = "vlserve:engine_restart_seconds"
            count, total = server.metric(f"{name}_count"), server.metric(f"{name}_sum")
            click.echo(f"{count:.0f} recoveries, {total / max(count, 1):.1f} s each")
    if size := len(soak.memory) // 5:
        fifths = [statistics.median(soak.memory[i * size : (i + 1) * size]) for i in range(5)]
        click.echo(f"front end, MiB in each fifth of the run: {[round(mib) for mib in fifths]}")
    raise SystemExit(any(outcome.startswith("BAD") for outcome in soak.counts))


if __name__ == "__main__":
    main()
