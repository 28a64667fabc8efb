"""What the server costs apart from the model: per token, per refusal and per large body.

The model is replaced by one that sleeps through each step, so all CPU time is the server's own.
"""

import json
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.processes import main_thread_seconds, peak_bytes, reset_peak, resident_bytes
from tests.support import fake_runner
from tests.support.chats import CHAT, raw_post, user
from tests.support.server import SMOLVLM, Server
from vlserve.config import MIB, Settings
from vlserve.messages import Sample

STEP_SECONDS = 0.006
STEPS = 1000


class Sleeper:
    def __init__(self, settings, checkpoint, tick):
        self.capacity = fake_runner.load(settings, checkpoint, tick).capacity
        self.results = deque()

    def add(self, seq, prompt, params, output): ...

    def remove(self, seq): ...

    def launch(self, step):
        time.sleep(STEP_SECONDS)
        self.results.append([Sample(c.seq, 1000 + c.start) for c in step.chunks if c.sample])

    def collect(self):
        return self.results.popleft()


def per_step(server: Server, streams: int) -> None:
    def read(_: int) -> None:
        body = {"messages": user("Go."), "max_tokens": STEPS, "stream": True, "stop": ["User:"]}
        with raw_post(server.url, body) as connection:
            tail = b""
            while b"[DONE]" not in tail:
                time.sleep(0.05)
                tail = tail[-10:] + connection.recv(1 << 20)

    pids = server.pid, server.health()["engine_pid"]
    before = [main_thread_seconds(pid) for pid in pids]
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(read, range(streams)))
    after = [main_thread_seconds(pid) for pid in pids]
    front, engine = ((end - start) / STEPS for start, end in zip(before, after, strict=True))
    click.echo(
        f"{streams:2} streams: front end {front * 1e6:.0f} us a step, engine loop and scheduler "
        f"{engine * 1e6:.0f} us: {(front + engine) / STEP_SECONDS:.1%} of a 6 ms step"
    )


def one_body(server: Server, name: str, body: bytes) -> None:
    rest, waits, done = resident_bytes(server.pid), [0.0], threading.Event()
    reset_peak(server.pid)

    def probe() -> None:
        while not done.wait(0.002):
            began = time.perf_counter()
            server.health()
            waits.append(time.perf_counter() - began)

    prober = threading.Thread(target=probe)
    prober.start()
    began = time.perf_counter()
    pieces = (body[at : at + MIB] for at in range(0, len(body), MIB))
    status = server.http.post(CHAT, content=pieces).status_code
    seconds = time.perf_counter() - began
    done.set()
    prober.join()
    peak, after = peak_bytes(server.pid) - rest, resident_bytes(server.pid) - rest
    click.echo(
        f"{name:34} {status} in {seconds:.2f} s, peak +{peak / MIB:.0f} MiB, then "
        f"+{after / MIB:.0f}; /health within {max(waits) * 1e3:.0f} ms"
    )


def bodies():
    limit = Settings().max_request_bytes

    def prompt(text: bytes) -> bytes:
        return b'{"messages":[{"role":"user","content":"%b"}]}' % text

    def with_padding(padding: bytes) -> bytes:
        return json.dumps({"messages": user("Hi"), "max_tokens": 1})[:-1].encode() + padding + b"}"

    yield "a string of 32 MiB", with_padding(b',"x":"' + b"A" * (32 * MIB) + b'"')
    yield "the largest prompt", prompt(b"A" * (limit - MIB))
    yield "the same, with one emoji", prompt("🙂".encode() + b"A" * (limit - MIB))
    yield "too large, length not declared", b" " * (limit + MIB)
    yield "the most empty lists", with_padding(b',"x":[' + b"[]," * (limit // 4) + b"0]")
    yield "the most escapes", with_padding(b',"x":"' + b'\\"' * (limit // 3) + b'"')
    yield "240,000 empty lists", with_padding(b',"x":[' + b"[]," * 240_000 + b"0]")
    yield "a million levels", b"[" * 1_000_000


@click.command()
def main() -> None:
    with Server(SMOLVLM, runner="benchmarks.front_end:Sleeper", show_log=False) as server:
        for streams in (1, 10):
            per_step(server, streams)
        for name, body in bodies():
            one_body(server, name, body)


if __name__ == "__main__":
    main()
