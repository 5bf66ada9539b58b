import pytest
from playwright.sync_api import expect

from tdml.protocol.reasons import Reason
from tests.contracts.world import ADDRESS


def test_what_a_reorg_removes_vanishes_without_a_reload(page, running):
    world = running.world
    for path, words in {
        "/#/jobs/1": "0.3125",
        "/#/ledger": "closed at loss 0.3125",
        f"/#/nodes/{ADDRESS['t2']}": "Pending0.09 ETH",
    }.items():
        page.goto(running.url + path)
        world.judge(0.3125, t1=Reason.REPLAY_MISMATCH)
        expect(page.locator("main")).to_contain_text(words)
        world.connection.request("anvil_reorg", [1, []])
        expect(page.locator("main")).not_to_contain_text(words)
        expect(page.locator("#health")).to_contain_text("Live")
        world.turn_to(world.reader.address)


@pytest.mark.exhaustive
def test_a_page_that_began_at_a_dropped_entry_says_so_and_leads_on(page, running):
    running.world.judge(0.5)
    cursor = running.synced().get("/v1/ledger", limit=1)["next_cursor"]
    page.goto(f"{running.url}/#/ledger?kind=Committed&cursor={cursor}")
    expect(page.locator("td.kind")).to_have_count(3)
    running.world.connection.request("anvil_reorg", [1, []])
    page.get_by_role("link", name="Newest entries").click()
    expect(page).to_have_url(f"{running.url}/#/ledger?kind=Committed")
    expect(page.locator("td.kind")).to_have_count(3)
