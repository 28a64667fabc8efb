"""Fetches http(s) URLs for clients, without letting them reach the server's own network."""

import asyncio
import base64
import io
import socket
import ssl
import zlib
from collections.abc import Iterable
from contextlib import aclosing
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from weakref import WeakValueDictionary

import httpx

from vlserve import __version__
from vlserve.errors import UsageError
from vlserve.multimodal import limits
from vlserve.multimodal.allowance import Allowance, TooLarge
from vlserve.multimodal.jobs import BadMedia
from vlserve.multimodal.timeout import running_timeout

_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_CONNECT_SECONDS = 5.0  # for one address, when the host has another to try

_IPV6_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_NEVER = (  # not public, though some versions of `ipaddress` say that they are
    ip_network("192.0.0.0/24"),
    ip_network("192.88.99.0/24"),
    ip_network("168.63.129.16/32"),  # Azure's host agent
    ip_network("2001::/23"),  # Teredo, among others
    ip_network("2002::/16"),  # 6to4
    ip_network("3fff::/20"),
)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that carries an IPv4 one is judged by that."""
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(int(address) & 0xFFFFFFFF))
        if address not in _IPV6_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in n for n in _NEVER)


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class Fetcher:
    def __init__(self, allowed_domains: Iterable[str], timeout: float) -> None:
        self._allowed = {_allowed_host(entry) for entry in allowed_domains}
        self._timeout = timeout
        self._slots = asyncio.Semaphore(limits.FETCHES)
        self._host_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._tls: ssl.SSLContext | None = None

    async def fetch(self, address: str, allowance: Allowance) -> bytes:
        try:
            url = httpx.URL(address.strip())
            share = self._host_slots.setdefault(url.host, asyncio.Semaphore(limits.HOST_FETCHES))
            async with share, self._slots, running_timeout(self._timeout):
                for _ in range(limits.REDIRECTS + 1):
                    result = await self._get(url, allowance)
                    if isinstance(result, bytes):
                        return result
                    url = result
        except TimeoutError:
            raise BadMedia(f"fetching took longer than the limit of {self._timeout:g} s") from None
        except (httpx.InvalidURL, ValueError):
            raise BadMedia("the URL, or one that it redirects to, is not valid") from None
        except (httpx.HTTPError, OSError, zlib.error) as error:
            raise BadMedia(f"fetching failed: {str(error)[:200] or type(error).__name__}") from None
        raise BadMedia(f"the URL redirects more often than the limit of {limits.REDIRECTS}")

    async def _addresses(self, url: httpx.URL) -> list[str]:
        if url.scheme not in _PORTS or not url.host or not 0 < (url.port or 1) < 65536:
            raise BadMedia("the URL, or one that it redirects to, is not a valid http(s) URL")
        host, port = url.raw_host.decode("ascii"), url.port or _PORTS[url.scheme]
        name = host.rstrip(".")
        if self._allowed and not {(name, None), (name, port)} & self._allowed:
            raise BadMedia(f"{host[:255]!r} is not among the server's --allowed-media-domains")
        try:
            addresses = await resolve(host, port)
        except OSError:
            raise BadMedia(f"the host {host[:255]!r} was not found") from None
        if not self._allowed and not all(is_public(ip_address(a)) for a in addresses):
            raise BadMedia(
                f"{host!r} is not a public address; --allowed-media-domains can allow it"
            )
        return addresses

    async def _get(self, url: httpx.URL, allowance: Allowance) -> bytes | httpx.URL:
        """The body, or where the reply redirects to."""
        addresses = await self._addresses(url)
        if self._tls is None:
            self._tls = await asyncio.to_thread(httpx.create_ssl_context)
        # A bare transport has no proxies or cookies, and logs no URL. It serves one request:
        # its connections are keyed on the address, and a certificate is checked for one name.
        async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
            for address in addresses[:-1]:
                try:
                    request = _pinned(url, address, _CONNECT_SECONDS)
                    response = await transport.handle_async_request(request)
                    break
                except (httpx.ConnectError, httpx.ConnectTimeout):
                    continue
            else:
                response = await transport.handle_async_request(_pinned(url, addresses[-1], None))
            async with aclosing(response):
                if response.status_code in _REDIRECTS and "location" in response.headers:
                    return url.join(response.headers["location"])
                if response.status_code != 200:
                    raise BadMedia(f"fetching failed: the host answered {response.status_code}")
                return await _body(response, allowance)


def _pinned(url: httpx.URL, address: str, connect_seconds: float | None) -> httpx.Request:
    """A request to the address that was checked, so that no second look-up can change it."""
    headers = {
        "host": url.netloc.decode("ascii"),
        "user-agent": f"vlserve/{__version__}",
        "accept": "image/*, video/*, */*;q=0.5",
        "accept-encoding": "identity",
    }
    if url.userinfo:
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        headers["authorization"] = f"Basic {login}"
    extensions = {
        "sni_hostname": url.raw_host.decode("ascii").rstrip("."),
        "timeout": {"connect": connect_seconds},
    }
    return httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)


async def _body(response: httpx.Response, allowance: Allowance) -> bytes:
    if int(response.headers.get("content-length", 0)) > allowance.left:
        raise TooLarge
    # Object stores send a file that was stored compressed as it is, whatever was asked for.
    zipped = response.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    body = io.BytesIO()
    async for chunk in response.aiter_raw():
        received = len(chunk)
        if zipped:
            chunk = await asyncio.to_thread(inflater.decompress, chunk, max(0, allowance.left) + 1)
        allowance.take(max(received, len(chunk)))
        body.write(chunk)
    return body.getvalue()


def _allowed_host(entry: str) -> tuple[str, int | None]:
    bare_ipv6 = entry.count(":") > 1 and "[" not in entry
    try:
        url = httpx.URL(f"//[{entry}]" if bare_ipv6 else f"//{entry.strip()}")
        if url.host and "/" not in entry and "*" not in entry:
            return url.raw_host.decode("ascii").rstrip("."), url.port
    except (httpx.InvalidURL, ValueError):
        pass
    raise UsageError(f"--allowed-media-domains: {entry!r} is not a host, as in images.example.com")
