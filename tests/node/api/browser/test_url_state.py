"""Search, filters and paging live in the URL, and the keyboard alone can work them."""

import pytest
from playwright.sync_api import expect

from tests.contracts.world import ADDRESS

FOCUSED = """() => {
  const { outlineStyle, outlineWidth } = getComputedStyle(document.activeElement);
  return outlineStyle !== "none" && parseFloat(outlineWidth) >= 2;
}"""


def tab_to(page, target, key="Tab"):
    """Each stop on the way must show that it has the focus."""
    for _ in range(40):
        page.keyboard.press(key)
        assert page.evaluate(FOCUSED)
        if target.evaluate("target => target === document.activeElement"):
            return
    pytest.fail("The keyboard does not reach it.")


def expect_ledger(page, api, text="", **filters):
    entries = api.get("/v1/ledger", limit=50, **filters)["items"]
    expect(page.locator("td.kind")).to_have_text([entry["kind"] for entry in entries])
    expect(page.get_by_role("searchbox")).to_have_value(text)
    expect(page.get_by_role("combobox", name="Event")).to_have_value(filters.get("kind", ""))


def test_back_forward_and_reload_give_the_same_ledger(page, api):
    address, cursor = ADDRESS["t2"], api.get("/v1/ledger", limit=50)["next_cursor"]
    text = address[:12].lower()
    steps = [{}, {"cursor": cursor}, {"text": text, "address": address}]
    steps.append(steps[-1] | {"kind": "Committed"})
    page.goto(api.url + "/#/ledger")
    page.get_by_role("link", name="Older").click()
    expect_ledger(page, api, **steps[1])
    page.get_by_role("searchbox").press_sequentially(text[:8])
    page.wait_for_url(f"**?q={text[:8]}")
    page.get_by_role("searchbox").press_sequentially(text[8:] + "\n")
    expect_ledger(page, api, **steps[2])
    page.get_by_role("combobox", name="Event").select_option("Committed")
    expect_ledger(page, api, **steps[3])

    for step in reversed(steps[:-1]):
        page.go_back()
        expect_ledger(page, api, **step)
    page.wait_for_function("() => scrollY > 500")  # where "Older" was clicked
    for step in steps[1:]:
        page.go_forward()
        expect_ledger(page, api, **step)
    page.reload()
    expect_ledger(page, api, **steps[-1])


def test_the_keyboard_alone_searches_filters_and_opens_a_node(page, api):
    page.goto(api.url + "/#/ledger")
    tab_to(page, page.get_by_role("combobox", name="Event"))
    page.keyboard.press("ArrowDown")
    expect_ledger(page, api, kind="Admitted")
    page.keyboard.press("ArrowDown")
    expect_ledger(page, api, kind="Announced")

    tab_to(page, page.get_by_role("link", name="Nodes"), "Shift+Tab")
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("link", name="server", exact=True))
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(3)
    tab_to(page, page.get_by_role("searchbox"), "Shift+Tab")
    page.keyboard.type(ADDRESS["s1"][-8:] + "\n")
    expect(page.locator("tbody tr")).to_have_count(1)
    tab_to(page, page.get_by_title(ADDRESS["s1"]))
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("Server")
    expect(page.locator("main")).to_be_focused()
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value(ADDRESS["s1"][-8:])
    expect(page.locator(".choices [aria-current]")).to_have_text("server")


def test_the_list_of_jobs_keeps_its_page_and_search_while_one_is_opened(page, running):
    for _ in range(13):
        running.world.post()
    names = page.locator("a.job .name")
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(running.synced().url)
    page.get_by_role("link", name="Older").click()
    expect(names).to_have_text(["Job 2", "digits"])
    page.locator("a.job").last.press("Enter")
    expect(page.locator("h1")).to_have_text("digits")
    expect(page.locator("a.job").last).to_be_focused()
    page.reload()
    expect(names).to_have_text(["Job 2", "digits"])

    page.get_by_role("searchbox").fill("#7")
    expect(page.locator("h1")).to_have_text("Job 7")
    page.get_by_role("combobox", name="Status").select_option("settled")
    expect(page.locator("h1")).to_have_text("No job matches")
    page.go_back()
    expect(names).to_have_text(["Job 7"])
