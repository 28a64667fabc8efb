"""The front end's memory for one large unstreamed reply, and the longest wait for `/live`.

The model is the tests' fake one, which draws tokens faster than the front end can take them.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.processes import peak_bytes, resident_bytes
from tests.support.chats import CHAT, user
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, Server
from vlserve.config import MIB


def reply_size(server: Server, choices: int, tokens: int) -> int:
    body = {"messages": user("Go."), "n": choices, "max_tokens": tokens, "temperature": 1}
    with server.http.stream("POST", CHAT, json=body | {"logprobs": True, "top_logprobs": 20}) as r:
        return sum(map(len, r.raise_for_status().iter_raw()))


@click.command(help=__doc__)
@click.option("--choices", default=128, show_default=True)
@click.option("--tokens", default=800, show_default=True)
def main(choices: int, tokens: int) -> None:
    flags = ("--kv-cache-memory-bytes", "64M")
    with Server(tiny("llama"), *flags, runner=FAKE, show_log=False) as server:
        reply_size(server, 1, 8)
        before, longest = resident_bytes(server.pid), 0.0
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(reply_size, server, choices, tokens)
            while not reply.done():
                began = time.monotonic()
                server.http.get("/live").raise_for_status()
                longest = max(longest, time.monotonic() - began)
                time.sleep(0.02)
        size, taken = reply.result() / MIB, (peak_bytes(server.pid) - before) / MIB
    click.echo(f"a reply of {size:.0f} MiB took {taken:.0f} MiB, {taken / size:.2f} times its size")
    click.echo(f"/live waited for {longest:.2f} s at most")


if __name__ == "__main__":
    main()
