"""Typed, length-prefixed messages over a socket: blocking for the engine, asyncio for its owner."""

import asyncio
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable

from msgspec import msgpack

from vlserve.messages import FromEngine, ToEngine

_LENGTH = struct.Struct("<Q")
_ENCODER = msgpack.Encoder()
# Each of a request's choices brings its own copy of the pixels, until the engine takes it in.
READ_AHEAD_BYTES = 64 << 20


def _frame(message: ToEngine | FromEngine) -> bytearray:
    frame = bytearray(_LENGTH.size)
    _ENCODER.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


class EngineEnd:
    """Raises `ConnectionError` once the front end is gone.

    A thread reads ahead, so that a prompt's pixels cross the socket while a step runs.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._socket = sock
        self._sending = threading.Lock()
        self._inbox: deque[tuple[ToEngine | Exception, int]] = deque()  # each with its size
        self._held = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._read_ahead, name="channel", daemon=True).start()

    def send(self, message: FromEngine) -> None:
        with self._sending:
            self._socket.sendall(_frame(message))

    def pending(self) -> bool:
        return bool(self._inbox)

    def receive(self) -> ToEngine:
        with self._changed:
            self._changed.wait_for(self.pending)
            message, size = self._inbox.popleft()
            self._held -= size
            self._changed.notify()
        if isinstance(message, Exception):
            raise message
        return message

    def _read_ahead(self) -> None:
        decoder = msgpack.Decoder(ToEngine)
        try:
            while True:
                (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
                self._deliver(decoder.decode(self._read(length)), length)
                with self._changed:
                    self._changed.wait_for(lambda: self._held < READ_AHEAD_BYTES)
        except Exception as error:
            self._deliver(error, 0)

    def _deliver(self, message: ToEngine | Exception, size: int) -> None:
        with self._changed:
            self._inbox.append((message, size))
            self._held += size
            self._changed.notify()

    def _read(self, length: int) -> bytes:
        """In one call unless a signal comes: each call takes the interpreter from the step."""
        data = b""
        while len(data) < length:
            if not (more := self._socket.recv(length - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the front end is gone")
            data += more
        return data


class FrontEnd(asyncio.Protocol):
    """Messages are encoded only as the engine reads, so no waiting prompt's pixels are copied."""

    def __init__(self, receive: Callable[[FromEngine], None]) -> None:
        self.closed = False
        self.on_close: Callable[[], None] = lambda: None
        self._receive = receive
        self._decoder = msgpack.Decoder(FromEngine)
        self._buffer = bytearray()
        self._transport: asyncio.Transport | None = None
        self._unsent: deque[ToEngine] = deque()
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

    def send(self, message: ToEngine) -> None:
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
