"""The page in a real browser, against the real processes."""

import contextlib
import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import adapters, scripted, tiny, vision
from tests.support.browser import Visitor
from tests.support.server import Server, describe_now, eventually

KEY = "sk-page"
MARKUP = ["<think>", "<i>Hm</i>", "</think>", "<img src=x onerror=alert(1)>", " &amp; <b>bold</b>"]
GREETING = "Hello there."
STORED = "localStorage['minivllm-chats']"
ZERO = re.compile("^0[ %]")
PHONES = {"upright": (340, 640), "sideways": (740, 340)}


@pytest.fixture(scope="module")
def served(tmp_path_factory, state_dir):
    """A scripted model with an adapter, and `eyes`, which sees and has a very long context."""
    main, eyes, lora = map(tmp_path_factory.mktemp, ("main", "eyes", "lora"))
    markup, greeting = scripted.build(main, scripted.THINKER, MARKUP, [GREETING])
    config = vision.Checkpoint(eyes, "smolvlm").model.config
    config.text_config.max_position_embeddings = 65536
    config.save_pretrained(eyes)
    describe_now(eyes)
    adapters.build(main, lora, deviation=1e-4)
    flags = ["--served-model-name=main", f"--models=eyes={eyes}", f"--adapters=poet={lora}"]
    with Server("--model", main, *flags, env={"MINIVLLM_API_KEY": KEY}) as server:
        server.key, server.markup, server.greeting, server.lora = KEY, markup, greeting, lora
        server.words = tiny.tokenizer().encode(" t", add_special_tokens=False)
        server.headers = {"Authorization": f"Bearer {KEY}"}
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextlib.contextmanager
def visit(browser, served, **options):
    with browser.new_context(**options) as context:
        user = Visitor(context.new_page(), served)
        yield user.arrive()
        assert not user.faults


@pytest.fixture
def user(browser, served):
    with visit(browser, served) as visitor:
        yield visitor


def png(name="a.png", width=40, height=30, seed=0):
    data = vision.saved(vision.picture(width, height, seed), compress_level=1)
    return {"name": name, "mimeType": "image/png", "buffer": data}


def attach(user, *files):
    with user.page.expect_file_chooser() as chooser:
        user.button("Attach pictures").click()
    chooser.value.set_files(files)


def reload_with(user, stored):
    """No save may be pending, or the page would write over this as it leaves."""
    user.page.evaluate(f"text => {{ {STORED} = text; }}", stored)
    user.page.reload()


def test_chats_side_by_side_keep_their_history_and_their_text_stays_text(user, served):
    user.extra = {"logit_bias": served.markup}
    said = "".join(MARKUP[3:])
    for _ in range(2):
        user.button("Add chat").click()
    user.field("seed", 1).fill("7")
    user.ask("<u>Hi</u> **you**")
    user.ask("More")
    assert user.page.locator(".content").all_text_contents() == [said] * 6
    assert user.page.locator(".turns :is(img, b, i, u, strong)").count() == 0
    assert [body.get("seed") for body in user.bodies].count(7) == 2
    assert user.history() == ["<u>Hi</u> **you**", said, "More"]

    reasoning = user.turns.first.get_by_text("<i>Hm</i>")
    expect(reasoning).to_be_hidden()
    user.turns.first.get_by_text("Reasoning").click()
    expect(reasoning).to_be_visible()


def test_each_chat_has_a_stop_and_its_text_stays(user, served):
    user.make_replies_endless()
    user.button("Add chat").click()
    user.send("Go")
    for turn in range(2):
        expect(user.turns.nth(turn).locator(".content")).to_contain_text("t t")
    user.button("Stop this reply").first.click()
    expect(user.turns.first).to_contain_text("stopped")
    expect(user.turns.last).to_have_attribute("data-state", "streaming")
    user.page.keyboard.press("Escape")
    expect(user.turns.last).to_contain_text("stopped")
    eventually(lambda: not served.stats()["open_replies"])

    user.extra = {"max_tokens": 1}
    user.button("Close this chat").last.click()
    kept = user.page.locator(".content").text_content()
    user.ask("More")
    assert [text.strip() for text in user.history()] == ["Go", kept, "More"]


def test_a_double_click_is_one_action_and_stop_never_sends(user):
    user.make_replies_endless()
    user.message.fill("Go")
    user.button("Send").dblclick()
    expect(user.page.locator(".content")).to_contain_text("t t")
    expect(user.turns).to_have_attribute("data-state", "streaming")
    user.send("A draft")
    user.button("Stop all").dblclick()
    expect(user.turns).to_contain_text("stopped")
    expect(user.message).to_have_value("A draft")
    expect(user.message).to_be_focused()
    assert len(user.bodies) == 1

    for _ in range(2):
        user.button("Add chat").click()
    user.button("Close this chat").last.dblclick()
    expect(user.panes).to_have_count(2)


def test_closing_and_clearing_keep_the_focus_and_can_be_undone(user):
    user.button("Add chat").click()
    user.field("seed").fill("1")
    user.ask("Hi")
    for name, left in (("Close this chat", 1), ("Clear", 0)):
        user.button(name).first.click()
        expect(user.turns).to_have_count(left)
        expect(user.message).to_be_focused()
        user.button("Undo").click()
        expect(user.page.locator(".content")).to_have_text([GREETING] * 2)
        expect(user.field("seed")).to_have_value("1")
    user.button("Settings").click()
    user.page.keyboard.press("Escape")
    expect(user.page.get_by_role("dialog")).to_be_hidden()
    expect(user.button("Settings")).to_be_focused()


def test_an_outage_has_a_plain_cause_a_retry_and_a_gap_in_the_charts(user):
    line = user.chart("Queue").locator("path").first
    expect(line).to_have_attribute("d", re.compile("L"))
    user.page.context.set_offline(True)
    expect(user.status).to_have_text("unreachable")
    for text in ("Lost", "Hi"):
        user.ask(text)
        expect(user.turns.last).to_contain_text("The server cannot be reached.")
        expect(user.turns.last.get_by_text("Not sent")).to_be_visible()
    pieces = line.get_attribute("d").count("M")
    user.page.context.set_offline(False)
    expect(user.status).to_have_text("ok")
    assert line.get_attribute("d").count("M") > pieces

    user.button("Retry").click()
    expect(user.turns.last).to_contain_text(GREETING)
    expect(user.turns.last.get_by_text("Not sent")).to_be_hidden()
    assert user.history() == ["Hi"]

    user.answer_with("Half a", finish_reason=None)
    user.ask("More")
    expect(user.turns.last).to_contain_text(re.compile("Half a.*connection was lost", re.S))
    expect(user.button("Retry")).to_be_visible()


def test_the_charts_move_with_the_load_of_any_model(user, served):
    expect(user.chart("Queue")).to_contain_text("0 running")
    crowd = {"model": "eyes", "prompt": "My", "n": 3, "max_tokens": 60000, "ignore_eos": True}
    with contextlib.closing(served.send("/generate", crowd)):
        expect(user.chart("Queue")).to_contain_text("3 running")
        for title in ("Tokens/s", "Batch size", "Workers"):
            expect(user.chart(title).locator("span").first).not_to_have_text(ZERO)
    steps = user.chart("Tokens/s").locator("path").first.get_attribute("d").split()
    assert len({step.split(",")[1] for step in steps}) > 1
    expect(user.page.locator("#workers tr", has_text="eyes")).to_contain_text("ready")
    expect(user.chart("Queue")).to_contain_text("0 running")


def test_the_right_key_clears_a_wrong_one_and_only_the_tab_keeps_it(user):
    user.button("Settings").click()
    user.button("Forget key").click()
    expect(user.status).to_have_text("locked")
    assert KEY not in user.page.evaluate("JSON.stringify(sessionStorage)")
    user.log_in("wrong")
    expect(user.page.get_by_role("alert")).to_have_text("That key is wrong.")
    user.ask("Hi")
    expect(user.turns).to_contain_text("needs a valid API key")
    user.log_in(KEY)
    expect(user.status).to_have_text("ok")
    expect(user.page.locator("#login")).to_be_hidden()
    user.button("Retry").click()
    expect(user.turns).to_contain_text(GREETING)
    expect(user.page.locator(".error:visible")).to_have_count(0)
    user.page.reload()
    expect(user.status).to_have_text("ok")
    assert KEY not in user.page.evaluate("JSON.stringify(localStorage)")


def test_only_a_full_context_drops_history(user):
    long = "x " * 400
    user.ask(long)
    for maximum in ("2040", "9" * 30):
        user.set("Max tokens", maximum)
        user.ask("More")
        expect(user.turns.last).to_contain_text(GREETING)
        expect(user.turns.last).not_to_contain_text("left out")
    user.ask("x " * 5000)
    expect(user.turns.last).to_contain_text("maximum context length")
    user.ask(long + long)
    expect(user.turns.last).to_contain_text("old messages left out")
    user.set("Max tokens", "1")
    user.ask("More")
    expect(user.turns.last).to_contain_text("cut at the limit")


def test_numbers_are_exact_or_refused(user):
    seed = 2**64 - 1
    for label, wrong in (("temperature", "0.5.1"), ("temperature", "101"), ("seed", str(seed + 1))):
        user.field(label).fill(wrong)
        user.send("Hi")
        expect(user.panes.get_by_role("alert")).to_contain_text(label, ignore_case=True)
        expect(user.field(label)).to_be_focused()
        user.field(label).clear()
    user.set("Max tokens", "1,000")
    expect(user.page.get_by_role("alert")).to_contain_text("Max tokens")
    user.page.keyboard.press("Escape")
    user.send("Hi")
    expect(user.page.get_by_label("Max tokens")).to_be_focused()
    user.page.get_by_label("Max tokens").fill("10")
    user.page.keyboard.press("Enter")
    assert not user.bodies

    user.field("temperature").press_sequentially("0,5")
    user.field("seed").fill(str(seed))
    user.ask("Hi")
    assert (user.bodies[0]["temperature"], user.bodies[0]["seed"]) == (0.5, seed)
    expect(user.turns).to_contain_text(f"seed {seed}")


def test_a_reload_keeps_chats_settings_the_draft_and_a_reply_so_far(user):
    user.set("System message", "Be brief")
    user.make_replies_endless()
    user.button("Add chat").click()
    user.field("temperature", 1).fill("1,5")
    attach(user, png())
    user.send("Go")
    expect(user.page.locator(".content")).to_contain_text(["t t"] * 2)
    user.message.fill("A draft")
    user.page.reload()
    expect(user.turns).to_contain_text([re.compile("Go.*t t.*stopped", re.S)] * 2)
    expect(user.turns.locator("img")).to_have_count(2)
    expect(user.field("Model")).to_have_value("eyes")
    expect(user.field("temperature", 1)).to_have_value("1,5")
    expect(user.message).to_have_value("A draft")
    saved = json.loads(user.page.evaluate(STORED))
    assert (saved["version"], len(saved["pictures"])) == (1, 1)
    user.extra = {"max_tokens": 1}
    user.ask("More")
    assert user.history()[0] == "Be brief" and len(user.history()) == 4


def test_a_second_tab_follows_the_first(user, served):
    other = Visitor(user.page.context.new_page(), served).arrive()
    user.ask("Hi")
    expect(other.turns).to_contain_text(GREETING)
    other.ask("More")
    expect(user.turns).to_have_count(2)


def test_a_damaged_or_newer_store_leaves_the_page_working(user):
    for damaged in ('{"version":1,"cha', "[]", '{"version":1,"settings":{},"chats":[7]}'):
        reload_with(user, damaged)
        expect(user.notice).to_contain_text("damaged")
    chat = {"seed": 7, "turns": [{"text": "Old", "reply": {}, "pictures": [0]}]}
    remote = [f"{user.server.url}/page/icon.svg"]
    reload_with(
        user, json.dumps({"version": 1, "settings": {}, "chats": [chat], "pictures": remote})
    )
    user.ask("Hi")
    assert user.history() == ["Old", "Hi"] and not user.turns.locator("img").count()

    user.page.reload()
    reload_with(user, newer := '{"version":2}')
    expect(user.notice).to_contain_text("newer page")
    user.ask("Hi")
    user.page.reload()
    assert user.page.evaluate(STORED) == newer


def test_a_full_store_loses_pictures_before_text(user):
    user.page.evaluate("localStorage.filler = 'x'.repeat(5 * 2 ** 20 - 5000)")
    user.field("Model").select_option("eyes")
    user.extra = {"max_tokens": 1}
    attach(user, png(width=200, height=200))
    user.ask("Look")
    expect(user.notice).to_contain_text("lose the oldest pictures")
    user.page.reload()
    expect(user.turns).to_contain_text(re.compile("not saved.*Look"))
    for letter in "xy":
        user.ask(f"{letter} " * 1500)
    expect(user.notice).to_contain_text("lose the oldest messages")
    user.page.reload()
    expect(user.turns).to_contain_text("y y y")


def test_a_blocked_store_leaves_the_page_working(user):
    user.page.add_init_script(
        """for (const name of ["localStorage", "sessionStorage"])
        Object.defineProperty(window, name, { get() { throw new DOMException("denied"); } })"""
    )
    user.arrive().ask("Hi")
    expect(user.turns).to_contain_text(GREETING)
    expect(user.notice).to_contain_text("blocked")


def test_each_chat_picks_a_model_from_a_list_that_follows_the_server(user, served):
    options = user.field("Model").locator("option")
    expect(options).to_have_text(["main", "poet (adapter of main)", "eyes"])
    assert (
        served.admin("POST", "adapters/load", {"name": "late", "path": str(served.lora)})[0] == 200
    )
    user.button("Add chat").click()
    user.field("Model", 1).select_option("late")
    user.ask("Hi")
    assert {body["model"] for body in user.bodies} == {None, "late"}
    expect(user.page.locator(".facts")).to_contain_text(["main · ", "late · "])
    served.change("POST", "adapters/unload", name="late")
    expect(user.field("Model", 1).locator(":checked")).to_have_text("late (not served)")


def test_pictures_are_attached_pasted_and_dropped(user):
    user.field("Model").select_option("eyes")
    user.extra = {"max_tokens": 2}
    broken = {"name": "notes.png", "mimeType": "image/png", "buffer": b"words"}
    attach(user, png(seed=1), broken, png(width=3200, height=100))
    expect(user.notice).to_contain_text("notes.png is not a picture")
    user.message.evaluate(
        """(box, bytes) => {
          const data = new DataTransfer();
          data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
          box.dispatchEvent(new ClipboardEvent("paste", { clipboardData: data, bubbles: true }));
          box.dispatchEvent(new DragEvent("drop", { dataTransfer: data, bubbles: true }));
        }""",
        list(png()["buffer"]),
    )
    expect(user.button("Remove this picture")).to_have_count(4)
    user.button("Remove this picture").first.click()
    user.ask("What?")
    expect(user.turns).to_have_attribute("data-state", "done")
    [[large, *small, text]] = user.history()
    assert large["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert [*small, text] == [*[vision.part(png()["buffer"])] * 2, vision.part("What?")]
    expect(user.turns.locator("img").first).to_have_js_property("naturalWidth", 1600)
    expect(user.button("Remove this picture")).to_have_count(0)


def test_a_model_that_cannot_see_says_so_and_the_chat_goes_on(user):
    attach(user, png())
    user.ask("What?")
    expect(user.turns.locator(".error")).to_have_text("This model cannot see pictures.")
    user.button("Send without pictures").click()
    expect(user.turns).to_contain_text(GREETING)
    user.ask("More")
    expect(user.turns.last).to_contain_text("1 picture left out")
    assert user.history() == ["What?", GREETING, "More"]


def test_the_oldest_pictures_make_way_at_the_limit_of_a_request(user):
    user.extra = {"max_tokens": 1}
    turns = [{"text": "Old", "reply": "Yes", "state": "done", "pictures": [0] * 64}]
    saved = {"version": 1, "settings": {}, "chats": [{"model": "eyes", "turns": turns}]}
    saved["pictures"] = [vision.data_url(vision.picture(40, 4))]
    reload_with(user, json.dumps(saved))
    attach(user, png())
    user.ask("")
    expect(user.turns.last).to_contain_text("1 picture left out")
    assert user.history()[-1] == [vision.part(png()["buffer"])]


def link(url, text):
    return f'<a href="{url}" title="{url}" target="_blank" rel="noopener noreferrer">{text}</a>'


HOME = "http://127.0.0.1/a_(b)"
MARKDOWN = {
    "**a *b* c** _d_ ~~e~~ `**f**`": "<p><strong>a <em>b</em> c</strong> <em>d</em> <del>e</del> "
    "<code>**f**</code></p>",
    r"a_b_c, 2 * 3 * 4, 2*3*4, \*a\*, **open": "<p>a_b_c, 2 * 3 * 4, 2*3*4, *a*, **open</p>",
    "# A\nb\n\n---\n> c\n> d": "<h3>A</h3><p>b</p><hr><blockquote><p>c\nd</p></blockquote>",
    "A:\n3. b\n   - c\n\n4. d\n\ne": '<p>A:</p><ol start="3"><li><p>b</p><ul><li><p>c</p></li></ul>'
    "</li><li><p>d</p></li></ol><p>e</p>",
    "a | b\n-|-:\nc \\| d | e": '<div class="table"><table><thead><tr><th>a</th>'
    '<th class="right">b</th></tr></thead><tbody><tr><td>c | d</td><td class="right">e</td></tr>'
    "</tbody></table></div>",
    f"[a]({HOME}) ![b]({HOME}) {HOME}.": f"<p>{link(HOME, 'a')} {link(HOME, 'b')} "
    f"{link(HOME, HOME)}.</p>",
    "[a](javascript:alert(1)) ![b](data:,) [c](/admin)": "<p>[a](javascript:alert(1)) "
    "![b](data:,) [c](/admin)</p>",
    "<script>alert(1)</script>": "<p>&lt;script&gt;alert(1)&lt;/script&gt;</p>",
}


def test_replies_are_markdown(user):
    content = user.page.locator(".content").last
    for source, html in MARKDOWN.items():
        user.answer_with(source)
        user.ask("Hi")
        assert content.inner_html() == html

    code = "if a < b:\n\n    # **c**"
    user.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    user.answer_with(f"1. Run\n   ```py\n   {code.replace(chr(10), chr(10) + '   ')}")
    user.ask("Hi")
    expect(content.locator("li pre code")).to_have_css("font-family", re.compile("monospace"))
    user.button("Copy").click()
    expect(user.button("Copied")).to_be_visible()
    assert user.page.evaluate("navigator.clipboard.readText()") == code

    user.answer_with(f"{'>' * 9000} deep\n\n{'- ' * 9000}x\n\n{'[*a _b `` ' * 3000}end")
    user.ask("Hi")
    expect(content).to_contain_text("end")


def test_a_log_follows_its_end_until_the_reader_scrolls_away(user):
    log, end = user.page.get_by_role("log"), user.button("Regenerate")
    user.answer_with("A line\n\n" * 60)
    user.ask("Hi")
    user.page.set_viewport_size({"width": 1000, "height": 400})
    expect(end).to_be_in_viewport()
    log.hover()
    user.page.mouse.wheel(0, -9000)
    expect(log).to_have_js_property("scrollTop", 0)
    user.page.set_viewport_size({"width": 1000, "height": 500})
    expect(end).not_to_be_in_viewport()


def test_the_policy_forbids_markup_from_strings(user):
    refusal = user.page.evaluate(
        "() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } }"
    )
    assert refusal == "TypeError"
    user.page.reload()
    user.faults.clear()


def test_light_and_dark(user):
    def brightness():
        colour = user.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert brightness() > 200
    user.page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    user.page.get_by_label("Switch between").click()
    user.page.reload()
    assert brightness() > 200


@pytest.mark.parametrize(("width", "height"), PHONES.values(), ids=PHONES)
def test_four_streaming_chats_are_usable_on_a_phone(browser, served, width, height):
    size = {"width": width, "height": height}
    with visit(browser, served, viewport=size, is_mobile=True, has_touch=True) as user:
        user.make_replies_endless()
        for _ in range(3):
            user.button("Add chat").tap()
        user.send("Go")
        expect(user.page.locator(".content")).to_contain_text(["t t"] * 4)
        for name in ("Stop all", "Send", "Add chat", "Switch between light and dark"):
            expect(user.button(name)).to_be_in_viewport(ratio=1)
        expect(user.button("Stop this reply").last).to_be_in_viewport(ratio=1)
        user.button("Stop all").tap()
        expect(user.turns).to_contain_text(["stopped"] * 4)
        assert all(log.bounding_box()["height"] > 120 for log in user.page.get_by_role("log").all())
        assert user.page.evaluate("document.documentElement.scrollWidth") <= width
