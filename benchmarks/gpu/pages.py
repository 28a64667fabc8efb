"""Document pages through the real HTTP server, which streams its answers."""

import json
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from typing import Any

from PIL import Image

from benchmarks.gpu.model import PIXELS_PER_TOKEN
from benchmarks.gpu.parts import Row
from benchmarks.gpu.work import Work
from replay.bench.pages import pages
from replay.images import data_url
from tests.support.server import Server
from vlserve.config import Settings

SAMPLING = {
    "greedy": {"temperature": 0},
    "top_p and penalties": {
        "temperature": 0.7,
        "top_p": 0.9,
        "repetition_penalty": 1.05,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.1,
    },
}


def bodies(work: Work, **fields: Any) -> Iterator[bytes]:
    """Chat requests without end, each with a JPEG of a page that no cache has seen."""
    size = tuple(PIXELS_PER_TOKEN * tokens for tokens in reversed(work.image))
    for page in cycle([page.image().resize(size) for page in islice(pages(), 3)]):
        page.paste(Image.frombytes("RGB", (16, 16), os.urandom(3 * 16 * 16)))
        image = {"type": "image_url", "image_url": {"url": data_url(page, "JPEG", quality=85)}}
        content = [image, {"type": "text", "text": "Read this."}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": work.output}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        yield json.dumps(body | fields).encode()


def time_server(settings: Settings, work: Work) -> Iterator[Row]:
    flags = ["--load-format", "dummy", "--no-speculative-decoding"]
    flags += ["--attention-backend", settings.attention_backend]
    flags += ["--kv-cache-dtype", settings.kv_cache_dtype]
    flags += ["--quantization", settings.quantization] if settings.quantization else []
    flags += ["--enforce-eager"] * settings.enforce_eager
    flags += ["--deterministic"] * settings.deterministic
    with Server(settings.model, *flags, wait=False, show_log=False) as server:
        server.wait_ready(seconds=float("inf"))  # the part has its own limit
        yield {"log": server.log()}
        for name, fields in SAMPLING.items():
            _send_all(server, work._replace(requests=min(work.requests, 8), output=2), fields)
            yield {"work": work.name, "sampling": name, **_send_all(server, work, fields)}
        assert not server.health()["restarts"], server.log()[-6000:]


def _send_all(server: Server, work: Work, fields: dict[str, Any]) -> Row:
    requests = list(islice(bodies(work, **fields), work.requests))
    began = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        firsts = list(pool.map(partial(_stream, server, work), requests))
    seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "requests_per_second": work.requests / seconds,
        "tokens_per_second": work.counted / seconds,
        "median_first_token_seconds": statistics.median(firsts) - began,
    }


def _stream(server: Server, work: Work, body: bytes) -> float:
    """When the first token came."""
    with server.http.stream("POST", "/v1/chat/completions", content=body) as reply:
        first, text = time.perf_counter(), reply.read()
    assert reply.is_success and b'"usage":{' in text, text[-500:]
    usage = json.loads(text.split(b"data: ")[-2])["usage"]
    assert usage["completion_tokens"] == work.output and usage["prompt_tokens"] > work.image_tokens
    return first
