"""The HTML pages, in Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from replay.output import new_capture
from tests.support.browser import CHROMIUM
from tests.support.media import data_url, header_only, image_part, quarters, turn
from tests.support.recordings import CHAT, answered, question, replay, write_capture
from vlserve.journal.records import Choice, Incident, Request

MARKUP = '"></pre></title><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7 * 7 }}&amp;'


@pytest.fixture(scope="module")
def visit():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        seen = []
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))

        def visit(path):
            seen.clear()
            page.goto(path.as_uri())
            assert [url for url in seen if not url.startswith("data:")] == [path.as_uri()]
            assert page.locator("script").count() == 0
            assert path.stat().st_mode & 0o077 == 0
            return page

        yield visit


def test_a_capture_shows_its_images_and_its_text_as_text(visit, tmp_path):
    files = [quarters(600, 400), data_url(header_only(60_000, 60_000)), data_url(b"<svg/>")]
    body = {"messages": [turn("user", *map(image_part, files), MARKUP), 7, {"role": MARKUP}]}
    refused = {"end": "error", "status": 400, "code": MARKUP, "message": MARKUP}
    write_capture(
        tmp_path / "a", (MARKUP, body, answered(MARKUP)), ("raw", MARKUP.encode(), refused)
    )
    assert replay("show", tmp_path / "a", "--html", tmp_path / "a.html").status == 0
    page = visit(tmp_path / "a.html")
    assert [text for text in page.locator(".card pre").all_inner_texts() if text == MARKUP] == [
        MARKUP
    ] * 4
    assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth)") == [128]
    assert page.locator(".timeline a").count() == 2
    assert page.locator(".latency polyline").count() == 2


def test_a_comparison_puts_the_answers_side_by_side(visit, tmp_path):
    for name, colour in (("old", "red."), ("new", "blue.")):
        changed = ("changed", question("Colour?"), answered(f"It is {colour}"))
        write_capture(tmp_path / name, ("same", question("Hi"), answered("Hello")), changed, gap=1)
    done = replay("diff", tmp_path / "old", tmp_path / "new", "--html", tmp_path / "diff.html")
    assert done.status == 1
    page = visit(tmp_path / "diff.html")
    assert page.locator("#r0 mark").all_inner_texts() == ["red.", "blue."]
    old, new = (answer.bounding_box() for answer in page.locator("#r0 .answer").all())
    assert old["y"] == new["y"]
    assert old["x"] + old["width"] < new["x"]


def test_a_bundle_shows_its_fault_and_steps(visit, tmp_path):
    bundle = Path(__file__).parents[1] / "samples" / "bundle-v1"
    replay("show", bundle, "--html", tmp_path / "bundle.html")
    page = visit(tmp_path / "bundle.html")
    assert "KeyError" in page.locator(".fault summary").inner_text()
    assert page.locator(".timeline rect.failing").count() == 1
    assert "trip" in page.locator("tr").last.inner_text()
    assert page.locator(".card summary").first.inner_text().startswith("suspect")


def shown(visit, folder, command="show", *others):
    replay(command, folder, *others, "--html", folder.with_suffix(".html"))
    return visit(folder.with_suffix(".html"))


def test_a_requests_images_show_however_early_they_came(visit, tmp_path):
    pictures = [image_part(quarters(60 + number, 40)) for number in range(10)]
    later = [turn(role, "And?") for _ in range(6) for role in ("assistant", "user")]
    body = {"messages": [turn("user", *pictures, "First"), *later]}
    page = shown(visit, write_capture(tmp_path / "a", ("seventh", body, None)))
    assert page.locator("figcaption").all_inner_texts() == [f"{60 + n} x 40" for n in range(10)]


def test_a_fault_is_on_the_timeline_in_clock_time(visit, tmp_path):
    noon = 1772366400
    with new_capture(tmp_path / "a", "serve") as capture:
        for key, time in (("before", noon - 100), ("after", noon + 10_000)):
            capture.append(Request(key=key, id=key, endpoint=CHAT, time=time, body={}))
        capture.append(Incident(kind="hang", detail=MARKUP, time=noon + 3600, bundle="b-1"))
    page = shown(visit, tmp_path / "a")
    text = page.locator(".fault.box").inner_text()
    assert f"(hang) at 2026-03-01 13:00:00.000 UTC: {MARKUP}" in text and "b-1" in text
    labels = page.locator(".timeline text")
    assert labels.all_text_contents() == ["12:00", "12:30", "13:00", "13:30", "14:00", "14:30"]
    assert page.locator("line.fault").get_attribute("x1") == labels.nth(2).get_attribute("x")


def test_an_answer_that_has_only_tokens_is_shown_as_their_text(visit, tmp_path):
    left = {"end": "left", "choices": (Choice(token_ids=(7,), decoded="A cat"),)}
    page = shown(visit, write_capture(tmp_path / "a", ("a", question("Hi"), left)))
    assert page.locator(".answer").inner_text().split() == ["answer:", "client", "left", "A", "cat"]


BARS = """all => all.map(bar => {
    const card = document.querySelector(bar.getAttribute("href")).parentNode;
    const label = card.querySelector(".label");
    const key = [...document.querySelectorAll(".legend span")]
        .find(entry => entry.textContent === label.textContent);
    const colours = [getComputedStyle(bar.querySelector("rect")).fill,
        getComputedStyle(label).color, getComputedStyle(key, "::before").backgroundColor];
    return [label.textContent, label.nextSibling.textContent, new Set(colours).size];
})"""


def test_in_a_comparison_each_bar_has_the_colour_of_its_card_and_leads_to_it(visit, tmp_path):
    same, broken = ("same", question("Hi"), answered("Hello")), {"end": "error", "status": 500}
    old = [same, ("x", question("X"), answered("1")), ("y", question("Y"), answered("1"))]
    new = [("y", question("Y"), broken), ("x", question("X"), answered("2")), same]
    write_capture(tmp_path / "new", *new, ("z", question("Z"), answered("1")), gap=1)
    page = shown(visit, write_capture(tmp_path / "old", *old, gap=1), "diff", tmp_path / "new")
    first, second = (t.locator("a").evaluate_all(BARS) for t in page.locator(".timeline").all())
    assert first == [["identical", "same", 1], ["different", "x", 1], ["failed", "y", 1]]
    assert second == [*first[::-1], ["different", "z", 1]]


def test_a_large_capture_shows_the_same_requests_twice_and_says_what_it_leaves_out(visit, tmp_path):
    ends = {3: {"end": "error", "status": 500}, 990: {"end": "error", "status": 400}}
    exchanges = [(str(n), question("Hi"), ends.get(n, answered("Hello"))) for n in range(1000)]
    page = shown(visit, write_capture(tmp_path / "a", *exchanges, gap=1))
    ids = page.locator(".card summary bdi").all_text_contents()
    assert ids == ["3", "990", *(str(n) for n in range(501, 1000) if n != 990)]
    assert {bar[1] for bar in page.locator(".timeline a").evaluate_all(BARS)} == set(ids)
    assert "Left out: 500 answered." in page.locator("#left-out").inner_text()
    page.locator(".timeline a").last.click()
    assert page.locator(":target").is_visible()
    page.set_viewport_size({"width": 340, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.set_viewport_size({"width": 1280, "height": 720})


def test_the_terminal_gets_no_control_codes(tmp_path):
    write_capture(tmp_path, ("a\x1b[2J\nb", question("\x1b]0;title\x07[bold]c"), None))
    out = replay("show", tmp_path).out
    assert "\x1b" not in out
    assert "a\\x1b[2J b" in out
    assert "[bold]c" in out
