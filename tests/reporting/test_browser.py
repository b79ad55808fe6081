"""The report in a real browser."""

import shutil

import pytest

from raytrain_app.reporting.page.writing import write_report
from tests.support.pages import MARKUP, reply_pair, write_run

pytestmark = pytest.mark.release

LAPTOP = {"width": 1280, "height": 800}


@pytest.fixture
def tab():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page(viewport=LAPTOP)


def test_the_filters_work_text_stays_text_and_nothing_is_fetched(tab, tmp_path):
    hostile = f"{MARKUP}</style><style>.card {{ display: none !important }}</style>{'x' * 150}"
    pairs = [("no", "right")] * 6 + [("right", "right"), ("right", hostile), ("no", "no")]
    replies = [reply_pair(f"{number} {hostile}", *pair) for number, pair in enumerate(pairs, 1)]
    evaluations = {"initial": {"eval_loss": 2}, "evaluations": {4: {"eval_loss": 1}}}
    run = write_run(tmp_path / "a", replies=replies, data={"train": {"rows": 1, "notes": [hostile]}}, **evaluations)
    other = write_run(tmp_path / "b", replies=[*replies[:8], reply_pair(f"9 {hostile}", "no", "right")], **evaluations)
    events = []
    tab.on("request", lambda request: events.append(request.url))
    tab.on("console", lambda message: events.append(message.text))  # as for a request that the page's policy blocks

    def shown_under(label):
        tab.get_by_text(label, exact=True).click()
        return [int(text.rpartition("#")[2]) for text in tab.locator(".card:visible > header").all_inner_texts()]

    def open_page(*runs):
        address = f"file://{write_report(list(map(str, runs)), str(tmp_path / 'page.html'))}"
        events.clear()
        tab.goto(address)
        assert tab.locator("script, img").count() == 0 and tab.locator("style").count() == 1
        assert tab.evaluate("document.documentElement.scrollWidth") <= LAPTOP["width"]
        return address

    address = open_page(run)
    assert tab.locator(".card").first.bounding_box()["y"] < LAPTOP["height"]
    assert tab.locator(".card").first.inner_text().count(hostile) == 2
    assert shown_under("Wrong (2)") == [8, 9] and not tab.get_by_text("Show the rest").is_visible()
    assert shown_under("Worse (1)") == [8]
    assert shown_under("Changed (7)") == [8, 1, 2, 3, 4]
    assert shown_under("Show the rest") == [8, 1, 2, 3, 4, 5, 6]
    assert shown_under("All (9)") == [8, 9, 1, 2, 3, 4, 5, 6, 7]
    assert events == [address]

    open_page(run, other)
    assert shown_under("Runs differ (1)") == [9] and events == [address]
