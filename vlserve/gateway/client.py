"""Talks to one engine over HTTP."""

import asyncio
import contextlib
import errno
import re
from collections.abc import AsyncIterator, Mapping

import httpx
import msgspec

from vlserve.errors import ApiError
from vlserve.gateway.address import Address
from vlserve.gateway.transport import LeanTransport
from vlserve.serving.request import Json

HeaderTypes = Mapping[str, str] | list[tuple[bytes, bytes]]
JSON_TYPE = {"content-type": "application/json"}

# Where vLLM, SGLang, vlserve and llama.cpp count the tokens that they have worked on.
COUNTERS = {
    "/metrics": re.compile(
        rb"^\w+:(?:(?:prompt|generation|realtime)_tokens|n_decode)_total\b.*", re.MULTILINE
    ),
    "/slots": re.compile(rb'"(?:id_task|n_decoded|n_prompt_tokens_processed)":\s*\d+'),
}
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL)
_CODES = {400: "invalid_value", 404: "not_found", 413: "request_too_large", 429: "overloaded"}
_STATUSES = {code: status for status, code in _CODES.items()} | {"unavailable": 503}


class Broken(Exception):
    """The connection failed, or what came over it is not what the API promises."""

    def __init__(self, problem: str, *, refused: bool = False) -> None:
        super().__init__(problem)
        self.refused = refused  # nothing was sent


class Client:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._transport = LeanTransport()

    @contextlib.asynccontextmanager
    async def open(
        self, method: str, path: str, body: bytes = b"", headers: HeaderTypes = JSON_TYPE
    ) -> AsyncIterator[httpx.Response]:
        """Raises `Broken` if the connection fails, in the block too."""
        request = httpx.Request(method, self.address.url + path, content=body, headers=headers)
        request.headers.update({**self.address.credentials, "connection": "close"})
        try:
            response = await self._transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        except (OSError, httpx.HTTPError) as error:
            if getattr(error.__cause__, "errno", None) in _OUR_SHORTAGES:
                message = "The gateway is out of connections. Try again soon."
                raise ApiError(429, "overloaded", message) from None
            if isinstance(error, httpx.ConnectError):
                refused = isinstance(error.__cause__, ConnectionRefusedError)
                problem = "it takes no connections" if refused else str(error)
                raise Broken(problem, refused=True) from None
            raise Broken(str(error) or type(error).__name__) from None

    async def ask(self, path: str, body: Json | None = None) -> bytes:
        """POSTs the body, or GETs. A status of error raises `ApiError`."""
        method, content = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        async with self.open(method, path, content) as response:
            content = await response.aread()
        if not response.is_success:
            raise refusal(response.status_code, content)
        return content

    async def models(self) -> list[Json]:
        listing = decode(await self.ask("/v1/models")).get("data")
        cards = listing if isinstance(listing, list) else []
        return [card for card in cards if isinstance(card, dict) and "id" in card]

    async def counters(self, path: str) -> list[bytes]:
        """Values that change when the engine works. Empty if it shows none there."""
        try:
            return COUNTERS[path].findall(await self.ask(path))
        except (ApiError, Broken):
            return []

    async def listens(self) -> bool:
        """Makes no request, so the engine logs nothing."""
        try:
            _, writer = await asyncio.open_connection(self.address.host, self.address.port)
        except OSError as error:
            return error.errno in _OUR_SHORTAGES
        writer.close()
        return True


def decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=dict)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise Broken("its reply is not a whole JSON object") from None


def refusal(status: int | None, content: bytes) -> ApiError:
    """An engine's error, from a reply's body or, with no status, from an event."""
    try:
        body = decode(content)
    except Broken:
        body = {"message": content[:300].decode(errors="replace")}
    # SGLang's error is the body itself. It, vLLM and llama.cpp put the status in `code`.
    error = body.get("error") or body
    error = error if isinstance(error, dict) else {"message": error}
    code, param = error.get("code"), error.get("param")
    status = status or (code if isinstance(code, int) else _STATUSES.get(str(code), 500))
    status = status if 400 <= status < 600 else 502
    if not isinstance(code, str):
        general = "invalid_value" if status < 500 else "upstream_error"
        code = "unavailable" if status == 503 else _CODES.get(status, general)
    message = str(error.get("message") or error.get("detail") or f"The engine answered {status}.")
    return ApiError(status, code, message, param if isinstance(param, str) else None)
