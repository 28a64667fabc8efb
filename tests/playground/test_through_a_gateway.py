"""The page in front of another engine, which tells it nothing of images or caches."""

from playwright.sync_api import expect

from tests.support.browser import pick, png, send
from tests.support.upstreams import StandIn, gateway


def test_a_question_about_an_image_is_answered(tab, tmp_path):
    with StandIn(tmp_path) as engine, gateway(engine, launch=False) as server:
        tab.goto(server.url)
        expect(tab.locator("#model")).to_have_text("stand-in")
        pick(tab, png())
        expect(tab.locator("#attachments")).to_contain_text("Not counted")
        expect(send(tab, "What is this?").locator(".figures")).to_contain_text("67 in")
        expect(tab.locator("#cache-text")).to_have_text("–")
        assert len(engine.bodies("data:image/png")) == 1
