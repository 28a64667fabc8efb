"""What input costs the front end: `python -m benchmarks.media [refusals scaling memory health]`.

The server is a real one with SmolVLM's tokenizer and tiling. Its model is a fake, so that the
figures are the front end's and its workers' alone. Memory is read from /proc, so this needs Linux.
"""

import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from PIL import Image

from benchmarks.processes import media_workers, peak_bytes, reset_peak, resident_bytes
from tests.support.chats import CHAT
from tests.support.checkpoints import tiny
from tests.support.media import Host, encode, header_only, image_part, noise, turn
from tests.support.server import FAKE, SMOLVLM, Server


def body(*parts, **fields):
    return json.dumps({"messages": [turn("user", *parts)], "max_tokens": 1} | fields).encode()


def front_end(server):
    """The ids of the server's process and its media workers."""
    return [server.pid, *(worker.pid for worker in media_workers(server.pid))]


def cost(server, raw, route=CHAT):
    """The reply, its seconds, and the processes' peak memory above what they held before, in MB."""
    before = {}
    for pid in front_end(server):
        reset_peak(pid)
        before[pid] = resident_bytes(pid)
    started = time.perf_counter()
    reply = server.http.post(route, content=raw)
    seconds = time.perf_counter() - started
    added = sum(peak_bytes(pid) - before.get(pid, 0) for pid in front_end(server))
    return reply, seconds, added / 1e6


def warm(server):
    parts = [image_part(noise(seed=-seed), detail="low") for seed in range(1, 5)]
    server.http.post(CHAT, content=body(*parts)).raise_for_status()


def photo(seed=0):
    """50 megapixels, with enough detail to be a file of a camera's size."""
    image, patch = Image.new("RGB", (8660, 5774)), noise(300, 300, seed).resize((1200, 1200))
    for left in range(0, image.width, 1200):
        for top in range(0, image.height, 1200):
            image.paste(patch, (left, top))
    return encode(image, "JPEG", quality=80)


def refusals():
    large = photo()
    huge_gif = b"GIF89a\xff\xff\xff\xff" + encode(noise(), "GIF")[10:]
    with (
        Host() as host,
        Server(
            SMOLVLM, "--allowed-media-domains", "127.0.0.1", runner=FAKE, show_log=False
        ) as server,
    ):
        host.routes["/endless"] = 200, {"content-length": None}, bytes(140 << 20)
        cases = {
            "a PNG that declares 60,000 x 60,000": lambda: [
                image_part(header_only(60_000, 60_000))
            ],
            "a GIF that declares 65,535 x 65,535": lambda: [image_part(huge_gif)],
            "500 images": lambda: [image_part(noise(seed=seed)) for seed in range(500)],
            "100 images, too long": lambda: [image_part(noise(seed=seed)) for seed in range(100)],
            "a 50-megapixel photo and too much text": lambda: [image_part(large), " word" * 7500],
            "a 50-megapixel photo cut in half": lambda: [image_part(large[: len(large) // 2])],
            "a 20 MB PDF": lambda: [image_part(b"%PDF" + bytes(20_000_000))],
            "250,000 characters of text": lambda: ["word " * 50_000],
            "50 MB of text": lambda: ["word " * 10_000_000],
            "100,000 parts": lambda: ["a"] * 100_000,
            "a URL with an endless body": lambda: [image_part(f"{host.url}/endless")],
        }
        warm(server)
        for name, parts in cases.items():
            reply, seconds, memory = cost(server, body(*parts()))
            assert reply.status_code in (400, 413), reply.text
            print(f"{name:42} {reply.json()['error']['code']:24} {seconds:6.3f} s {memory:4.0f} MB")


def scaling():
    def pages(count, seed):
        pictures = (noise(160, 120, 1000 * seed + count + i * 10**6) for i in range(count))
        return [image_part(encode(p.resize((640, 480)), "JPEG"), detail="low") for p in pictures]

    def words(count, seed):
        return [" ".join(f"word{chr(97 + (i + seed) % 26)}" for i in range(count // 2))]

    with Server(SMOLVLM, runner=FAKE, show_log=False) as server:
        warm(server)
        for make, usual in ((pages, 4), (words, 20_000)):
            for count in (usual, 10 * usual):
                runs = [cost(server, body(*make(count, seed)), "/tokenize") for seed in range(3)]
                seconds = statistics.median(run[1] for run in runs)
                tokens, memory = runs[0][0].json()["count"], max(run[2] for run in runs)
                print(
                    f"{count:6} {make.__name__}: {tokens:6} tokens {seconds:.3f} s {memory:.1f} MB"
                )


def memory():
    """Images of 448 x 448 after resizing, which fill the cache within the first 500."""
    with Server(tiny("qwen2_vl"), runner=FAKE, show_log=False) as server:
        for first in range(0, 5000, 10):
            seeds = range(first, first + 10)
            parts = [image_part(noise(16, 16, seed), min_pixels=448 * 448) for seed in seeds]
            server.http.post(CHAT, content=body(*parts)).raise_for_status()
            if (first + 10) % 1000 == 0:
                held = sum(map(resident_bytes, front_end(server))) / 1e6
                print(f"{first + 10} images: {held:.0f} MB")


def send(url, bodies):
    client = httpx.Client(base_url=url, timeout=120, trust_env=False)
    with client, ThreadPoolExecutor(4) as threads:
        for reply in threads.map(lambda raw: client.post(CHAT, content=raw), bodies):
            reply.raise_for_status()


def health():
    large = photo()
    bodies = [body(image_part(large + bytes(n))) for n in range(8)]  # distinct files
    with Server(SMOLVLM, runner=FAKE, show_log=False) as server:
        warm(server)
        # The photos are sent by another process, so that sending them cannot delay the probes.
        sender = multiprocessing.get_context("fork").Process(target=send, args=(server.url, bodies))
        sender.start()
        waits = []
        while sender.is_alive():
            started = time.perf_counter()
            server.http.get("/health").raise_for_status()
            waits.append(1000 * (time.perf_counter() - started))
            time.sleep(0.01)
        assert sender.exitcode == 0
        print(
            f"{len(waits)} probes amid 8 photos of {len(large) / 1e6:.0f} MB, four at a time: "
            f"median {statistics.median(waits):.1f} ms, worst {max(waits):.1f} ms"
        )


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (refusals, scaling, memory, health)}
    for name in sys.argv[1:] or measures:
        measures[name]()
