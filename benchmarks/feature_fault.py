"""What a fault on every request with `logprobs` costs the others, under a batch of 500 of them.

Healthy clients and a prober run first in peace, and then for as long from the batch's creation on.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from tests.support.batches import CHAT, jsonl, line
from tests.support.load import Stream
from tests.support.server import FAULTY, SMOLVLM, Server

CLIENTS = 4
LINES = 500
PROBE_SECONDS = 0.05


def client(server: Server, number: int, until: float) -> int:
    tokens = 0
    while time.monotonic() < until:
        stream = Stream(server, f"Story {number}.", max_tokens=32, seed=tokens).wait()
        assert stream.error is None, stream.error
        tokens += len(stream.tokens)
    return tokens


def measure(server: Server, seconds: float) -> tuple[float, float]:
    """The healthy clients' tokens a second, and the share of probes that got 200."""
    began, probes = time.monotonic(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        counts = [pool.submit(client, server, n, began + seconds) for n in range(CLIENTS)]
        while time.monotonic() < began + seconds:
            probes.append(server.http.get("/health").is_success)
            time.sleep(PROBE_SECONDS)
    tokens = sum(count.result() for count in counts)
    return tokens / (time.monotonic() - began), sum(probes) / len(probes)


@click.command(help=__doc__)
@click.option("--model", default=SMOLVLM, show_default=True)
@click.option("--seconds", default=40.0, show_default=True)
def main(model: str, seconds: float) -> None:
    with tempfile.NamedTemporaryFile() as broken:
        Path(broken.name).write_text("logprobs")
        env = {"VLSERVE_TEST_BROKEN": broken.name}
        with Server(model, runner=FAULTY, env=env, show_log=False) as server:
            lines = jsonl(line(f"Line {n}.", max_tokens=8, logprobs=True) for n in range(LINES))
            file = server.client.files.create(file=("in.jsonl", lines), purpose="batch")
            calm, _ = measure(server, seconds)
            batch = server.client.batches.create(
                input_file_id=file.id, endpoint=CHAT, completion_window="24h"
            )
            speed, healthy = measure(server, seconds)
            batch, health = server.client.batches.retrieve(batch.id), server.health()
    click.echo(f"/health is 200 in {healthy:.1%} of probes, and ends as {health}")
    click.echo(f"healthy requests: {speed:.0f} tokens/s, {speed / calm:.0%} of {calm:.0f}")
    click.echo(f"the batch is {batch.status}: {batch.errors}")


if __name__ == "__main__":
    main()
