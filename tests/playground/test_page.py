"""The page in Chromium, against a real server."""

import base64
import json
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import KEY, PHONE, enter_key, overflow, pick, png, send
from tests.support.media import encode, noise
from tests.support.server import environment, wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"
HAND_OVER = """([kind, data]) => {
    const files = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
    files.items.add(new File([bytes], `${kind}.png`, {type: "image/png"}));
    const options = {bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files};
    const Event = kind === "paste" ? ClipboardEvent : DragEvent;
    document.activeElement.dispatchEvent(new Event(kind, options));
}"""


def test_the_policy_allows_nothing_inline_and_nothing_from_outside(server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "script-src 'self';" in policy
    assert not re.search(r"unsafe|\*|http", policy)


def test_the_key_is_asked_for_and_lasts_as_long_as_the_tab(locked):
    expect(locked.get_by_role("alert")).to_have_text("This server needs an API key.")
    for key, notice in (("wrong", "The server refuses this API key."), (KEY, "")):
        locked.get_by_label("API key").fill(key)
        locked.keyboard.press("Tab")
        expect(locked.locator("#notice")).to_have_text(notice)
    locked.reload()
    expect(locked.locator("#health")).to_have_text("Ready")
    expect(send(locked, "[[say:Hello]]").locator(".text")).to_have_text("Hello")


@pytest.mark.parametrize(
    ("old", "new", "health", "notice"),
    [
        ("wrong", KEY, "Ready", ""),
        (KEY, "wrong", "Needs a key", "The server refuses this API key."),
    ],
)
def test_a_late_answer_to_the_old_key_changes_nothing(locked, old, new, health, notice):
    held = []
    expect(locked.get_by_role("alert")).to_have_text("This server needs an API key.")
    locked.route("**/v1/models", lambda route: held.append(route), times=1)
    enter_key(locked, old)
    wait_for(lambda: locked.title() and held)  # routes are handled during calls to the browser
    enter_key(locked, new)
    expect(locked.locator("#health")).to_have_text(health)
    expect(locked.locator("#notice")).to_have_text(notice)
    with locked.expect_event("requestfinished", lambda request: request == held[0].request):
        held[0].continue_()
    with locked.expect_request("**/health"):  # by the next poll, the page has dealt with it
        pass
    assert locked.locator("#health, #notice").all_text_contents() == [health, notice]


def test_a_conversation_shows_text_as_text_with_its_timing(page):
    # The chunks are apart on the page's clock, even if they come in one read.
    page.evaluate("() => { let now = 0; performance.now = () => (now += 10); }")
    first = f"[[slow:0.01]][[say:{MARKUP}]]"
    pick(page, png(), f"{MARKUP}.png")
    answer = send(page, first)
    timing = re.compile(r"[\d.]+ m?s to first token[\d.]+ tokens/s\d+ in\d+ out")
    expect(answer.locator(".figures")).to_have_text(timing)
    assert page.locator(".text").all_text_contents() == [first, MARKUP]
    assert page.locator(".text *").count() == 0

    with page.expect_request("**/chat/completions") as sent:
        send(page, "[[say:Again]]")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": MARKUP}
    expect(answer.locator(".figures")).to_contain_text("cached")
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_text("Ask about an image")).to_be_visible()


def test_picked_pasted_and_dropped_images_show_their_grid_and_cost(page):
    pick(page, png(300, 200))
    for kind, size in (("paste", (100, 300)), ("drop", (200, 200))):
        page.evaluate(HAND_OVER, [kind, base64.b64encode(png(*size)).decode()])
        expect(page.get_by_alt_text(f"{kind}.png")).to_be_visible()
    # The tiny model has 64-pixel tiles of 16 tokens, three of them along the longer side.
    expect(page.locator(".cost")).to_have_text(["112 tokens", "64 tokens", "160 tokens"])
    expect(page.locator(".shape").first).to_have_text("300×200 px, 3×2 tiles + overview")
    expect(page.locator(".lines").first).to_have_attribute("d", "M0 1H3M1 0V2M2 0V2")

    page.get_by_role("button", name="Remove paste.png").click()
    page.get_by_label("Image detail").select_option("low")
    expect(page.locator(".cost")).to_have_text(["16 tokens", "16 tokens"])
    expect(page.locator(".shape").first).to_have_text("300×200 px, 4×4 grid")


@pytest.mark.parametrize(("name", "kind"), [("scan.pdf", "PDF"), ("SCAN.TIF", "TIFF")])
def test_every_page_of_a_document_is_counted_and_sent(page, name, kind):
    pages = [noise(100, 100, seed) for seed in range(3)]
    pick(page, encode(pages[0], kind, save_all=True, append_images=pages[1:]), name, "")
    page.get_by_label("Image detail").select_option("low")
    expect(page.locator("figcaption")).to_contain_text("48 tokens3 pages, the first")
    expect(page.locator("figure")).to_contain_text(name)
    page.get_by_role("button", name="View code").click()
    assert len(page.locator("#snippet").inner_text()) < 800
    page.keyboard.press("Escape")
    with page.expect_request("**/chat/completions") as sent:
        expect(send(page, "[[say:Read]]").locator(".text")).to_have_text("Read")
    assert sent.value.post_data_json["messages"][0]["content"][0]["file"]["filename"] == name


def test_stop_ends_the_work_and_keeps_the_text_while_load_is_shown(page, server):
    answer = send(page, "[[slow:0.2]]")
    expect(answer.locator(".text")).not_to_be_empty()
    expect(page.locator("#running")).to_have_text("1")
    page.get_by_role("button", name="Stop").click()
    expect(answer.locator(".figures")).to_contain_text("Stopped")
    expect(answer.locator(".text")).not_to_be_empty()
    expect(page.get_by_label("Message")).to_be_focused()
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)


def test_errors_are_shown_and_lose_nothing(page):
    send(page, "[[say:Fine]]")
    expect(page.locator(".figures")).to_contain_text("out")
    pick(page, png())
    pick(page, png()[:60], "$& scan.png")
    expect(page.locator("#attachments .cost").last).to_have_text("Cannot be used")
    send(page, "Read this")
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"^\$& scan.png: "))
    expect(page.get_by_label("Message")).to_have_value("Read this")
    page.get_by_role("button", name="Remove photo.png").click()
    expect(page.get_by_role("alert")).to_be_visible()
    page.get_by_role("button", name="Remove $& scan.png").click()
    expect(page.get_by_role("alert")).to_be_hidden()

    answer = send(page, "[[say:abcdefgh]][[fault:nan@3]]")
    expect(answer.locator(".problem")).to_contain_text("non-finite")
    expect(answer.locator(".text")).to_have_text("abc")


def test_the_copied_curl_and_python_run(page, tmp_path):
    words = 'it\'s "$HOME" `id` \\ 页 🙂'
    pick(page, png())
    page.get_by_label("Message").fill(f"JSON\n[[say:{words}]]")
    page.get_by_role("button", name="View code").click()

    def run(language, program):
        page.get_by_role("radio", name=language).check()
        page.get_by_role("button", name="Copy", exact=True).click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in code
        (tmp_path / language).write_text(code)
        env = environment(VLSERVE_API_KEY=KEY, no_proxy="*", PYTHONUTF8="1")
        return subprocess.check_output([program, tmp_path / language], env=env, text=True)

    if shutil.which("curl"):
        assert json.loads(run("curl", "sh"))["choices"][0]["message"]["content"] == words
    assert run("Python", sys.executable) == f"{words}\n"


def test_it_works_at_phone_width_by_keyboard(page):
    page.set_viewport_size(PHONE)
    page.get_by_role("button", name="Settings").press("Enter")
    pick(page, png(2000, 100))
    page.keyboard.type("[[slow:0.01]]" + "w" * 80)
    page.keyboard.press("Enter")
    expect(page.locator(".assistant .text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert overflow(page, "html, header, #scroller") == [0, 0, 0]


def test_on_a_phone_the_request_for_a_key_and_its_refusal_are_seen(locked):
    locked.set_viewport_size(PHONE)
    for notice in ("This server needs an API key.", "The server refuses this API key."):
        expect(locked.get_by_text(notice)).to_be_in_viewport(ratio=1)
        expect(locked.locator("#health")).to_have_text("Needs a key")
        locked.get_by_label("API key").fill(f"wrong {notice}")
        locked.keyboard.press("Enter")
    expect(locked.get_by_label("API key")).to_be_in_viewport()
    assert overflow(locked, "html, header") == [0, 0]
    expect(locked.get_by_role("button", name="View code")).to_be_disabled()


def test_a_double_click_on_send_gives_one_answer(page):
    page.get_by_label("Message").fill("[[slow:0.05]][[say:One answer]]")
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.get_by_role("button", name="Send").click()
    page.clock.run_for(60)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.locator(".figures")).to_contain_text("out")
    assert page.locator(".assistant .text").all_text_contents() == ["One answer"]


def test_the_error_of_a_server_that_was_down_goes_when_it_is_ready(page):
    page.context.set_offline(True)
    send(page, "Hello")
    expect(page.locator("#health")).to_have_text("Offline")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_settings_outlast_a_reload_and_an_invalid_one_makes_no_code(page):
    values = {"System prompt": "Be brief.", "Temperature": "", "Max tokens": "2"}
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Image detail").select_option("low")
    page.get_by_label("Draw the grid").uncheck()
    page.get_by_label("Max tokens").fill("0")
    page.get_by_role("button", name="View code").click()
    expect(page.get_by_label("Max tokens")).to_be_focused()
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.reload()
    for label, value in (values | {"Image detail": "low"}).items():
        expect(page.get_by_label(label)).to_have_value(value)
    expect(page.get_by_label("Draw the grid")).not_to_be_checked()
    figures = send(page, "[[slow:0.01]]").locator(".figures")
    expect(figures).to_contain_text("2 out")
    expect(figures).not_to_contain_text("tokens/s")
