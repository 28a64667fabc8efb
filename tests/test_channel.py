import asyncio
import socket
import tracemalloc

import pytest

from vlserve import channel
from vlserve.channel import EngineEnd, FrontEnd
from vlserve.messages import Submit
from vlserve.types import Pixels, Prompt, SamplingParams


async def test_waiting_messages_are_not_copied_and_arrive_in_order():
    ours, theirs = socket.socketpair()
    front = FrontEnd(lambda _: None)
    await asyncio.get_running_loop().create_unix_connection(lambda: front, sock=ours)
    prompt = Prompt((1,), (), {"a": Pixels(1, 600, 600, bytes(600 * 600 * 3))})
    messages = [Submit(seq, prompt, SamplingParams(max_tokens=1)) for seq in range(32)]
    tracemalloc.start()
    for message in messages:
        front.send(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with theirs:
        engine = EngineEnd(theirs)
        assert await asyncio.to_thread(lambda: [engine.receive() for _ in messages]) == messages
    front.close()
    assert peak < 8 * prompt.nbytes


async def test_the_engine_reads_ahead_while_it_is_busy_but_only_so_far(monkeypatch):
    monkeypatch.setattr(channel, "READ_AHEAD_BYTES", 3_000_000)
    ours, theirs = socket.socketpair()
    front = FrontEnd(lambda _: None)
    await asyncio.get_running_loop().create_unix_connection(lambda: front, sock=ours)
    prompt = Prompt((1,), (), {"a": Pixels(1, 600, 600, bytes(600 * 600 * 3))})
    with theirs:
        engine = EngineEnd(theirs)
        for seq in range(8):
            front.send(Submit(seq, prompt, SamplingParams(max_tokens=1)))
        while len(engine._inbox) < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        assert len(engine._inbox) == 3
        assert [(await asyncio.to_thread(engine.receive)).seq for _ in range(8)] == [*range(8)]
        front.close()
        with pytest.raises(ConnectionError):
            await asyncio.to_thread(engine.receive)
