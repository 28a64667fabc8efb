"""Tells a web page whose author has pointed its name at loopback from an honest client.

To a browser, such a page and the server have one origin, so its reads carry no `Origin` header.
Only `Host` gives it away.
"""

import functools
import ipaddress
import re
import socket

from vlserve.http.asgi import Scope

# No one can register a name under these, and containers call their host by some of them.
_PRIVATE_NAME = re.compile(r"[^.]*|.*\.(localhost|local|internal|localdomain|home\.arpa|svc)")
_AUTHORITY = re.compile(r"(.*?)\.?(?::(\d{1,5}))?", re.DOTALL)
_FORWARDING = {b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"}


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost" or host.endswith(".localhost")


def may_be_rebound(scope: Scope, headers: dict[bytes, bytes]) -> bool:
    if scope["method"] not in ("GET", "HEAD") and b"origin" not in headers:
        return False  # a browser would have sent one
    own_address, own_port = scope.get("server") or ("", 0)
    authority = _AUTHORITY.fullmatch(headers.get(b"host", b"").decode("latin-1").lower())
    assert authority is not None
    name, port = authority.groups()
    if not is_loopback(own_address) or _is_private(name):
        return False
    if port is None:  # a page must name the port that it connects to
        return own_port == 80
    # A page can forge a forwarding header, but neither its URL's port nor `Connection`.
    forwarded = scope["http_version"] == "1.0" or _FORWARDING & headers.keys()
    direct = int(port) == own_port and headers.get(b"connection") == b"keep-alive"
    return direct or not forwarded


def _is_private(name: str) -> bool:
    return bool(_PRIVATE_NAME.fullmatch(name) or _address(name)) or name == _own_name()


@functools.cache
def _own_name() -> str:
    return socket.gethostname().lower()


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:"))
    except ValueError:
        return None
