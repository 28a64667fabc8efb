"""Where an OpenAI-compatible server is, from a URL as people write it."""

import base64
from dataclasses import dataclass, field
from typing import Self

import httpx

from vlserve.errors import UsageError

_LOCAL = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


@dataclass(frozen=True)
class Address:
    url: str  # routes are appended to it: it has a scheme, and no `/v1` or credentials
    host: str
    port: int
    credentials: dict[str, str] = field(repr=False)  # as headers

    @classmethod
    def parse(
        cls, url: str, key: str | None = None, flags: tuple[str, str] = ("--url", "--api-key")
    ) -> Self:
        try:
            parsed = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise UsageError(f"{flags[0]} is not a valid address: {error}") from None
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
            raise UsageError(f"{flags[0]} must be an address such as http://127.0.0.1:8000")
        key = key and key.strip()  # one from a secret's file ends in a line break
        if key and not (key.isascii() and key.isprintable()):
            raise UsageError(f"{flags[1]} may hold only printable ASCII characters")
        credentials = {"authorization": f"Bearer {key}"} if key else {}
        if parsed.userinfo:
            pair = base64.b64encode(f"{parsed.username}:{parsed.password}".encode())
            credentials = {"authorization": f"Basic {pair.decode()}"}
        root = str(parsed.copy_with(userinfo=b"", query=None, fragment=None))
        root = root.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        port = parsed.port or (443 if parsed.scheme == "https" else 80)
        return cls(root, parsed.host, port, credentials)

    @property
    def is_local(self) -> bool:
        """On this machine, which a proxy that the environment names cannot reach."""
        return self.host in _LOCAL

    def is_at(self, host: str, port: int) -> bool:
        """Whether it leads to a server of this machine that listens there."""
        return port == self.port and (host == self.host or (host in _LOCAL and self.is_local))
