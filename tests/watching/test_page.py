"""The page in a real browser, against the real processes."""

import contextlib
import re

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)  # it only keeps a broken run from hanging
ZERO = re.compile("^0[ %]")


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser, watched):
    with browser.new_context() as context:
        page, faults, fetched = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(watched.url)
        log_in(page, watched.key)
        expect(page.locator("#status")).to_have_text("ok")
        yield page
        assert not faults and all(url.startswith(f"{watched.url}/") for url in fetched)


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def amend_requests(page, **fields):
    """Returns the bodies as the page wrote them."""
    bodies = []

    def amend(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=bodies[-1] | fields)

    page.route("**/chat", amend)
    return bodies


def test_streams_side_by_side_keep_their_history_and_their_text_stays_text(page, watched):
    bodies, said = amend_requests(page, logit_bias=watched.markup), "<img src=x onerror=alert(1)>"
    said += " &amp; <b>bold</b>"
    for _ in range(2):
        page.get_by_role("button", name="Add stream").click()
    page.get_by_label("seed").nth(1).fill("7")
    for turn, text in enumerate(["<u>Hi</u>", "More"], 1):
        say(page, text)
        expect(page.locator(".reply small", has_text="req-")).to_have_count(3 * turn)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert page.locator(".content").all_text_contents() == [said] * 6
    assert "<i>Hm</i>" in page.locator(".reply details").first.text_content()
    assert page.locator(".turns :is(img, b, i, u)").count() == 0
    assert [body.get("seed") for body in bodies].count(7) == 2
    assert [turn["content"] for turn in bodies[-1]["messages"]] == ["<u>Hi</u>", said, "More"]


def test_the_charts_move_with_the_load_and_stop_ends_it(page, watched):
    def chart(title):
        return page.locator("figure", has=page.get_by_role("heading", name=title))

    watched.settled()
    expect(chart("Queue")).to_contain_text("0 running")
    crowd = {"prompt": "My", "n": 128, "max_tokens": 2000, "ignore_eos": True}
    with contextlib.closing(watched.send("/generate", crowd)):
        expect(chart("Queue")).to_contain_text("32 running")
        for title in ("Tokens/s", "Batch size", "Workers"):
            expect(chart(title).locator("span").first).not_to_have_text(ZERO)
        amend_requests(page, priority="low")  # so that it waits behind the crowd
        say(page, "Go")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".reply")).to_have_text(re.compile("stopped$"))
    points = chart("Tokens/s").locator("polyline").first.get_attribute("points").split()
    assert len({point.split(",")[1] for point in points}) > 1
    expect(page.locator("#workers")).to_contain_text("ready")
    expect(chart("Queue")).to_contain_text("0 running")


def test_refusals_are_shown(page, watched):
    say(page, "x " * 5000)
    expect(page.locator(".reply .error")).to_contain_text("maximum context length")
    page.evaluate("sessionStorage.clear()")
    log_in(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")


def test_light_dark_and_a_phone(page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.get_by_label("Switch between").click()
    page.reload()
    assert brightness() > 200
    page.set_viewport_size({"width": 340, "height": 700})
    page.get_by_role("button", name="Add stream").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
