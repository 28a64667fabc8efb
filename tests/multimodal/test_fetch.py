"""The address rule is tested as a function. The fetcher only ever meets this file's own hosts."""

import asyncio
import gzip
import shutil
import ssl
import subprocess
import threading
import time
from ipaddress import ip_address

import pytest

from tests.support.media import Host
from vlserve.errors import UsageError
from vlserve.multimodal import fetch, limits
from vlserve.multimodal.allowance import Allowance, TooLarge, Total
from vlserve.multimodal.fetch import Fetcher, is_public
from vlserve.multimodal.jobs import BadMedia

PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254
    100.100.100.200 168.63.129.16 192.0.0.192 192.0.2.1 198.18.0.1 224.0.0.1 240.0.0.1
    255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1 2001:db8::1
    ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1
"""


@pytest.fixture
def host():
    with Host() as host:
        host.routes["/cat"] = b"picture"
        yield host


@pytest.fixture
def names(monkeypatch):
    """Every name is loopback. Lists the look-ups."""
    asked = []

    async def resolve(name, port):
        asked.append(name)
        return ["127.0.0.1"]

    monkeypatch.setattr(fetch, "resolve", resolve)
    return asked


def get(url, allowed=("127.0.0.1",), seconds=60, limit=1000):
    return Fetcher(allowed, seconds).fetch(url, Allowance(limit, Total(limit)))


def redirect(to):
    return 302, {"location": to}, b""


def test_only_public_unicast_addresses_pass_the_rule():
    passed = [text for text in f"{PUBLIC} {NOT_PUBLIC}".split() if is_public(ip_address(text))]
    assert passed == PUBLIC.split()


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_by_default_before_any_request(host, name):
    with pytest.raises(BadMedia, match="not a public address"):
        await get(f"http://{name}:{host.port}/cat", allowed=())
    assert not host.seen


async def test_the_checked_address_is_the_one_connected_to(host, names):
    assert await get(f"http://Pictures.test:{host.port}/cat", ["pictures.test"]) == b"picture"
    assert names == ["pictures.test"]  # no real resolver knows the name
    assert host.seen[0][1]["host"] == f"pictures.test:{host.port}"


@pytest.mark.parametrize("name", ["other.test", "a.pictures.test", "pictures.test@other.test"])
async def test_a_list_of_domains_shuts_out_every_other_host(host, names, name):
    with pytest.raises(BadMedia, match="not among"):
        await get(f"http://{name}:{host.port}/cat", ["pictures.test", "other.test:1"])
    assert not names


async def test_the_address_rule_is_applied_again_at_a_redirect(host, names, monkeypatch):
    monkeypatch.setattr(fetch, "is_public", lambda address: names == ["outer.test"])
    host.routes["/go"] = redirect(f"http://inner.test:{host.port}/cat")
    with pytest.raises(BadMedia, match=r"'inner\.test' is not a public address"):
        await get(f"http://outer.test:{host.port}/go", allowed=())
    assert [path for path, _ in host.seen] == ["/go"]


async def test_a_redirect_cannot_leave_the_list_or_http(host, tmp_path):
    host.routes["/away"] = redirect(f"http://localhost:{host.port}/cat")
    host.routes["/file"] = redirect(tmp_path.as_uri())
    with pytest.raises(BadMedia, match="not among"):
        await get(f"{host.url}/away")
    with pytest.raises(BadMedia, match="not a valid http"):
        await get(f"{host.url}/file")


async def test_five_redirects_are_followed_and_six_are_not(host):
    host.routes |= {f"/{n}": redirect(f"/{n - 1}" if n > 1 else "cat") for n in range(1, 7)}
    assert await get(f"{host.url}/5") == b"picture"
    with pytest.raises(BadMedia, match="limit of 5"):
        await get(f"{host.url}/6")


async def test_a_login_does_not_follow_a_redirect_to_another_host(host, names):
    host.routes["/go"] = redirect(f"http://b.test:{host.port}/cat")
    await get(f"http://me:secret@a.test:{host.port}/go", ["a.test", "b.test"])
    assert [headers["authorization"] for _, headers in host.seen] == ["Basic bWU6c2VjcmV0", None]


async def test_proxies_in_the_environment_are_not_used(host, monkeypatch):
    with Host() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert await get(f"{host.url}/cat") == b"picture"
        assert not proxy.seen


@pytest.mark.parametrize(
    "route",
    [
        bytes(1001),
        (200, {"content-length": None}, bytes(1001)),
        (200, {"content-encoding": "gzip"}, gzip.compress(bytes(100_000))),
    ],
    ids=["declared", "undeclared", "compressed"],
)
async def test_a_body_past_the_limit_is_refused(host, route):
    host.routes["/big"] = route
    with pytest.raises(TooLarge):
        await get(f"{host.url}/big")


async def test_a_body_that_was_stored_compressed_is_unpacked(host):
    host.routes["/cat"] = 200, {"content-encoding": "gzip"}, gzip.compress(b"picture")
    assert await get(f"{host.url}/cat") == b"picture"


async def test_the_time_limit_covers_a_host_that_keeps_dripping(host):
    def drip(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for _ in range(600):
            handler.wfile.write(b"x")
            time.sleep(0.05)

    host.routes["/slow"] = drip
    with pytest.raises(BadMedia, match=r"limit of 0\.3 s"):
        await get(f"{host.url}/slow", seconds=0.3)


async def test_failures_name_their_cause(host):
    host.routes["/short"] = 200, {"content-length": 500}, b"half"
    for url, cause in [
        (f"{host.url}/absent", "answered 404"),
        (f"{host.url}/short", "fetching failed"),
        ("http://", "not a valid http"),
        ("http://127.0.0.1:port/", "not valid"),
        (f"{host.url}/a\r\nb: c", "not valid"),
    ]:
        with pytest.raises(BadMedia, match=cause):
            await get(url)


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes its certificate with openssl")
async def test_a_certificate_is_checked_against_the_name(tmp_path, names, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a.test"
    )
    options = ["-addext", "subjectAltName=DNS:a.test", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Host(tls) as host:
        host.routes["/cat"] = b"picture"
        assert await get(f"https://a.test:{host.port}/cat", ["a.test"]) == b"picture"
        with pytest.raises(BadMedia, match="CERTIFICATE_VERIFY_FAILED"):
            await get(f"https://b.test:{host.port}/cat", ["b.test"])


@pytest.mark.parametrize("entry", ["https://a.test", "*.a.test", "a.test/path", ""])
def test_an_allowed_domain_must_be_a_host(entry):
    with pytest.raises(UsageError, match="is not a host"):
        Fetcher([entry], 1)


async def test_a_host_that_hangs_holds_up_only_its_own_fetches(host, names, monkeypatch):
    monkeypatch.setattr(limits, "FETCHES", 4)
    monkeypatch.setattr(limits, "HOST_FETCHES", 2)
    released = threading.Event()
    host.routes["/never"] = lambda _: released.wait(60)
    fetcher = Fetcher(["slow.test", "quick.test"], 60)

    def start(name, path):
        url = f"http://{name}:{host.port}{path}"
        return asyncio.create_task(fetcher.fetch(url, Allowance(99, Total(99))))

    hanging = [start("slow.test", "/never") for _ in range(8)]
    assert await asyncio.wait_for(start("quick.test", "/cat"), 30) == b"picture"
    assert names.count("slow.test") == 2
    released.set()
    await asyncio.gather(*hanging, return_exceptions=True)
