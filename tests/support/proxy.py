"""A loopback proxy that gives a sound server a fault, or stands in for a server altogether.

A fault is a function from a `Call` to a `Response`; `call.forward()` gets the server's own.
"""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

EVENTS = "text/event-stream"


@dataclass
class Response:
    status: int
    kind: str
    pieces: object  # an iterable of bytes: for a stream, its lines

    @classmethod
    def of(cls, value, status=200):
        return cls(status, "application/json", [json.dumps(value).encode()])

    @classmethod
    def error(cls, status, message="no"):
        return cls.of({"error": {"message": message}}, status)

    @classmethod
    def events(cls, *events):
        data = (event if isinstance(event, str) else json.dumps(event) for event in events)
        return cls(200, EVENTS, [f"data: {one}\n\n".encode() for one in data])

    def edited(self, edit):
        """`edit` changes, in place, the JSON object that is the body, or each one of a stream."""

        def change(piece):
            before, brace, rest = piece.partition(b"{")
            if not brace:
                return piece
            value = json.loads(brace + rest)
            edit(value)
            return before + json.dumps(value).encode() + b"\n"

        return Response(self.status, self.kind, map(change, self.pieces))


class Call:
    def __init__(self, handler, proxy, stack):
        self.method, self.path, self.headers = handler.command, handler.path, handler.headers
        self.raw = handler.rfile.read(int(self.headers.get("content-length", 0)))
        self.state = proxy.state  # for a fault to remember things in
        self._proxy, self._stack = proxy, stack
        self.body = {}
        with contextlib.suppress(ValueError):
            self.body = json.loads(self.raw)

    def forward(self):
        """Sends `body` as it now is."""
        content = json.dumps(self.body).encode() if self.body else self.raw
        names = ("content-type", "authorization", "accept")
        headers = {name: value for name in names if (value := self.headers.get(name))}
        reply = self._stack.enter_context(
            self._proxy.http.stream(self.method, self.path, content=content, headers=headers)
        )
        kind = reply.headers.get("content-type", "")
        pieces = _lines(reply) if kind.startswith(EVENTS) else [reply.read()]
        return Response(reply.status_code, kind, pieces)

    def hold(self, lock):
        """Until this call's response has ended."""
        self._stack.enter_context(lock)

    def hang(self):
        self._proxy.released.wait()
        return Response.error(503)


def _lines(reply):
    rest = b""
    for piece in reply.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line + b"\n" for line in lines)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256


class Proxy:
    def __init__(self, upstream="", fault=Call.forward):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=upstream, timeout=300, trust_env=False, limits=limits, verify=False
        )
        self.released = threading.Event()
        self.state = {"lock": threading.Lock()}
        self.calls = []
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                gone = contextlib.suppress(OSError, httpx.HTTPError)
                with gone, contextlib.ExitStack() as stack:
                    proxy.calls.append(call := Call(self, proxy, stack))
                    response = fault(call)
                    self.send_response(response.status)
                    self.send_header("content-type", response.kind)
                    self.end_headers()
                    for piece in response.pieces:
                        if proxy.released.is_set():
                            return
                        self.wfile.write(piece)

            do_GET = do_POST = do_DELETE = answer

            def log_message(self, *_):
                pass

        self._listener = _Listener(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._listener.server_port}"

    def __enter__(self):
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self._listener.shutdown()
        self._listener.server_close()
