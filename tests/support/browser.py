"""Driving the playground in Chromium."""

import shutil

from PIL import Image
from playwright.sync_api import expect

from tests.support.media import encode

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
KEY = "open-sesame"
DESK, PHONE = {"width": 1000, "height": 700}, {"width": 340, "height": 640}

expect.set_options(timeout=60_000)


def png(width=300, height=200):
    return encode(Image.linear_gradient("L").resize((width, height)))


def enter_key(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def pick(page, data, name="photo.png", kind="image/png"):
    count = page.locator("#attachments figure").count()
    with page.expect_file_chooser() as chooser:
        page.locator("#pick").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})
    expect(page.locator("#attachments .shape").nth(count)).not_to_be_empty()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def overflow(page, selector):
    """How far each of these elements scrolls sideways."""
    return page.locator(selector).evaluate_all("all => all.map(n => n.scrollWidth - n.clientWidth)")
