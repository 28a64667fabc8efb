"""Whether the front end can feed a fast GPU: new pages come in while tokens stream out.

A real server gets letter pages of 1,496 image tokens at a fixed rate, and streams an answer to
each. The model is replaced by one that sleeps through each step. Pages are decoded in the media
workers, whose time is given apart because they run on other cores.
"""

import contextlib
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
from tests.support.chats import raw_post
from tests.support.server import Server


class FastCard(Sleeper):
    """Any page is encoded and read within one step."""

    def __init__(self, settings, checkpoint, tick):
        super().__init__(settings, checkpoint, tick)
        roomy = {"num_blocks": 1 << 16, "max_num_batched_tokens": 8192, "encoder_budget": 1 << 20}
        self.capacity = structs.replace(self.capacity, draft_rows=0, **roomy)


def cpu_seconds(server: Server) -> tuple[float, float]:
    """Of all the front end's threads, and of the media workers."""
    front = psutil.Process(server.pid)
    workers = [p for p in front.children() if "vlserve.multimodal.worker" in p.cmdline()]
    return sum(front.cpu_times()[:2]), sum(sum(p.cpu_times()[:2]) for p in workers)


def offer(server: Server, requests: list[bytes], rate: float) -> tuple[float, float, float]:
    """The seconds until all are answered, and the CPU seconds of the front end and the workers."""
    before, began, tails, sent = cpu_seconds(server), time.perf_counter(), {}, 0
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
    front, workers = (now - then for now, then in zip(cpu_seconds(server), before, strict=True))
    return time.perf_counter() - began, front, workers


@click.command(help=__doc__)
@click.option("--rate", default=50, show_default=True, help="Pages a second.")
@click.option("--tokens", default=300, show_default=True, help="Of each answer.")
@click.option("--pages", default=250, show_default=True)
def main(rate: int, tokens: int, pages: int) -> None:
    work = workloads(tiny=False)[-1]._replace(output=tokens)
    flags = ("--load-format", "dummy", "--max-num-seqs", 256)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), tiny=False)
        with Server(folder, *flags, runner="benchmarks.page_intake:FastCard", show_log=False) as up:
            offer(up, list(islice(bodies(work._replace(output=2)), 8)), 1000)
            seconds, front, workers = offer(up, list(islice(bodies(work), pages)), rate)
            _, bare, _ = offer(up, list(islice(bodies(work._replace(output=1)), 100)), rate)
    page = bare / 100
    click.echo(
        f"{pages} pages offered in {pages / rate:.1f} s were answered in {seconds:.1f} s.\n"
        f"At {rate} pages and {rate * tokens:,} tokens a second, the front end takes "
        f"{front / pages * rate:.0%} of a core: {page * 1e3:.1f} ms a page and "
        f"{(front / pages - page) / tokens * 1e6:.0f} us a token.\n"
        f"The media workers take {workers / pages * 1e3:.1f} ms a page."
    )


if __name__ == "__main__":
    main()
