import pytest

from vlserve.journal import bodies
from vlserve.journal.records import Request


def test_keys_go_from_a_client_s_settings_and_stay_in_the_prompt():
    secrets = {"API_KEY": "SECRET", "headers": {"x-key": "SECRET"}}
    prompt = {"tools": [{"parameters": {"properties": {"api_key": {}, "headers": {}}}}]}
    body = {**secrets, **prompt, "extra_body": {**secrets, "metadata": {**secrets, "job": "7"}}}
    request, _ = bodies.split(Request(key="k", id="i", endpoint="/v1/completions"), body, {})
    assert request.body == {**prompt, "extra_body": {"metadata": {"job": "7"}}}


@pytest.mark.parametrize("password", ["plain", "a/b", "a#b", "a?b", "a@b", "1a/b"])
def test_a_password_goes_even_if_it_is_not_escaped(password):
    url = f"https://user:{password}@example.com:8443/a.png?user=a@b&signature=SECRET"
    assert bodies.without_credentials(url) == "https://example.com:8443/a.png"


@pytest.mark.parametrize("host", ["example.com", "example.com:8443", "[::1]:8443"])
def test_an_at_sign_in_a_path_stays(host):
    assert bodies.without_credentials(f"https://{host}/a@2x.png") == f"https://{host}/a@2x.png"


def test_a_completions_media_are_stored_apart_and_without_credentials():
    url = "https://example.com/a.png?signature=SECRET"
    body = {"prompt": url, "multi_modal_data": {"image": [url]}}
    blank = Request(key="k", id="i", endpoint="/v1/completions")
    request, files = bodies.split(blank, body, {url: b"pixels"})
    assert (request.body["prompt"], list(files.values())) == (url, [b"pixels"])
    assert request.media[0].url == "https://example.com/a.png"


@pytest.mark.parametrize("kind", ["image", "video"])
def test_an_address_beside_a_part_s_type_is_stored_as_any_other(kind):
    url = "https://example.com/a.png?signature=SECRET"
    body = {"messages": [{"role": "user", "content": [{"type": kind, "url": url}]}]}
    blank = Request(key="k", id="i", endpoint="/v1/chat/completions")
    request, files = bodies.split(blank, body, {url: b"pixels"})
    assert "SECRET" not in repr(request)
    assert list(files.values()) == [b"pixels"]


def test_only_the_type_of_an_mcp_server_is_stored():
    function = {"type": "function", "name": "search"}
    hosted = {"type": "mcp", "server_url": "https://example.com/SECRET", "authorization": "SECRET"}
    server = {"type": "url", "url": "https://example.com/", "authorization_token": "SECRET"}
    body = {"tools": [function, hosted], "mcp_servers": [server]}
    request, _ = bodies.split(Request(key="k", id="i", endpoint="/v1/responses"), body, {})
    assert request.body == {"tools": [function, {"type": "mcp"}], "mcp_servers": [{"type": "url"}]}
