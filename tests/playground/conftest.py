import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import CHROMIUM, DESK, KEY
from tests.support.checkpoints import tiny
from tests.support.server import FAULTY_FAKE, Server


@pytest.fixture(scope="module")
def server():
    with Server(
        tiny("idefics3"), "--api-key", KEY, "--no-speculative-decoding", runner=FAULTY_FAKE
    ) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def tab(browser):
    """Fails the test for whatever throws, breaks the policy or leaves the page's own server."""
    page = browser.new_page(viewport=DESK, permissions=["clipboard-read", "clipboard-write"])
    trouble, origins = [], set()
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda m: "Failed to load resource" in m.text or trouble.append(m.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.context.close()
    assert (trouble, len(origins)) == ([], 1)


@pytest.fixture
def locked(tab, server):
    tab.goto(server.url)
    return tab


@pytest.fixture
def page(locked):
    expect(locked.get_by_label("API key")).to_be_focused()
    locked.keyboard.type(KEY)
    locked.keyboard.press("Tab")
    expect(locked.locator("#model")).not_to_be_empty()
    return locked
