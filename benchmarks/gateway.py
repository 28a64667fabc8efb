"""What the gateway costs: its start, its delay and its throughput. And how soon a fault is shrunk.

Each figure compares requests to an engine with the same ones through a gateway, turn about. The
engine is the tests' stand-in, which has no model, or with --model a real `vlserve serve`.
"""

import asyncio
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import click
import psutil
import uvloop
from PIL import Image

from benchmarks.processes import main_thread_seconds
from tests.support.server import ROOT, Server
from tests.support.upstreams import StandIn, gateway
from vlserve.multimodal.formats import data_url

STREAMS = 64


async def post(url: str, body: bytes) -> bytes:
    """Over a bare socket, since the client shares the cores."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
    reply = await reader.read()
    writer.close()
    assert reply.startswith(b"HTTP/1.1 200") and b'"length"' in reply, reply[-300:]
    return reply


def chat(content: object, tokens: int, stream: bool = False) -> bytes:
    fields = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": stream}
    messages = [{"role": "user", "content": content}]
    return json.dumps({"model": "stand-in", "messages": messages, **fields}).encode()


def photo() -> bytes:
    """Three megapixels with a sensor's noise, at the lowest quality that takes a megabyte."""
    image = Image.open(ROOT / "docs/images/coffee.jpg").convert("RGB").resize((2048, 1536))
    image = Image.blend(image, Image.effect_noise(image.size, 40).convert("RGB"), 0.12)
    for quality in range(70, 101):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        if file.tell() >= 1_000_000:
            break
    return file.getvalue()


def start(engine: StandIn) -> None:
    seconds = []
    for _ in range(3):
        began = time.monotonic()
        with gateway(engine, launch=False, show_log=False):
            seconds.append(time.monotonic() - began)
    click.echo(f"ready in {statistics.median(seconds):.2f} s")


def memory(server: Server, when: str) -> None:
    front = psutil.Process(server.pid)
    own, *workers = (each.memory_info().rss / 1e6 for each in (front, *front.children()))
    click.echo(f"memory {when}: {own:.0f} MB, and {sum(workers):.0f} MB in image workers")


async def delay(urls: list[str], label: str, body_of: Callable[[int], bytes], turns: int) -> None:
    times: dict[str, list[float]] = {url: [] for url in urls}
    for turn in range(turns):
        body = body_of(turn)
        for url in urls:
            began = time.perf_counter()
            await post(url, body)
            times[url].append(1000 * (time.perf_counter() - began))
    direct, through = map(statistics.median, times.values())
    click.echo(f"{label}: {through - direct:.1f} ms added to {direct:.1f} ms")


async def throughput(engine_url: str, server: Server, tokens: int, rounds: int) -> None:
    speeds: dict[str, list[float]] = {engine_url: [], server.url: []}
    before = main_thread_seconds(server.pid)
    for turn in range(2 * rounds):
        url = list(speeds)[turn % 4 in (1, 2)]
        bodies = [chat(f"Tell story {turn}.{n}.", tokens, stream=True) for n in range(STREAMS)]
        began = time.perf_counter()
        await asyncio.gather(*(post(url, body) for body in bodies))
        speeds[url].append(STREAMS * tokens / (time.perf_counter() - began))
    each = (main_thread_seconds(server.pid) - before) / (rounds * STREAMS * tokens)
    direct, through = map(statistics.median, speeds.values())
    click.echo(
        f"{STREAMS} streams: {through:.0f} tokens/s of {direct:.0f} ({through / direct:.1%}), "
        f"for {1e6 * each:.0f} µs of the gateway's CPU a token"
    )


def fatal_pair(folder: Path) -> None:
    """Two of 200 requests kill the engine, and only when they run together."""
    texts = [f"Request {n}." + " [[fault:pair]]" * (n in (17, 150)) for n in range(200)]
    (log := folder / "requests.jsonl").write_bytes(b"\n".join(chat(text, 8) for text in texts))
    engine = StandIn(folder, "--step", 0.01, journal=False)
    command = [sys.executable, "-m", "vlserve", "replay", "minimize", str(log), "--json"]
    command += ["--url", engine.url, "--launch", engine.command, "--out", str(folder / "small")]
    began = time.monotonic()
    result = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    sizes = f"{result['requests_before']} requests to {result['requests_after']}"
    click.echo(f"minimize: {sizes} in {time.monotonic() - began:.0f} s, {result['trials']} trials")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", help="Measure only the throughput, in front of this model.")
@click.option("--delays", is_flag=True, help="Measure only the added delays and the memory.")
@click.option("--turns", default=100, help="Requests for each delay.")
@click.option("--tokens", default=128, help="Of each stream.")
@click.option("--rounds", default=3, help="Of streams.")
@click.option("--step", default=0.02, help="The stand-in's seconds for a token of every stream.")
def main(
    model: str | None, delays: bool, turns: int, tokens: int, rounds: int, step: float
) -> None:
    quiet = {"launch": False, "show_log": False}
    if model:
        with Server(model, show_log=False) as real, gateway(real, **quiet) as server:
            return uvloop.run(throughput(real.url, server, tokens, rounds))
    jpeg = photo()

    def seeing(turn: int) -> bytes:
        url = data_url(jpeg + str(turn).encode())  # a new file each time, so no cache has it
        return chat([{"type": "image_url", "image_url": {"url": url}}], 1)

    with tempfile.TemporaryDirectory() as folder:
        with StandIn(folder, "--step", 0, journal=False) as engine:
            if not delays:
                start(engine)
            with gateway(engine, **quiet) as server:
                urls = [engine.url, server.url]
                uvloop.run(delay(urls, "text", lambda turn: chat(f"Hello {turn}", 1), 3 * turns))
                memory(server, "after text")
                uvloop.run(delay(urls, f"a new JPEG of {len(jpeg):,} bytes", seeing, turns))
                uvloop.run(delay(urls, "the same JPEG again", lambda _: seeing(0), turns))
                memory(server, "after images")
        if delays:
            return
        with (
            StandIn(folder, "--step", step, journal=False) as engine,
            gateway(engine, **quiet) as server,
        ):
            uvloop.run(throughput(engine.url, server, tokens, rounds))
        fatal_pair(Path(folder))


if __name__ == "__main__":
    main()
