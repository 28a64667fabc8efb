"""Whether the front end can feed a fast GPU: new pages come in while tokens stream out.

A real server streams text, then takes letter pages of 1,496 image tokens at a fixed rate, then does
both. The model is replaced by one that sleeps through each step. Pages are decoded in the media
workers, whose time is given apart: they need cores of their own.
"""

import contextlib
import json
import tempfile
import time
from itertools import islice
from pathlib import Path

import click
import psutil
from msgspec import structs

from benchmarks.front_end import Sleeper
from benchmarks.gpu.model import write_checkpoint
from benchmarks.gpu.pages import bodies
from benchmarks.gpu.work import workloads
from benchmarks.processes import cpu_seconds, media_workers
from tests.support.chats import raw_post, user
from tests.support.server import Server

STREAMS, TEXT_TOKENS = 128, 400
FILLING_PAGES = 100  # until the caches are full, each page also costs new memory


class FastGpu(Sleeper):
    """Any page is encoded and read within one step."""

    def __init__(self, settings, checkpoint, tick):
        super().__init__(settings, checkpoint, tick)
        roomy = {"num_blocks": 1 << 16, "max_num_batched_tokens": 8192, "encoder_budget": 1 << 20}
        self.capacity = structs.replace(self.capacity, draft_rows=0, **roomy)


def spent(server: Server) -> tuple[float, float]:
    """The CPU seconds of the front end, and of the media workers."""
    return cpu_seconds([psutil.Process(server.pid)]), cpu_seconds(media_workers(server.pid))


def offer(server: Server, requests: list[bytes], rate: float) -> tuple[float, float, float]:
    """The seconds until all are answered, and the CPU seconds of the front end and the workers."""
    before, began, tails, sent = spent(server), time.perf_counter(), {}, 0
    while tails or sent < len(requests):
        while sent < min(len(requests), 1 + (time.perf_counter() - began) * rate):
            connection = raw_post(server.url, requests[sent])
            connection.setblocking(False)
            tails[connection], sent = b"", sent + 1
        time.sleep(0.02)
        for connection in list(tails):
            with contextlib.suppress(BlockingIOError):
                tail = tails[connection] = tails[connection][-10:] + connection.recv(1 << 20)
                assert b'{"error"' not in tail, tail[-500:]
                if b"[DONE]" in tail:
                    connection.close()
                    del tails[connection]
    front, workers = (now - then for now, then in zip(spent(server), before, strict=True))
    return time.perf_counter() - began, front, workers


def measure(server: Server, name: str, requests: list[bytes], rate: float, tokens: int) -> None:
    seconds, front, workers = offer(server, requests, rate)
    count = len(requests)
    click.echo(
        f"{name:<7}{count / seconds:5.0f} requests and {count * tokens / seconds:6.0f} tokens a "
        f"second; the front end takes {front / seconds:.0%} of a core, "
        f"{front / count * 1e3:.1f} ms a request; "
        f"the media workers take {workers / count * 1e3:.1f} ms a request"
    )


@click.command(help=__doc__)
@click.option("--rate", default=50, show_default=True, help="Pages offered a second.")
@click.option("--tokens", default=300, show_default=True, help="Of each page's answer.")
@click.option("--pages", default=300, show_default=True)
def main(rate: int, tokens: int, pages: int) -> None:
    def some(count: int, output: int) -> list[bytes]:
        return list(islice(bodies(workloads(tiny=False)[-1]._replace(output=output)), count))

    text = json.dumps({"messages": user("Go."), "max_tokens": TEXT_TOKENS, "stream": True})
    flags = ("--load-format", "dummy", "--max-num-seqs", 256)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), tiny=False)
        with Server(folder, *flags, runner="benchmarks.page_intake:FastGpu", show_log=False) as up:
            offer(up, some(FILLING_PAGES, 1), rate)
            measure(up, "tokens", [text.encode()] * STREAMS, 1000, TEXT_TOKENS)
            measure(up, "pages", some(pages, 1), rate, 1)
            measure(up, "both", some(pages, tokens), rate, tokens)


if __name__ == "__main__":
    main()
