import asyncio
import fcntl
import socket
import tracemalloc

import pytest
import uvloop

from vlserve import channel
from vlserve.channel import AsyncChannel, CallbackChannel, Channel, ReadAheadChannel
from vlserve.messages import FromEngine, Ping, Submit, Taking, ToEngine
from vlserve.resources import raise_file_limit
from vlserve.types import Pixels, Prompt, SamplingParams


async def test_waiting_messages_are_not_copied_and_arrive_in_order():
    ours, theirs = socket.socketpair()
    front = CallbackChannel(FromEngine, lambda _: None)
    await asyncio.get_running_loop().create_unix_connection(lambda: front, sock=ours)
    prompt = Prompt((1,), (), {"a": Pixels(1, 600, 600, bytes(600 * 600 * 3))})
    messages = [Submit(seq, prompt, SamplingParams(max_tokens=1)) for seq in range(32)]
    tracemalloc.start()
    for message in messages:
        front.send(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with theirs:
        engine = ReadAheadChannel(theirs, ToEngine)
        assert await asyncio.to_thread(lambda: [engine.receive() for _ in messages]) == messages
    front.close()
    assert peak < 8 * prompt.nbytes


async def test_the_engine_reads_ahead_while_it_is_busy_but_only_so_far(monkeypatch):
    monkeypatch.setattr(channel, "READ_AHEAD_BYTES", 3_000_000)
    ours, theirs = socket.socketpair()
    front = CallbackChannel(FromEngine, lambda _: None)
    await asyncio.get_running_loop().create_unix_connection(lambda: front, sock=ours)
    prompt = Prompt((1,), (), {"a": Pixels(1, 600, 600, bytes(600 * 600 * 3))})
    with theirs:
        engine = ReadAheadChannel(theirs, ToEngine)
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


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("unread", [False, True], ids=["all read", "some unread"])
def test_last_messages_arrive_though_a_send_is_first_to_find_the_peer_gone(run, unread):
    async def converse():
        ours, theirs = socket.socketpair()
        front, closed = CallbackChannel(FromEngine, received.append), asyncio.Event()
        front.on_close = closed.set
        await asyncio.get_running_loop().create_unix_connection(lambda: front, sock=ours)
        if unread:
            ours.send(b"never read")
        with theirs:
            for message in last:
                Channel(theirs, ToEngine).send(message)
        front.send(Ping())
        await closed.wait()
        assert received == last

    last, received = [Taking(seq) for seq in range(50)], []
    run(converse())


def test_a_descriptor_above_1023_works():
    raise_file_limit()
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket(fileno=fcntl.fcntl(theirs, fcntl.F_DUPFD, 1100)) as high:
        engine = ReadAheadChannel(high, ToEngine)
        Channel(ours, FromEngine).send(Ping())
        assert engine.receive() == Ping()


async def test_a_message_past_the_limit_is_refused_unread():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(theirs, FromEngine).send(Ping())
        with pytest.raises(ConnectionError, match="too long"):
            await AsyncChannel(ours, ToEngine, longest=4).receive()
