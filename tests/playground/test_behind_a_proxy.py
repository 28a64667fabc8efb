"""The playground and /docs under a proxy's path prefix, with a Qwen model."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESK, KEY, PHONE, enter_key, overflow, pick, png, send
from tests.support.checkpoints import tiny
from tests.support.proxy import Proxy, Response
from tests.support.server import FAULTY_FAKE, Server


@pytest.fixture(scope="module")
def base():
    def under_prefix(call):
        if not call.path.startswith("/team/llm/"):
            return Response.error(404)
        call.path = call.path.removeprefix("/team/llm")
        return call.forward()

    with (
        Server(tiny("qwen3_vl"), "--api-key", KEY, runner=FAULTY_FAKE) as server,
        Proxy(server.url, under_prefix) as proxy,
    ):
        yield f"{proxy.url}/team/llm/"


def test_a_qwen_grid_is_drawn_and_the_docs_open_with_the_playgrounds_key(tab, base):
    tab.goto(base)
    expect(tab.get_by_role("alert")).to_have_text("This server needs an API key.")
    enter_key(tab)
    expect(tab.locator("#model")).not_to_be_empty()
    pick(tab, png(128, 64))
    expect(tab.locator("figcaption")).to_have_text("8 tokens128×64 px, 4×2 grid")
    expect(tab.locator(".lines")).to_have_attribute("d", "M0 1H4M1 0V2M2 0V2M3 0V2")
    expect(send(tab, "[[say:Grey]]").locator(".text")).to_have_text("Grey")
    tab.get_by_role("button", name="View code").click()
    expect(tab.locator("#snippet")).to_contain_text(f"curl '{base}v1/chat/completions'")
    tab.keyboard.press("Escape")
    with tab.expect_popup() as docs:
        tab.get_by_role("link", name="API reference").click()
    expect(docs.value.get_by_text("Upload a file")).to_be_visible()


@pytest.mark.parametrize(("path", "size"), [("docs", DESK), ("docs/", PHONE)])
def test_the_docs_ask_for_the_key_and_are_then_whole_and_readable(tab, base, path, size):
    tab.set_viewport_size(size)
    assert tab.goto(base + path).status == 401
    assert "/v1/" not in tab.content()
    enter_key(tab, "wrong")
    expect(tab.get_by_role("alert")).to_have_text("The server refuses this API key.")
    enter_key(tab)
    expect(tab.get_by_text("Upload a file")).to_be_visible()
    tab.locator("details").evaluate_all("all => all.forEach(node => node.open = true)")
    assert set(overflow(tab, "html, details")) == {0}

    def names(summary):
        return tab.locator("details", has_text=summary).locator("td code").all_text_contents()

    counted = names("Count the tokens and image grids")
    assert {"prompt", "messages"} <= set(counted) and len(set(counted)) == len(counted)
    assert names("Upload a file")[:2] == ["file", "purpose"]
    with tab.expect_download() as download:
        tab.get_by_role("link", name="OpenAPI document").click()
    assert "/tokenize" in json.loads(download.value.path().read_text())["paths"]
    tab.get_by_role("link", name="playground").click()
    expect(tab.locator("#model")).not_to_be_empty()
