"""What a batch costs: `python -m benchmarks.batches scale|throughput|latency`.

scale       Memory and CPU time for 5,000 and 50,000 lines, each with its own 4 kB image. The
            model is the tests' fake one, so that the server's own cost is all there is to see.
            With --pages, each image becomes SmolVLM-256M's 17 tiles, as a scanned page does.
throughput  The same requests as a batch and sent live, turn about, on SmolVLM-256M.
latency     A live request's time to first token, idle and beside a batch, on SmolVLM-256M.
"""

import contextlib
import functools
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import click
import psutil
from PIL import Image

from benchmarks.processes import process_tree
from tests.support.batches import CHAT, FINAL, jsonl, line
from tests.support.checkpoints import tiny
from tests.support.media import image_part
from tests.support.server import FAKE, SMOLVLM, Server

WORDS = "page invoice total date amount name street city order number tax paid due item".split()  # noqa: SIM905
rng = random.Random(0)


def words(count):
    return " ".join(rng.choices(WORDS, k=count))


def image_question(side, detail="low"):
    image = Image.frombytes("L", (side, side), rng.randbytes(side * side))
    return [image_part(image, detail=detail), {"type": "text", "text": "Read this."}]


serving = functools.partial(Server, show_log=False)


def submit(server, file):
    file = server.client.files.create(file=("in.jsonl", file), purpose="batch")
    create = server.client.batches.create
    return create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


def follow(server, batch, pause):
    while (batch := server.client.batches.retrieve(batch.id)).status not in FINAL:
        yield
        time.sleep(pause)
    assert batch.request_counts.completed == batch.request_counts.total > 0, batch


def spent(server):
    """Resident bytes and CPU seconds, of all the server's processes."""
    memory = seconds = 0
    for process in process_tree(server.pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory += process.memory_info().rss
            seconds += sum(process.cpu_times()[:4])
    return memory, seconds


@click.group()
def main():
    pass


@main.command()
@click.option("--lines", "counts", multiple=True, default=(5_000, 50_000))
@click.option("--pages", is_flag=True)
def scale(counts, pages):
    model, detail = (SMOLVLM, "high") if pages else (tiny("idefics3"), "low")
    for count in counts:
        with tempfile.TemporaryFile() as file, serving(model, runner=FAKE) as server:
            for number in range(count):
                file.write(jsonl([line(str(number), image_question(51, detail), max_tokens=2)]))
            size = file.tell()
            file.seek(0)
            memory, seconds = spent(server)
            peak = max(spent(server)[0] for _ in follow(server, submit(server, file), 0.25))
            each = (spent(server)[1] - seconds) / count
        print(
            f"{count} lines, {size / 1e6:.0f} MB: {(peak - memory) / 1e6:.0f} MB of memory added, "
            f"{each * 1000:.2f} ms of CPU a line"
        )


@main.command()
@click.option("--lines", "count", default=128)
@click.option("--rounds", default=6)
def throughput(count, rounds):
    def live(lines):
        with ThreadPoolExecutor(64) as pool:
            for reply in pool.map(lambda item: http.post(CHAT, json=item["body"]), lines):
                reply.raise_for_status()

    def batch(lines):
        list(follow(server, submit(server, jsonl(lines)), 0.1))

    options = {"max_tokens": 48, "ignore_eos": True, "temperature": 0}
    speeds = {live: [], batch: []}
    with serving(SMOLVLM, "--no-enable-prefix-caching", "--max-num-seqs", 32) as server:
        http = server.http
        lines = [line(str(number), words(48), **options) for number in range(count)]
        live(lines)  # the first pass pays for touching the cache
        batch(lines[:2])
        for turn in range(rounds):
            for way in (live, batch) if turn % 2 else (batch, live):
                began = time.perf_counter()
                way(lines)
                speeds[way].append(count / (time.perf_counter() - began))
    for way, values in speeds.items():
        print(way.__name__, "requests/s:", " ".join(f"{value:.2f}" for value in values))
    ratios = [b / a for a, b in zip(speeds[live], speeds[batch], strict=True)]
    print(f"batch / live, median: {statistics.median(ratios):.1%}")


@main.command()
@click.option("--requests", default=11)
def latency(requests):
    def first_token():
        waits = []
        for _ in range(requests):
            time.sleep(rng.uniform(0.1, 0.4))
            began = time.perf_counter()
            server.http.post(CHAT, json=line(words(32), max_tokens=1)["body"]).raise_for_status()
            waits.append(time.perf_counter() - began)
        return f"{1000 * statistics.median(waits):.0f} ms to the first token"

    def step():
        """The longest gap in a live stream: a step that also holds the batch's prompts."""
        body = line(words(8), max_tokens=20, ignore_eos=True, stream=True, logprobs=True)["body"]
        with server.http.stream("POST", CHAT, json=body) as reply:
            times = [time.perf_counter() for text in reply.iter_lines() if '"logprob"' in text]
        return max(b - a for a, b in itertools.pairwise(times))

    with serving(SMOLVLM) as server:
        print(f"idle: {first_token()}")
        for kind, question in (
            ("text", lambda: words(200)),
            ("images", lambda: image_question(64)),
        ):
            options = {"max_tokens": 32, "ignore_eos": True}
            batch = submit(server, jsonl(line(str(i), question(), **options) for i in range(1000)))
            time.sleep(1)
            print(f"beside a batch of {kind}: {first_token()}, a full step {1000 * step():.0f} ms")
            assert server.client.batches.cancel(batch.id).status == "cancelling"


if __name__ == "__main__":
    main()
