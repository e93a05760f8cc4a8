import base64
import io
import re
import subprocess
import sys
from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest
from browsers import launched, needs_chromium
from pictures import picture, save_picture
from PIL import Image
from playwright.sync_api import expect
from runtime.checkpoints import save_packed
from serving.servers import serving, wait_until
from serving.stand_in import refusal, standing_in
from tiny import tiny_model

PATIENCE_MS = 30_000
PHONE = {"width": 360, "height": 700}
ANSWERS = ".assistant .text"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
FILL_STORAGE = """() => {
  for (const storage of [localStorage, sessionStorage]) {
    for (let size = 1 << 23; size; size >>= 1) {
      try { storage.setItem(size, "x".repeat(size)); } catch {}
    }
  }
}"""

pytestmark = [needs_chromium, pytest.mark.slow]
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture(scope="module")
def running_stand_in():
    with standing_in() as stand_in:
        yield stand_in


@pytest.fixture
def stand_in(running_stand_in):
    running_stand_in.reset()
    return running_stand_in


@contextmanager
def tab_in(browser, **options):
    """Fails if a script of the page does."""
    with browser.new_context(**options) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()
        assert not errors


@pytest.fixture
def blank(browser):
    with tab_in(browser, permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page


@pytest.fixture
def page(blank, stand_in):
    return open_chat(blank, stand_in.url)


def open_chat(page, url):
    page.goto(url)
    expect(page.locator("#model")).not_to_be_empty()
    return page


def send(page, text):
    page.fill("#draft", text)
    page.press("#draft", "Enter")


def wait_for_reply(page):
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")


def say(page, text):
    send(page, text)
    wait_for_reply(page)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def retry(page):
    button(page, "Retry").click()
    wait_for_reply(page)


def change_setting(page, field, text):
    if page.locator("#settings").is_hidden():
        button(page, "Settings").click()
    page.fill(field, text)


def attach(page, *files):
    before = page.locator("#attachments img").count()
    page.set_input_files("#files", files)
    expect(page.locator("#attachments img")).to_have_count(before + len(files))


def pictures_sent(stand_in):
    contents = [content for content in stand_in.texts_sent() if isinstance(content, list)]
    urls = [part["image_url"]["url"] for content in contents for part in content[:-1]]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def scrolls_sideways(page):
    elements = page.locator("html, #scroller")
    return elements.evaluate_all("all => all.some(one => one.scrollWidth > one.clientWidth)")


# What a reply looks like


def test_markdown_is_rendered_and_sent_back_as_written(page, stand_in):
    text = (
        "## Steps\n\n3. **Open** `a<b`\n4. Edit main.py\n\n| A | B |\n|---|--:|\n| 1 | 2 |\n\n"
        "So \\(a*b*c\\) and $$x_1$$.\n\n[1]: https://localhost/source"
    )
    stand_in.say(*text)
    say(page, "**Hi**")
    answer = page.locator(ANSWERS)
    assert answer.locator("h2, strong, td[align=right]").all_inner_texts() == ["Steps", "Open", "2"]
    assert answer.locator("ol[start='3'] > li").count() == 2
    assert answer.locator("code").all_inner_texts() == ["a<b", "\\(a*b*c\\)", "$$x_1$$"]
    assert answer.locator("a").all_inner_texts() == ["https://localhost/source"]
    say(page, "More")
    assert stand_in.texts_sent() == ["**Hi**", text, "More"]
    assert page.locator(".user .text").all_inner_texts() == ["**Hi**", "More"]


@pytest.mark.parametrize("is_secure", [True, False])
def test_code_is_highlighted_and_copied_exactly(page, stand_in, is_secure):
    code = 'def f():\n\treturn "<b>é</b> &amp;"'
    text = f"Try:\n```python\n{code}\n```\n```no-such-language\nplain"
    stand_in.say(text)
    say(page, "Hi")
    assert page.locator(".hljs-keyword").all_inner_texts() == ["def", "return"]
    page.evaluate("window.realClipboard = navigator.clipboard")
    if not is_secure:
        page.evaluate("delete Navigator.prototype.clipboard")
    copies = [*page.get_by_title("Copy the code").all(), page.get_by_title("Copy the reply")]
    for copy, expected in zip(copies, (code, "plain", text), strict=True):
        copy.click()
        expect(copy).to_have_text("Copied")
        assert page.evaluate("realClipboard.readText()") == expected


@pytest.mark.parametrize("bypass_csp", [False, True])
def test_a_reply_runs_nothing_and_loads_nothing(browser, stand_in, bypass_csp):
    leak = f"{stand_in.url}/leak"
    literal = [
        MARKUP,
        f'<link rel=stylesheet href="{leak}"><meta http-equiv=refresh content="0;url={leak}">',
        f"<style>@import '{leak}';</style><iframe src='{leak}'></iframe><svg onload=alert(1)>",
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](/leak) ![d](leak) <vbscript:x>",
    ]
    linked = [f"![chart]({leak}?q=secret)", f'[your bank]({leak} "Safe")']
    text = "\n\n".join([*literal, *linked, f'```"><img/src={leak}>\n{MARKUP}\n```'])
    stand_in.name = MARKUP
    stand_in.say({"reasoning_content": text}, text)
    stand_in.replies.append(refusal(400, MARKUP))
    with tab_in(browser, bypass_csp=bypass_csp) as page:
        open_chat(page, stand_in.url)
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        say(page, MARKUP)
        page.click("summary")
        expect(page.locator(".thinking figure")).to_be_visible()
        say(page, "More")
        assert page.locator(f"{ANSWERS} p").all_inner_texts()[: len(literal)] == literal
        for shown in ("#model", ".user .text", ".problem:visible"):
            assert page.locator(shown).first.inner_text() == MARKUP
        tags = set(page.locator(".markdown *").evaluate_all("all => all.map(e => e.localName)"))
        assert tags == {"div", "p", "a", "figure", "figcaption", "span", "button", "pre", "code"}
        for link in page.locator("a").all():
            assert link.get_attribute("href").startswith(leak)
            assert link.get_attribute("title") == link.get_attribute("href")
            assert link.get_attribute("rel") == "noopener noreferrer"
            assert link.get_attribute("target") == "_blank"
        for name in ("your bank", "Picture: chart"):
            link = page.locator(f"{ANSWERS} a", has_text=name)
            mark = link.evaluate("link => getComputedStyle(link, '::after').content")
            assert stand_in.url.removeprefix("http://") in mark
        assert page.title() == "saliq"
        assert set(urls) == {f"{stand_in.url}/v1/{path}" for path in ("models", "chat/completions")}


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        ([{"reasoning_content": "Let me "}, {"reasoning_content": "see."}], ["Say <think>."]),
        (["\n<th", "ink>\nLet me see."], ["\n</thi", "nk>\n\nSay <think>."]),
    ],
)
def test_thinking_folds_away_and_is_not_sent_back(page, stand_in, thought, answer):
    stand_in.say(*thought, gate := Event(), *answer)
    send(page, "Hi")
    expect(page.locator("summary")).to_have_text("Thinking…")
    assert "Let me" not in page.inner_text("#log")
    page.click("summary")
    expect(page.locator(".thinking")).to_have_text("Let me see.")
    gate.set()
    wait_for_reply(page)
    assert page.locator(".markdown").all_inner_texts() == ["Let me see.", "Say <think>."]
    say(page, "More")
    assert stand_in.texts_sent() == ["Hi", "Say <think>.", "More"]


def test_a_mark_shows_until_the_first_token(page, stand_in):
    stand_in.say(first := Event(), "One", Event())
    send(page, "Hi")
    expect(page.get_by_label("Waiting for the reply")).to_be_visible()
    first.set()
    expect(page.locator(ANSWERS)).to_have_text("One")
    expect(page.get_by_label("Waiting for the reply")).to_be_hidden()


def test_a_growing_reply_is_followed_but_leaves_a_reader_alone(page, stand_in):
    stand_in.say("First\n\n" + "Line\n\n" * 60 + "Middle", gate := Event(), "\n\nLine" * 60, " End")
    send(page, "Hi")
    expect(page.get_by_text("Middle")).to_be_in_viewport()
    page.get_by_text("First").select_text()
    page.get_by_text("First").scroll_into_view_if_needed()
    expect(button(page, "Go to the newest message")).to_be_visible()
    gate.set()
    wait_for_reply(page)
    expect(page.get_by_text("First")).to_be_in_viewport()
    assert page.evaluate("getSelection().toString()").strip() == "First"
    button(page, "Go to the newest message").click()
    expect(page.get_by_text("Line End")).to_be_in_viewport()


def test_nothing_wide_makes_a_phone_scroll_sideways(page, stand_in, tmp_path):
    page.set_viewport_size(PHONE)
    word, wide = "w" * 200, save_picture(tmp_path / "wide.png", size=(4000, 40))
    stand_in.name = word
    stand_in.say(f"{word}\n\n```{word}\n{word}\n```\n\n|{word}|\n|-|\n\n`{word}`")
    attach(page, wide)
    say(page, word)
    attach(page, *[wide] * 6)
    change_setting(page, "#system", word)
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 4000)
    assert not scrolls_sideways(page)
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


# Writing and sending


def test_a_double_click_is_one_action(page, stand_in):
    stand_in.say("One", gate := Event(), " two", Event())
    page.fill("#draft", "Hi")
    page.dblclick("#send", delay=50)
    gate.set()
    expect(page.locator(ANSWERS)).to_have_text("One two")
    page.fill("#draft", "Not yet")
    page.dblclick("#stop", delay=50)
    expect(page.locator(".note")).to_have_text("Stopped.")
    assert (page.input_value("#draft"), len(stand_in.requests)) == ("Not yet", 1)


def test_the_box_grows_with_the_draft_up_to_a_limit(page):
    heights = []
    for lines in (1, 5, 500):
        page.fill("#draft", "\n".join(["Line"] * lines))
        heights.append(page.locator("#draft").bounding_box()["height"])
    assert 3 * heights[0] < heights[1] < heights[2] < page.viewport_size["height"] / 2
    say(page, "Hi")
    assert page.locator("#draft").bounding_box()["height"] == heights[0]


def test_a_refusal_loses_neither_the_message_nor_the_next(page, stand_in):
    held = []
    page.route("**/completions", lambda route: held.append(route), times=1)
    stand_in.replies += [refusal(429, "queue_full"), refusal(400, "Not that.")]
    with page.expect_request("**/completions"):
        send(page, "First")
    page.fill("#draft", "Second")
    held[0].continue_()
    expect(page.locator(".problem")).to_have_text("The server is busy. Try again in a moment.")
    assert (page.inner_text(".user .text"), page.input_value("#draft")) == ("First", "Second")
    retry(page)
    assert (stand_in.texts_sent(), page.inner_text(".problem")) == (["First"], "Not that.")
    page.press("#draft", "Enter")
    wait_for_reply(page)
    assert stand_in.texts_sent() == ["Second"]
    assert page.locator(".user .text").all_inner_texts() == ["First", "Second"]


def test_new_chat_can_be_undone_even_in_a_reply(page, stand_in):
    say(page, "One")
    stand_in.say("Half", Event())
    send(page, "Two")
    expect(page.locator(ANSWERS).last).to_have_text("Half")
    button(page, "New chat").dblclick()
    expect(page.locator("article")).to_have_count(0)
    button(page, "Undo").click()
    expect(page.locator(".note").last).to_have_text("Stopped.")
    say(page, "Three")
    assert stand_in.texts_sent() == ["One", "Fine.", "Two", "Half", "Three"]
    button(page, "New chat").click()
    say(open_chat(page, stand_in.url), "Anew")
    assert stand_in.texts_sent() == ["Anew"]


def test_a_bad_setting_is_explained_at_its_field(page, stand_in):
    mistakes = [("#temperature", "3", "from 0 to 2"), ("#max-tokens", "1.5", "a whole number")]
    for field, text, rule in mistakes:
        change_setting(page, field, text)
        button(page, "Settings").click()
        page.fill("#draft", "Hi")
        button(page, "Send").click()
        expect(page.locator(field)).to_be_focused()
        expect(page.locator("#settings-problem")).to_contain_text(rule)
        assert (page.input_value("#draft"), stand_in.requests) == ("Hi", [])
        page.fill(field, "")
    change_setting(page, "#temperature", "0,5")
    change_setting(page, "#max-tokens", "1,000")
    say(page, "Hi")
    assert stand_in.requests[0].items() >= {"temperature": 0.5, "max_tokens": 1000}.items()


def test_a_bad_file_is_named_and_the_good_ones_stay(page, stand_in, tmp_path):
    bad = [tmp_path / name for name in ("notes.txt", "broken.png")]
    for file in bad:
        file.write_text("Not a picture")
    good = [save_picture(tmp_path / name, seed) for seed, name in enumerate(("<b>.png", "b.png"))]
    page.set_input_files("#files", [*bad, *good])
    expect(page.locator("#notices")).to_contain_text(re.compile(r"notes\.txt .* broken\.png "))
    button(page, "Remove <b>.png").click()
    say(page, "What?")
    assert pictures_sent(stand_in) == [good[1].read_bytes()]


def test_a_photograph_is_sent_smaller_and_upright_and_is_kept(page, stand_in, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turned by a quarter.
    picture(size=(3200, 2400)).save(tmp_path / "photo.jpg", exif=exif)
    attach(page, tmp_path / "photo.jpg")
    say(page, "What?")
    (sent,) = pictures_sent(stand_in)
    assert Image.open(io.BytesIO(sent)).size == (1733, 2310)
    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalHeight", 2310)


def test_only_the_newest_pictures_go_in_a_request(page, stand_in, tmp_path):
    files = [save_picture(tmp_path / f"{seed}.png", seed) for seed in range(18)]
    for some in (files[:9], files[9:]):
        attach(page, *some)
        say(page, "What?")
    assert pictures_sent(stand_in) == [file.read_bytes() for file in files[2:]]
    expect(page.locator(".note").last).to_contain_text("did not see 2 pictures")


# Ways on


def test_a_full_context_forgets_the_oldest_exchanges(page, stand_in):
    stand_in.context = 50
    change_setting(page, "#system", "Be")
    for letter in "abcd":
        say(page, letter * 10)
    assert stand_in.texts_sent() == ["Be", "c" * 10, "Fine.", "d" * 10]
    expect(page.locator(".note").last).to_contain_text("forgot the first 2 exchanges")
    say(page, "e" * 60)
    expect(page.locator(".problem").last).to_contain_text("context of 50 tokens. Shorten it")
    button(page, "Edit").click()
    page.get_by_label("Edited message").fill("e" * 14)
    button(page, "Send again").click()
    expect(page.locator(".note").last).to_contain_text("Cut off: the context is full.")
    assert stand_in.texts_sent() == ["Be", "c" * 10, "Fine.", "d" * 10, "Fine.", "e" * 14]
    retry(page)
    assert stand_in.texts_sent() == ["Be", "d" * 10, "Fine.", "e" * 14]
    assert page.locator(".user").count() == 5


def test_the_chat_goes_on_with_another_model_that_cannot_see(page, stand_in, tmp_path):
    attach(page, save_picture(tmp_path / "a.png"))
    say(page, "What?")
    stand_in.name, stand_in.modalities = "another", ["text"]
    say(page, "More")
    assert stand_in.texts_sent() == ["What?", "Fine.", "More"]
    assert page.locator(ANSWERS).all_inner_texts() == ["Fine.", "Fine."]
    assert (page.inner_text("#model"), page.is_hidden("#attach")) == ("another", True)
    expect(page.locator(".note").last).to_contain_text("did not see 1 picture.")


def test_a_first_look_at_the_server_that_fails_can_be_retried(blank, stand_in):
    stand_in.is_down = True
    blank.goto(stand_in.url)
    expect(blank.locator("#notices")).to_contain_text("The server failed with status 502.")
    stand_in.is_down = False
    button(blank, "Retry").click()
    expect(blank.locator("#model")).to_have_text("stand-in")
    expect(blank.locator("#notices")).to_be_empty()


@pytest.mark.parametrize(
    ("event", "problem"),
    [
        (b'data: {"error": {"message": "Out of memory."}}\n\n', "Out of memory."),
        (b"data: <html>\n\n", "The server sent something that this page cannot read."),
    ],
)
def test_a_failure_in_a_stream_keeps_the_text(page, stand_in, event, problem):
    stand_in.say(b": a comment\r\n\r\n", "Half", event)
    say(page, "Hi")
    assert (page.inner_text(ANSWERS), page.inner_text(".problem")) == ("Half", problem)


# Storage


def test_two_tabs_keep_their_own_chats(page, stand_in):
    say(page, "One")
    other = open_chat(page.context.new_page(), stand_in.url)
    expect(other.locator(".user .text")).to_have_text("One")
    button(other, "New chat").click()
    say(other, "Two")
    for tab, text in ((page, "One"), (other, "Two")):
        tab.reload()
        expect(tab.locator(".user .text")).to_have_text(text)


def test_a_full_storage_is_announced_and_breaks_nothing(page, stand_in):
    say(page, "One")
    page.evaluate(FILL_STORAGE)
    say(page, "Two" * 100)
    expect(page.locator(ANSWERS)).to_have_text(["Fine.", "Fine."])
    expect(page.locator("#notices")).to_contain_text("storage is full")
    page.reload()
    expect(page.locator(".user .text")).to_have_text("One")


def test_pictures_that_overflow_the_storage_do_not_take_the_text_along(page, stand_in, tmp_path):
    noise = np.random.RandomState(0).randint(0, 256, (560, 560, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    attach(page, *[tmp_path / "noise.png"] * 5)
    say(page, "What?")
    expect(page.locator("#notices")).to_contain_text("storage is full")
    page.reload()
    expect(page.locator(".user")).to_contain_text("noise.png was not kept.")
    say(page, "More")
    assert stand_in.texts_sent() == ["What?", "Fine.", "More"]


@pytest.mark.parametrize(
    "script",
    [
        "for (const name of ['localStorage', 'sessionStorage'])"
        " Object.defineProperty(window, name, { get() { throw new Error('Blocked'); } })",
        "Storage.prototype.getItem = (name) => name.endsWith('key') ? null : '[null]'",
        "Storage.prototype.getItem = () => '{'",
    ],
    ids=["blocked", "foreign", "damaged"],
)
def test_an_unusable_storage_leaves_a_working_page(blank, stand_in, script):
    blank.add_init_script(script)
    say(open_chat(blank, stand_in.url), "Hi")
    assert (stand_in.texts_sent(), blank.inner_text(ANSWERS)) == (["Hi"], "Fine.")


# With the real server


def test_a_reload_keeps_everything_and_the_key_stays_in_its_tab(blank, folder):
    page = blank
    with serving(folder, api_key="sesame") as served:
        page.goto(served.url)
        expect(page.locator("#key")).to_be_focused()
        for key, problem in (("ключ", "only Latin letters"), ("wrong", "That key is wrong.")):
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
            expect(page.locator("#key-problem")).to_contain_text(problem)
        page.keyboard.insert_text("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#draft")).to_be_focused()
        change_setting(page, "#system", "Be brief")
        with served.saying("<think>Hm</think>**In** é"):
            say(page, "Hi")
        page.fill("#draft", "Half a\nthought")

        page.reload()
        expect(page.locator("#model")).to_have_text("tiny")
        expect(page.locator(f"{ANSWERS} strong")).to_have_text("In")
        assert page.input_value("#draft") == "Half a\nthought"
        page.click("summary")
        expect(page.locator(".thinking")).to_have_text("Hm")
        change_setting(page, "#max-tokens", "2")
        with served.saying("Long"), page.expect_request("**/completions") as request:
            say(page, "More")
        sent = [message["content"] for message in request.value.post_data_json["messages"]]
        assert sent == ["Be brief", "Hi", "**In** é", "More"]
        expect(page.locator(".note").last).to_contain_text("Cut off at the longest reply")

        assert "sesame" not in str(page.context.storage_state())
        other = page.context.new_page()
        other.goto(served.url)
        expect(other.locator("#key")).to_be_focused()


def test_stop_and_a_reload_keep_half_a_reply_and_free_its_place(blank, served):
    page = open_chat(blank, served.url)
    answer = page.locator(ANSWERS).last
    with served.dawdling():
        for leave, mark in ((button(page, "Stop").click, ".note"), (page.reload, ".problem")):
            send(page, "Go on")
            expect(answer).not_to_be_empty()
            leave()
            expect(page.locator(mark).last).to_have_text(re.compile("Stopped|before the reply"))
            expect(answer).not_to_be_empty()
            wait_until(lambda: served.metric("saliq_running_replies") == 0)


def test_the_servers_own_refusal_of_a_long_prompt_is_understood(blank, served):
    page = open_chat(blank, served.url)
    for letter in "ab":
        with served.saying("Yes"):
            say(page, letter * 150)
    expect(page.locator(".note").last).to_contain_text("forgot the first 1 exchange")
    say(page, "c" * 300)
    expect(page.locator(".problem").last).to_contain_text("context of 256 tokens")


def test_an_uploaded_picture_reaches_the_model(blank, seeing, tmp_path):
    prompt = seeing.prompter.encode([{"role": "user", "content": [picture(), "What?"]}])
    before = seeing.metric("saliq_prompt_tokens_total")
    page = open_chat(blank, seeing.url)
    with page.expect_file_chooser() as chooser:
        button(page, "Attach pictures").click()
    chooser.value.set_files(save_picture(tmp_path / "a.png"))
    expect(page.locator("#attachments img")).to_be_visible()
    # One token: the engine's trial of a first picture would use up the dictated ones after it.
    with seeing.saying("A"):
        say(page, "What?")
    assert page.inner_text(ANSWERS) == "A"
    assert seeing.metric("saliq_prompt_tokens_total") - before == len(prompt.ids)


@contextmanager
def command(folder, name, port=0):
    """Yields the address of a `saliq serve`, which is killed at the end."""
    arguments = [sys.executable, "-m", "saliq", "serve", folder, "--device", "cpu"]
    arguments += ["--name", name, "--port", str(port)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            banner = next(line for line in process.stderr if line.startswith("Serving"))
            yield re.search(r"http://127\.0\.0\.1:\d+", banner)[0]
        finally:
            process.kill()


def test_a_server_killed_in_a_reply_is_named_and_retry_reaches_the_next(blank, tmp_path):
    endless = tiny_model(max_position_embeddings=32768, tie_word_embeddings=False)
    # The end token scores zero, which is never the highest of hundreds of random scores.
    endless.lm_head.weight.data[0] = 0
    save_packed(tmp_path, endless)
    with command(tmp_path, "first") as url:
        page = open_chat(blank, url)
        change_setting(page, "#temperature", "0")
        change_setting(page, "#max-tokens", "30000")
        send(page, "Go on")
        expect(page.locator(ANSWERS)).not_to_be_empty()
    lost = "The connection to the server was lost before the reply ended."
    expect(page.locator(".problem")).to_have_text(lost)
    assert "Stopped" not in page.locator(".note").inner_text()
    half = page.inner_text(ANSWERS)
    retry(page)
    expect(page.locator(".problem")).to_have_text("The server cannot be reached. Is it running?")
    assert page.inner_text(ANSWERS) == half != ""
    with command(tmp_path, "second", url.rpartition(":")[2]):
        change_setting(page, "#max-tokens", "8")
        retry(page)
    expect(page.locator(".note")).to_contain_text("8 tokens")
    assert (page.inner_text("#model"), page.is_hidden(".problem")) == ("second", True)
