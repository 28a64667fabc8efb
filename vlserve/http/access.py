"""What stands before every route: the request's id, its origin, its key and the room for it."""

import hashlib
import hmac
import re
import time
import uuid
from collections.abc import Awaitable, Callable

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.http.asgi import App, Message, Receive, Scope, Send, send_json
from vlserve.http.rebinding import is_loopback, may_be_rebound
from vlserve.metrics import Metrics
from vlserve.protocols import error_body

MAX_ID_LENGTH = 128

_PROBES = re.compile(r"/health/?|/live/?")
_METRICS = re.compile(r"/metrics/?")
_DOCS = re.compile(r"/docs/?")
_PUBLIC = re.compile(r"/|/playground/[\w-]+\.\w+")
_NOT_IN_AN_ID = re.compile(rb"[^A-Za-z0-9._:=+@-]")

Headers = dict[bytes, bytes]
Pairs = list[tuple[bytes, bytes]]


class Guard:
    def __init__(self, app: App, settings: Settings, metrics: Callable[[], Metrics]) -> None:
        """A gateway gets its metrics when it learns the name of its model."""
        self._app = app
        self._metrics = metrics
        self._key = _digest(settings.api_key.encode()) if settings.api_key else None
        self._origins = {origin.encode() for origin in settings.allowed_origins}
        self._hosts = {origin.rpartition(b"://")[2] for origin in self._origins}
        self._public_metrics = settings.public_metrics
        # Nothing but its address protects such a server, and a page's author can point any name of
        # their own at that address.
        self._local_names_only = self._key is None and is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers: Headers = dict(scope["headers"])
        request_id = _request_id(headers)
        scope.setdefault("state", {})["request_id"] = request_id.decode()
        added = [(b"x-request-id", request_id)]
        began, status, path = time.monotonic(), 0, scope["path"]

        def send_with_headers(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        try:
            await self._route(scope, headers, added, receive, send_with_headers)
        finally:
            if status and not (_PROBES.fullmatch(path) or _METRICS.fullmatch(path)):
                handler = scope.get("path_template", "none")  # never the client's own text
                self._metrics().replied(handler, scope["method"], status, time.monotonic() - began)

    async def _route(
        self, scope: Scope, headers: Headers, added: Pairs, receive: Receive, send: Send
    ) -> None:
        """`added` are headers that the reply will get."""
        origin = headers.get(b"origin")
        if origin is not None and self._origins & {origin.lower(), b"*"}:
            added += _cors_headers(origin, headers)
            if scope["method"] == "OPTIONS":  # a preflight carries no key
                return await send_json(send, 200, {}, {})
        elif origin is not None and not self._is_own(origin, headers):
            message = "Pages of this origin may not call the server. See --allowed-origins."
            return await _refuse(scope, send, ApiError(403, "origin_not_allowed", message))
        if not _PROBES.fullmatch(scope["path"]) and (error := self._refusal(scope, headers)):
            return await _refuse(scope, send, error)
        await self._app(scope, receive, send)

    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        path = scope["path"]
        if self._key is None:
            named = self._hosts & {headers.get(b"host", b"").lower(), b"*"}
            if not named and may_be_rebound(scope, headers):
                message = (
                    "This server has no API key, so it refuses a public domain name that leads to "
                    "loopback. Use localhost, set --api-key, or add this address, as "
                    "http://NAME:PORT, to --allowed-origins."
                )
                return ApiError(403, "origin_not_allowed", message)
        elif not (
            _has_key(headers, self._key)
            or _PUBLIC.fullmatch(path)
            or (self._public_metrics and _METRICS.fullmatch(path))
        ):
            if not (_DOCS.fullmatch(path) and b"text/html" in headers.get(b"accept", b"")):
                message = "Send this server's API key in the header `Authorization: Bearer KEY`."
                return ApiError(401, "invalid_api_key", message)
            scope["state"]["locked"] = True  # a browser gets a page that asks for the key
        if scope["state"].get("crowded"):
            return ApiError(429, "overloaded", "Too many requests are open. Try again soon.")
        return None

    def _is_own(self, origin: bytes, headers: Headers) -> bool:
        authority = origin.partition(b"://")[2].lower()
        host = re.sub(r":\d+$", "", authority.decode("latin-1"))
        if self._local_names_only and not is_loopback(host):
            return False
        # A proxy may have rewritten Host, but only a browser sets Sec-Fetch-Site.
        same_host = authority == headers.get(b"host", b"?").lower()
        return same_host or headers.get(b"sec-fetch-site") == b"same-origin"


def _has_key(headers: Headers, digest: bytes) -> bool:
    """As a bearer token, or in the header that Anthropic's clients use."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    # Digests have one length, so the time taken tells nothing of the key's.
    return any(hmac.compare_digest(_digest(key.strip()), digest) for key in offered)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _request_id(headers: Headers) -> bytes:
    """A label for logs and records. Nothing is looked up by it, so clients may repeat one."""
    given = headers.get(b"x-request-id", b"").strip()[:MAX_ID_LENGTH]
    return _NOT_IN_AN_ID.sub(b"_", given) or f"req_{uuid.uuid4().hex}".encode()


def _cors_headers(origin: bytes, headers: Headers) -> Pairs:
    added = [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", b"x-request-id, retry-after, x-should-retry"),
        (b"vary", b"origin"),
    ]
    if b"access-control-request-method" in headers:
        added += [
            (b"access-control-allow-methods", b"GET, POST, DELETE"),
            (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"*")),
            (b"access-control-max-age", b"600"),
        ]
    return added


async def _refuse(scope: Scope, send: Send, error: ApiError) -> None:
    challenge = {"www-authenticate": "Bearer"} if error.status == 401 else {}
    body = error_body(scope["path"], error)
    await send_json(send, error.status, body, error.headers() | challenge)
