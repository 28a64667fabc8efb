"""A route that only the engine knows. The request and its reply pass through as they are."""

import re
from collections.abc import Iterable

from vlserve.gateway.engine import Engine
from vlserve.gateway.ticket import Ticket, Upstream
from vlserve.gateway.watchdog import MAX_PATIENCE, Flight
from vlserve.http.asgi import Scope, Send

# Headers that belong to one connection, to our own access rules, or to the body as it came.
_NOT_PASSED = re.compile(
    rb"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|content-length"
    rb"|date|server|authorization|x-api-key|cookie|origin|proxy-.*|access-control-.*"
)
_REPLAYABLE = re.compile(r"(/[A-Za-z0-9_-]+)+")
# These only compute, so no harm comes of sending one twice.
_REPEATABLE = re.compile(
    r"(/v\d)?/(embeddings?|rerank|reranking|score|classify|pooling|encode|(de)?tokenize|generate"
    r"|(chat/)?completions?|infill|invocations|audio/(transcriptions|translations))(\?.*)?"
)


class Passthrough(Ticket):
    def __init__(self, scope: Scope, body: bytes, send: Send) -> None:
        super().__init__(scope["state"]["request_id"])
        query = scope["query_string"]
        self._target = (scope["raw_path"] + b"?" * bool(query) + query).decode("latin-1")
        self._method = scope["method"]
        self._headers = _passed(scope["headers"])
        self._body = body
        self._send = send
        self.begun = False  # the client has a status

    def flight(self, engine: Engine) -> Flight:
        return Flight(self, MAX_PATIENCE)

    def fingerprint(self) -> bytes:
        return hash((self._method, self._target, self._body)).to_bytes(8, signed=True)

    def obstacle(self) -> str | None:
        if self.begun:
            return "its reply had begun"
        harmless = self._method in ("GET", "HEAD") or _REPEATABLE.fullmatch(self._target)
        return None if harmless or not self.sent else "a request to this route is never sent twice"

    async def attempt(self, upstream: Upstream, flight: Flight) -> None:
        replayable = self._method == "POST" and _REPLAYABLE.fullmatch(self._target)
        self.sent = upstream.history.begin(
            self.id, self._target if replayable else None, self._body
        )
        engine = upstream.engine
        async with engine.client.open(
            self._method, self._target, self._body, self._headers
        ) as response:
            if response.is_server_error:
                await engine.confirm_working()
            headers = [h for h in _passed(response.headers.raw) if h[0] != b"x-request-id"]
            self.begun = True
            await self._send(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )
            if self._method != "HEAD":
                async for piece in response.aiter_raw():
                    await self._send(
                        {"type": "http.response.body", "body": piece, "more_body": True}
                    )


def _passed(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(k.lower(), v) for k, v in headers if not _NOT_PASSED.fullmatch(k.lower())]
