"""A run's page, in real Chromium."""

import concurrent.futures

import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from tests.support import sample_runs, services
from tideover.ledger.listing import Page, Totals
from tideover.records import Change
from tideover.report import pages, timeline, words
from tideover.verdicts import Outcome

MARKUP = """"'></title></style></pre><img src=http://127.0.0.1:1/x onerror=alert(1)><script>alert(2)</script>{{7*7}}"""
pytestmark = pytest.mark.skipif(not services.find("chromium"), reason="Chromium is not installed")


def in_chromium(tmp_path, html, look, **options):
    """On a thread of its own, since Playwright brings an event loop. Returns what ``look`` finds, and all requests."""
    (file := tmp_path / "page.html").write_text(html, encoding="utf-8")

    def browse():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=services.find("chromium"), args=["--disable-quic"])
            # Without the page's own policy, which would hide a fault in the escaping.
            page, requests = browser.new_page(bypass_csp=True, **options), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(file.as_uri())
            return look(page), [url for url in requests if url != file.as_uri()]

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(browse).result()


def test_markup_in_every_field_stays_text(tmp_path):
    def look(page):
        places = {"dd": 9, "pre": 3, "td.text": 33, ".files": 1, ".asked": 1}
        assert page.locator("img, script").count() == 0
        assert page.locator(".lane .tool").first.get_attribute("title").startswith(MARKUP)
        return {place: page.locator(place, has_text="alert(2)</script>{{7*7}}").count() for place in places}, places

    (found, expected), requests = in_chromium(tmp_path, pages.run_page(sample_runs.hostile(MARKUP)), look)
    assert (found, requests) == (expected, [])

    def task(page):
        assert page.locator("img, script").count() == 0
        return page.locator("td .task").inner_text()

    listing = pages.runs_page(Page([sample_runs.rough(MARKUP).run], Totals(), MARKUP), Totals(), {"since": MARKUP})
    assert in_chromium(tmp_path, listing, task) == (MARKUP, [])


@pytest.mark.parametrize(("scheme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(18, 22, 28)")])
def test_the_timeline_draws_every_kind_in_place_and_fits_a_phone(tmp_path, scheme, paper):
    def look(page):
        kinds = ("output", "silence", "failed", "wait", "tool", "warning", "finale")
        lefts = [page.locator(f".lane .{kind}").first.bounding_box()["x"] for kind in kinds]
        overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
        return (
            dict(zip(kinds, lefts, strict=True)),
            overflow,
            page.evaluate("getComputedStyle(document.body).backgroundColor"),
        )

    html = pages.run_page(sample_runs.rough())
    (left, overflow, background), requests = in_chromium(
        tmp_path, html, look, color_scheme=scheme, viewport={"width": 390, "height": 800}
    )
    assert left["silence"] <= left["output"] < left["failed"] < left["wait"] < left["warning"] < left["finale"]
    assert (overflow, background, requests) == (0, paper, [])


CUT_LABELS = """() => [...document.querySelectorAll(".axis b, .bar:not(.tool) b")].filter(label => {
    const own = label.getBoundingClientRect(), box = label.parentElement.getBoundingClientRect();
    return own.top < box.bottom - 3 && own.right > box.right + 0.5;
}).map(label => label.textContent)"""
OFF_SCREEN = "() => [...document.querySelectorAll('td')].filter(td => td.getBoundingClientRect().right > 390).length"


def test_on_a_phone_no_label_is_cut_and_no_column_is_off_screen(tmp_path):
    def look(page):
        return page.evaluate(CUT_LABELS), page.evaluate(OFF_SCREEN), page.locator("tr.whole").first.inner_text()

    html = pages.run_page(sample_runs.rough())
    (cut, off_screen, card), _ = in_chromium(tmp_path, html, look, viewport={"width": 390, "height": 800})
    assert (cut, off_screen) == ([], 0)
    assert all(text in card for text in ("9,400", "$0.0200", "anthropic/claude-sonnet-5", "req_011CV001x0"))


MORNINGS = {
    "waiting": ["Still at work", "Waiting until", "as of the checkpoint", "has not run on", "No answer yet"],
    "lost": ["Cut off", "src/tides.py", "has not run on", "tideover resume", "tideover undo"],
    "unchanged": ["Done.", "Changed nothing", "passed after", sample_runs.ANSWER, "Bash pytest -q"],
    "blocked": ["It needs you", "test_neap.py", "FAILED", "BLOCKED", '"your answer"', "+    return round(high - low"],
    "batch": ["3 of 5 tasks", "changed nothing", "needs_review", "not started", "merge --no-edit"],
}
CLIPPED = """() => [document.documentElement, ...document.querySelectorAll("pre, .command")]
    .filter(box => box.scrollWidth > box.clientWidth || (box.tagName == "PRE" && box.scrollHeight > box.clientHeight))
    .length"""
STOP_IS_RIGHT_OF_ITS_WORD = """pre => {
    const left = at => { const range = new Range(); range.setStart(pre.firstChild, at);
        range.setEnd(pre.firstChild, at + 1); return range.getBoundingClientRect().left; };
    return left(pre.textContent.length - 1) > left(pre.textContent.length - 2);
}"""


def test_on_a_phone_each_morning_reads_in_order_whole_and_without_the_proxy(tmp_path):
    def look(page):
        for name, expected in MORNINGS.items():
            page.set_content(pages.run_page(getattr(sample_runs, name)()))
            text = page.locator("main").inner_text()
            places = [text.index(part) for part in expected]
            assert (places, page.evaluate(CLIPPED)) == (sorted(places), 0), name
            assert ("proxy" in text, "Attempts" in text, "merge" in text) == (False, False, name == "batch")
        answer = "שלום\n" + "a long answer\n" * 200 + "x" * 500 + "\nDone."
        page.set_content(pages.run_page(sample_runs.night(answer=answer, exchanges=[])))
        return page.evaluate(CLIPPED), page.locator(".answer").evaluate(STOP_IS_RIGHT_OF_ITS_WORD)

    assert in_chromium(tmp_path, "", look, viewport={"width": 390, "height": 800}) == ((0, True), [])


def test_a_long_diff_is_cut_and_says_so():
    assert "only the start" not in pages.run_page(sample_runs.night())
    details = sample_runs.night(changes=[Change("big", "added", 10**6, 0)])
    details.diff = "diff --git a/big b/big\n@@ -0,0 +1,1000000 @@\n" + "+\n" * 10**6
    page = pages.run_page(details)
    assert ("only the start" in page, len(page) < 2**20) == (True, True)


def test_the_two_attempts_of_a_hedged_turn_have_a_row_each():
    details = sample_runs.hedged()
    [strip] = timeline.stretches(details, details.bookings)[0].strips
    rows = {bar.span.link: bar.row for bar in strip.lanes["Model"]}
    assert [link for link, row in rows.items() if row] == ["4-1"]
    assert sorted(bar.span.label for bar in strip.numbered_turns("wide")) == list("12345678")
    assert [bar.span.label for bar in strip.lanes["Retries"] if bar.span.link == "4-0"] == ["hung"]


def test_a_call_in_flight_is_not_drawn_as_output_since_it_may_have_hung():
    details = sample_runs.clean()
    hung = replace(details.bookings.pop(), open=True)
    [strip] = timeline.stretches(details, [*details.bookings, hung])[0].strips
    assert [bar.span.kind for bar in strip.lanes["Model"] if bar.span.link == hung.id] == ["open"]


def test_a_saved_page_of_a_running_run_says_when_it_was_made_and_does_not_refresh():
    details = sample_runs.clean()
    details.run.outcome = Outcome.RUNNING
    saved = pages.run_page(details)
    assert f"Saved {words.moment(details.as_of)}, while the run was still running" in saved
    assert ('"refresh"' in saved, '"refresh"' in pages.run_page(details, served=True)) == (False, True)


def test_300_turns_wrap_into_strips_and_lose_no_attempt():
    story = sample_runs.long()
    [stretch] = timeline.stretches(story, story.bookings)
    bars = [bar for strip in stretch.strips for lane in strip.lanes.values() for bar in lane]
    assert len(stretch.strips) > 3
    assert {bar.span.link for bar in bars} - {None} == {booking.id for booking in story.bookings}
    assert all(0 <= bar.left <= bar.left + bar.width <= 100.01 for bar in bars)
