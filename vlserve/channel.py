"""Typed, length-prefixed messages over a socket, between the server's processes.

The three kinds of end speak alike, so any two can be joined. `incoming` is the type of the messages
that an end receives. A lost peer raises `ConnectionError`.
"""

import asyncio
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_ENCODER = msgpack.Encoder()


def _frame(message: Struct) -> bytearray:
    frame = bytearray(_LENGTH.size)
    _ENCODER.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


class Channel(Generic[T]):
    """A blocking end. Any thread may send."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        sock.setblocking(True)
        self.socket = sock
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(incoming)
        self._sending = threading.Lock()
        self._poll = select.poll()  # `select.select` fails on a descriptor above 1023
        self._poll.register(sock, select.POLLIN)

    def send(self, message: Struct) -> None:
        with self._sending:
            self.socket.sendall(_frame(message))

    def pending(self, seconds: float = 0) -> bool:
        return bool(self._poll.poll(1000 * seconds))

    def receive(self) -> T:
        return self._decoder.decode(self.receive_bytes())

    def receive_bytes(self) -> bytes:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:  # more than once only after a signal
            if not (part := self.socket.recv(length - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the other process is gone")
            data += part
        return data


class AsyncChannel(Generic[T]):
    """An end for one task, which asks and awaits the answer."""

    def __init__(self, sock: socket.socket, incoming: Any, longest: int) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(incoming)
        self._longest = longest

    async def send(self, message: Struct) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, _frame(message))

    async def send_bytes(self, data: bytes) -> None:
        """For `receive_bytes`. Neither end copies them."""
        for part in (_LENGTH.pack(len(data)), data):
            await asyncio.get_running_loop().sock_sendall(self.socket, part)

    async def receive(self) -> T:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        if length > self._longest:
            raise ConnectionAbortedError(f"a message of {length} bytes is too long")
        return self._decoder.decode(await self._read(length))

    async def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self.socket, rest)):
                raise ConnectionResetError("the other process is gone")
            rest = rest[count:]
        return data


class CallbackChannel(asyncio.Protocol, Generic[T]):
    """An end that never waits: it calls `receive` with each message, and `on_close` at the end.

    Messages are encoded only as the peer reads, so no waiting prompt's pixels are copied.
    """

    def __init__(self, incoming: Any, receive: Callable[[T], None]) -> None:
        self.closed = False
        self.on_close: Callable[[], None] = lambda: None
        self._receive = receive
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(incoming)
        self._buffer = bytearray()
        self._transport: asyncio.Transport | None = None
        self._unsent: deque[Struct] = deque()
        self._paused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.closed = True
        self.on_close()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            message = self._decoder.decode(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
            self._receive(message)

    def send(self, message: Struct) -> None:
        self._unsent.append(message)
        self._flush()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush()

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def _flush(self) -> None:
        transport = self._transport
        while self._unsent and transport and not (self._paused or transport.is_closing()):
            transport.write(_frame(self._unsent.popleft()))
