"""Any OpenAI-compatible server, in the form in which batches call our own."""

import asyncio
import time
from contextlib import suppress

import httpx

from vlserve.errors import ApiError, UsageError, unavailable
from vlserve.gateway.address import Address
from vlserve.gateway.client import Broken, decode, refusal
from vlserve.serving.request import Json

CONNECT_SECONDS = 10.0
PATIENCE = 60.0  # for a server that was answering and has gone, as while it restarts
_GONE = (502, 503)
_FOR_EVERY_PAGE = (401, 403, 404)


class Remote:
    def __init__(self, address: Address, seconds: float, stop: asyncio.Event) -> None:
        """Sets `stop` and `failure` when no page can be expected to succeed."""
        self.failure: str | None = None
        self._url, self._stop = address.url, stop
        self._gone_since: float | None = None
        self._http = httpx.AsyncClient(
            base_url=address.url,
            headers={**address.credentials, "content-type": "application/json"},
            timeout=httpx.Timeout(seconds, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not address.is_local,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def model(self, given: str | None) -> str:
        """Also finds out at once whether there is a server."""
        try:
            listed = await self._request("GET", "/v1/models")
            return given or str(listed["data"][0]["id"])
        except ApiError as error:
            if given and error.status == 404:
                return given
            raise UsageError(f"{self._url}: {error.message}") from None
        except (LookupError, TypeError):
            raise UsageError(f"{self._url} lists no model. Name one with --model.") from None

    async def complete(self, endpoint: str, body: bytes, _: str, /, *, background: bool) -> Json:
        try:
            reply = await self._request("POST", endpoint, body)
        except ApiError as error:
            gone = error.status in _GONE
            self._gone_since = (self._gone_since or time.monotonic()) if gone else None
            waited = time.monotonic() - self._gone_since if self._gone_since else 0
            if error.status in _FOR_EVERY_PAGE or waited > PATIENCE:
                self.failure = f"{self._url}: {error.message}"
                self._stop.set()
            elif not gone:
                raise
            raise ApiError(503, error.code, error.message) from None  # it is not the page's fault
        self._gone_since = None
        return reply

    async def _request(self, method: str, path: str, body: bytes = b"") -> Json:
        try:
            response = await self._http.request(method, path, content=body)
        except httpx.ReadTimeout:
            raise ApiError(504, "timeout", "no answer came within --request-timeout") from None
        except httpx.HTTPError as error:
            message = f"the connection failed ({str(error) or type(error).__name__})"
            raise unavailable(message) from None
        if response.status_code == 200:
            with suppress(Broken):
                return decode(response.content)
        reason = refusal(response.status_code, response.content).message
        message = f"the server answered {response.status_code}: {reason[:500]}"
        raise ApiError(response.status_code if response.is_error else 500, "failed", message)
