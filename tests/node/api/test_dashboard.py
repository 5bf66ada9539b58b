import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tdml.protocol.reasons import Reason
from tests.chain.devchain import DevChain
from tests.contracts.world import ADDRESS
from tests.node.api.live import MARKUP, WAITING, Api, LiveWorld

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]
PAGES = {
    "/#/jobs/1": MARKUP,
    "/#/jobs/2": "waits",
    "/#/jobs/3": "Job 3",
    "/#/nodes": "Nodes",
    f"/#/nodes/{ADDRESS['t1'].lower()}": "Trainer",
    "/#/rewards": "Rewards",
    "/#/ledger": "Ledger",
}

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """No test may end with a script error or a breach of the content security policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
    yield page
    page.close()
    assert faults == []


def test_every_page_fits_a_phone_keeps_markup_as_text_and_calls_no_other_host(page, api):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.set_viewport_size({"width": 360, "height": 740})
    assert "default-src 'none'" in page.goto(api.url).headers["content-security-policy"]
    for path, title in PAGES.items():
        page.goto(api.url + path)
        expect(page.locator("h1").last).to_contain_text(title)
        assert page.locator("main img, main b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert not any(word in page.inner_text("main") for word in ("undefined", "NaN", "[object"))
    assert all(url.startswith(api.url) for url in urls)


def test_a_job_shows_its_verdicts_by_shape_and_traces_them_to_a_transaction(page, api):
    page.goto(api.url + "/#/jobs/1")
    inspector = page.locator(".inspector")
    expect(inspector).to_contain_text("Fraud: signed two commitments")
    expect(page.locator(".grid")).to_contain_text("Round 1: exact replay contradicts its trace")
    shapes = page.locator(".grid path").evaluate_all("all => all.map(p => p.getAttribute('d'))")
    assert len(set(shapes)) == 6, "five verdicts, and a commitment that was never judged"
    assert page.locator(".chart circle").count() == 2
    notices = page.get_by_role("region", name="Notices")
    expect(notices).to_contain_text("lost its seat: Silent. " + MARKUP)
    expect(notices).to_contain_text("Appeal 1 restored")

    page.locator(".grid button.disputed").first.click()
    expect(inspector).to_contain_text("challenged on 2 segments: answered")
    page.keyboard.press("ArrowUp")
    expect(inspector).to_contain_text("pipeline 0 server, round 1")
    inspector.get_by_role("link", name="Accepted").click()
    closed = api.get("/v1/jobs/1/rounds")["items"][0]["closed"]["transaction"]
    expect(page.locator("main")).to_contain_text(closed)
    expect(page.locator("main")).to_contain_text("Round 1 closed at loss 0.7500")

    page.goto(api.url + "/#/jobs/2")
    expect(page.locator(".callout")).to_contain_text(WAITING)
    page.goto(api.url + "/#/jobs/9")
    expect(page.locator("main")).to_contain_text("There is no job 9")


def kinds_in_words(page, api):
    page.goto(api.url + "/#/ledger")
    kinds = set()
    while True:
        first = page.locator("td.minor").first.inner_text()
        kinds |= set(page.locator("td.kind").all_inner_texts())
        assert "undefined" not in page.inner_text("main")
        if not (older := page.get_by_role("link", name="Older")).count():
            return kinds
        older.click()
        expect(page.locator("td.minor").first).not_to_have_text(first)


def test_the_ledger_has_words_for_every_event_and_can_be_searched(page, api, upgraded, late):
    kinds = kinds_in_words(page, late) | kinds_in_words(page, upgraded) | kinds_in_words(page, api)
    assert kinds == set(api.get("/v1/overview")["events"])

    page.get_by_role("searchbox").fill(f" {ADDRESS['p0'].lower()} ")
    page.keyboard.press("Enter")
    named = api.every("/v1/ledger", address=ADDRESS["p0"])
    expect(page.locator("td.kind")).to_have_text([entry["kind"] for entry in named])


def test_the_dashboard_goes_from_empty_to_live_and_rides_out_a_restart(page, tmp_path):
    with DevChain(tmp_path / "chain") as chain:
        world = LiveWorld(chain.url)
        with Api(world, tmp_path / "api") as api:
            page.goto(api.url)
            expect(page.locator("h1")).to_have_text("No jobs yet")
            world.start_job()
            expect(page.locator(".badge")).to_have_text("judging")

            api.kill()
            expect(page.get_by_role("alert")).to_contain_text("Cannot reach the API")
            expect(page.locator("h1")).to_have_text("digits")
            world.judge(1.7e308, t1=Reason.REPLAY_MISMATCH)
            api.start()
            expect(page.locator(".figures")).to_contain_text("To be slashed0.1 ETH")
            expect(page.get_by_role("alert")).to_be_hidden()
            assert "NaN" not in page.inner_html(".chart")

            chain.kill()
            expect(page.get_by_role("alert")).to_contain_text("Cannot reach the chain")
