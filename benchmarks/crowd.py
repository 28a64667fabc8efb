"""Connections that hold on and do little, for the soak. They go to loopback only."""

import asyncio
import contextlib
import random
from collections import Counter

from tests.support.chats import CHAT
from vlserve.resources import raise_file_limit

RAMP_SECONDS = 10.0
LONGEST_REST = 60.0  # before one that was dropped comes back
TRICKLE_SECONDS = 10.0
# What each kind sends first, and then again and again.
KINDS = {
    "silent": (b"", b""),
    "idle": (b"GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n", b""),
    "trickling a head": (b"GET /v1/models HTTP/1.1\r\ncookie: ", b"a"),
    "trickling a body": (
        b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99999\r\n\r\n{" % CHAT.encode(),
        b" ",
    ),
}


class Crowd:
    def __init__(self, port: int) -> None:
        self.opened = self.most = 0
        self.dropped: Counter[str] = Counter()
        self._port = port
        self._open = 0

    async def run(self, size: int, seconds: float) -> None:
        raise_file_limit()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as members:
                for number in range(size):
                    members.create_task(self._member(number))

    async def _member(self, number: int) -> None:
        rng, kind = random.Random(number), list(KINDS)[number % len(KINDS)]
        await asyncio.sleep(rng.random() * RAMP_SECONDS)
        while True:
            with contextlib.suppress(OSError):
                await self._hold(*KINDS[kind])
            self.dropped[kind] += 1
            await asyncio.sleep(rng.random() * LONGEST_REST)

    async def _hold(self, first: bytes, then: bytes) -> None:
        """Returns when the server has closed the connection."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        self.opened, self._open = self.opened + 1, self._open + 1
        self.most = max(self.most, self._open)
        try:
            writer.write(first)
            while not reader.at_eof():
                try:
                    async with asyncio.timeout(TRICKLE_SECONDS):
                        await reader.read(4096)
                except TimeoutError:
                    writer.write(then)
        finally:
            self._open -= 1
            writer.transport.abort()
