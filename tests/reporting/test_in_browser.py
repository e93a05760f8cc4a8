import json

import pytest
from browsers import launched, needs_chromium
from reporting.reports import large

import saliq

pytestmark = [needs_chromium, pytest.mark.slow]
MARKUP = "\"'></title></style></svg><img src=x onerror=document.title=1><script>alert(1)</script>"
OVERFLOWING = """[...document.querySelectorAll("body *")].filter(element => {
    const box = element.getBoundingClientRect();
    return box.width && (box.left < 0 || box.right > innerWidth);
}).map(element => element.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def opened(browser, tmp_path):
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def opened(report, name="model"):
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
        page.goto(saliq.report(tmp_path / f"{name}.json").as_uri())
        return page

    yield opened
    page.close()
    assert (len(requests), complaints) == (1, [])


def test_text_from_the_model_stays_text(opened):
    report = large(2, experts=2)
    for layer in report["layers"]:
        layer["name"] = layer["name"].replace("proj", MARKUP).replace("model", MARKUP)
    report["source"]["architecture"] = report["calibration"]["origin"] = MARKUP
    report["recipe"] |= {"effort": MARKUP, "format": MARKUP, MARKUP: [MARKUP], "rotate": True}
    report["held_out"]["by_kind"][MARKUP] = report["held_out"]["by_kind"]["code"]
    report |= {"warnings": [MARKUP, "\ud800\x1b" + "w" * 9999], "float_layers": {MARKUP: MARKUP}}
    page = opened(report, "<img src=x>")
    assert page.locator("img, script").count() == 0
    assert (page.title(), page.inner_text("h1")) == ("<img src=x> · saliq report", "<img src=x>")
    for section in ("verdict", "kl", "errors", "outliers", "size", "settings"):
        assert MARKUP in page.inner_text(f"#{section}")
    assert MARKUP in page.locator("#errors .area").first.get_attribute("aria-label")
    assert page.inner_text("dt:text-is('rotate') + dd") == "yes"
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate(OVERFLOWING) == []


def test_a_large_mixture_is_readable_on_a_phone_in_the_dark_and_on_paper(opened):
    page = opened(large(80, experts=256))
    assert page.locator("#errors figure").count() == 6
    assert page.locator("#experts .area g").count() == 80
    assert "Of 20,480 experts" in page.inner_text("#experts")
    for width in (1200, 340):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(OVERFLOWING) == []
        plain, own = (
            page.locator(f"#errors path.{line}").first.evaluate("path => path.getBBox().y")
            for line in ("before", "after")
        )
        assert 0 <= plain < own  # A larger error is drawn higher.
        assert page.locator("#errors .area").first.bounding_box()["width"] > 90
        assert page.locator(".ticks text").first.bounding_box()["height"] >= 10

    def is_dark(**media):
        page.emulate_media(**media)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    assert [is_dark(), is_dark(color_scheme="dark"), is_dark(media="print")] == [False, True, False]
