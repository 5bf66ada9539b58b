from playwright.sync_api import expect

from tests.contracts.world import ADDRESS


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
