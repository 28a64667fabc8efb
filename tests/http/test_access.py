import json

import httpx
import pytest

from tests.support.chats import CHAT, error_of, say
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, Server

KEY = "a-secret-key"
FRIEND = "https://app.example"


@pytest.fixture(scope="module")
def guarded():
    flags = ["--allowed-origins", FRIEND, "--served-model-name", "acme/eye"]
    env = {"VLSERVE_API_KEY": KEY + "\n"}  # as a secret made from a file has it
    with Server(tiny("llama"), *flags, runner=FAKE, env=env) as running:
        running.api_key = KEY
        yield running


@pytest.fixture(scope="module")
def keyless(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False) as client:
        yield client


def test_the_key_guards_all_but_the_probes_and_the_playground(guarded, keyless):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = {(method, path) for path, methods in paths.items() for method in methods}
    routes |= {
        ("get", p) for p in ("/docs", "/openapi.json", "/nothing", "/playground/%2e%2e/docs")
    }
    open_ = {path for method, path in routes if keyless.request(method, path).status_code != 401}
    assert open_ == {"/health", "/live"}
    page = keyless.get("/")
    files = page.text.split('"')
    needed = [name for name in files if name.endswith((".js", ".css"))]
    assert needed
    assert {keyless.get(name).status_code for name in needed} == {200}


@pytest.mark.parametrize("header", [b"Bearer wrong", b"Bearer", KEY.encode(), b"Bearer \xff", b""])
def test_a_wrong_key_is_refused(keyless, header):
    response = keyless.get("/v1/models", headers={b"authorization": header})
    assert error_of(response, 401)["code"] == "invalid_api_key"


def test_the_key_works_and_is_never_logged(guarded, keyless):
    assert keyless.get("/v1/models", headers={"authorization": f"bearer  {KEY}"}).is_success
    assert KEY not in guarded.log()


def test_only_the_served_name_or_none_reaches_the_model(guarded):
    def ask(**fields):
        return guarded.http.post(CHAT, json={"messages": say("Hi"), **fields})

    assert {ask(**f).json()["model"] for f in ({"model": "acme/eye"}, {"model": ""}, {})} == {
        "acme/eye"
    }
    assert error_of(ask(model="other"), 404)["code"] == "model_not_found"
    assert guarded.client.models.retrieve("acme/eye").id == "acme/eye"
    assert error_of(guarded.http.get("/v1/models/other"), 404)["param"] == "model"


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1"])
def test_a_page_of_another_origin_is_refused_even_without_a_preflight(server, origin):
    headers = {"origin": origin, "content-type": "text/plain"}
    response = server.http.post(CHAT, content=json.dumps({"messages": say("Hi")}), headers=headers)
    assert error_of(response, 403)["code"] == "origin_not_allowed"
    assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_pages_may_call_it(server):
    assert server.http.get("/v1/models", headers={"origin": server.url}).is_success


def test_a_name_pointed_at_loopback_is_not_the_servers_own_unless_it_has_a_key(server, guarded):
    headers = {"origin": "http://name.example:8000", "host": "name.example:8000"}
    assert server.http.get("/v1/models", headers=headers).status_code == 403
    assert guarded.http.get("/v1/models", headers=headers).status_code == 200


def test_an_allowed_origin_passes_its_preflight_and_can_read_errors(keyless):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-a, x-b"}
    preflight = keyless.options(CHAT, headers={"origin": FRIEND, **asked})
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "x-a, x-b"
    refused = keyless.post(CHAT, headers={"origin": FRIEND})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, FRIEND)
    assert keyless.options(CHAT, headers={"origin": FRIEND + ".net", **asked}).status_code == 403


def test_the_key_is_taken_from_anthropics_header_too(keyless):
    assert keyless.get("/v1/models", headers={"x-api-key": KEY}).status_code == 200
    assert keyless.get("/v1/models", headers={"x-api-key": "wrong"}).status_code == 401


@pytest.mark.parametrize(
    ("host", "more", "status"),
    [
        ("name.example:{port}", {}, 403),
        ("NAME.example.:{port}", {}, 403),
        ("name.example:8000", {}, 403),
        ("localhost.name.example:{port}", {}, 403),
        ("name.example:{port}", {"x-forwarded-for": "192.0.2.1"}, 403),
        ("name.example:{port}", {"x-forwarded-for": "192.0.2.1", "connection": "close"}, 200),
        ("name.example:8443", {"x-forwarded-for": "192.0.2.1"}, 200),
        ("name.example", {}, 200),
        ("host.docker.internal:{port}", {}, 200),
        ("vlserve:{port}", {}, 200),
        ("192.0.2.1:{port}", {}, 200),
        ("[::1]:{port}", {}, 200),
    ],
)
def test_a_page_that_points_its_name_at_loopback_reads_nothing_but_proxies_and_containers_do(
    server, host, more, status
):
    headers = {"host": host.format(port=server.http.base_url.port), **more}
    assert server.http.get("/v1/files", headers=headers).status_code == status
    assert server.http.get("/health", headers=headers).status_code == 200
    assert server.http.post(CHAT, json={"messages": say("Hi")}, headers=headers).status_code == 200
