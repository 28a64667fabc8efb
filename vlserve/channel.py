"""Typed, length-prefixed messages over a socket, between the server's processes.

All kinds of end speak alike, so any two can be joined. `incoming` is the type of the messages
that an end receives. A lost peer raises `ConnectionError`.
"""

import asyncio
import contextlib
import os
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack

T = TypeVar("T")

# Each of a request's choices brings its own copy of the pixels, until the engine takes it in.
READ_AHEAD_BYTES = 64 << 20
# With the usual 208 KiB, a page's pixels take each end some twenty turns of its loop.
SOCKET_BYTES = 4 << 20

_LENGTH = struct.Struct("<Q")
_ENCODER = msgpack.Encoder()


def _frame(message: Struct) -> bytearray:
    frame = bytearray(_LENGTH.size)
    _ENCODER.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def _widen(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):  # Linux gives what it allows, and others refuse
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)


class Channel(Generic[T]):
    """A blocking end. Any thread may send."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        sock.setblocking(True)
        _widen(sock)
        self.socket = sock
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(incoming)
        self._sending = threading.Lock()

    def send(self, message: Struct) -> None:
        with self._sending:
            self.socket.sendall(_frame(message))

    def receive(self) -> T:
        return self._decoder.decode(self.receive_bytes())

    def receive_bytes(self) -> bytes:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def _read(self, length: int) -> bytes:
        """In one call unless a signal comes: each call takes the interpreter from other threads."""
        data = b""
        while len(data) < length:
            if not (part := self.socket.recv(length - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the other process is gone")
            data += part
        return data


class ReadAheadChannel(Channel[T]):
    """A thread reads ahead, so that a prompt's pixels cross the socket while a step runs."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        super().__init__(sock, incoming)
        self._inbox: deque[tuple[T | Exception, int]] = deque()  # each with its size
        self._held = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._read_ahead, name="channel", daemon=True).start()

    def pending(self) -> bool:
        return bool(self._inbox)

    def receive(self) -> T:
        with self._changed:
            self._changed.wait_for(self.pending)
            message, size = self._inbox.popleft()
            self._held -= size
            self._changed.notify()
        if isinstance(message, Exception):
            raise message
        return message

    def _read_ahead(self) -> None:
        readable = select.poll()
        readable.register(self.socket, select.POLLIN)
        try:
            while True:
                readable.poll()  # In `recv`, Linux would wake it whenever the peer reads.
                data = self.receive_bytes()
                self._deliver(self._decoder.decode(data), len(data))
                del data
                with self._changed:
                    self._changed.wait_for(lambda: self._held < READ_AHEAD_BYTES)
        except Exception as error:
            self._deliver(error, 0)

    def _deliver(self, message: T | Exception, size: int) -> None:
        with self._changed:
            self._inbox.append((message, size))
            self._held += size
            self._changed.notify()


class AsyncChannel(Generic[T]):
    """An end for one task, which asks and awaits the answer."""

    def __init__(self, sock: socket.socket, incoming: Any, longest: int) -> None:
        sock.setblocking(False)
        _widen(sock)
        self.socket = sock
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(incoming)
        self._longest = longest

    async def send(self, message: Struct, data: bytes) -> None:
        """For `receive` and then `receive_bytes`. Neither end copies `data`."""
        for part in (_frame(message) + _LENGTH.pack(len(data)), data):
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
        _widen(transport.get_extra_info("socket"))

    def connection_lost(self, exc: Exception | None) -> None:
        transport, self._transport = self._transport, None
        try:
            if transport is not None and isinstance(exc, ConnectionError):
                self._read_the_rest(transport.get_extra_info("socket").fileno())
        finally:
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

    def _read_the_rest(self, fd: int) -> None:
        """A failed write ends the transport's reading, and the peer's last words may say why."""
        with contextlib.suppress(ConnectionError, BlockingIOError):
            while data := os.read(fd, SOCKET_BYTES):
                self.data_received(data)

    def _flush(self) -> None:
        transport = self._transport
        while self._unsent and transport and not (self._paused or transport.is_closing()):
            transport.write(_frame(self._unsent.popleft()))
