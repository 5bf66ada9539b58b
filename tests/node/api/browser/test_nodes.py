import re

from playwright.sync_api import expect

from tdml.core import encode
from tdml.protocol.metadata import Hardware, Listing, Price
from tdml.protocol.terms import Role
from tests.contracts.world import ADDRESS, JOB

WORDS = ["Earned", "Pending", "Withdrawable", "Staked", "Slashed"]


def expect_money(page, *ethers):
    expect(page.locator(".figures dt")).to_have_text(WORDS)
    expect(page.locator(".figures .value")).to_have_text([f"{each} ETH" for each in ethers])


def test_an_owner_finds_its_nodes_and_sees_wages_go_from_pending_to_earned(page, running):
    world, t2 = running.world, ADDRESS["t2"]
    page.goto(running.url + "/#/nodes")
    expect(page.locator("th")).to_contain_text(WORDS)
    page.get_by_role("searchbox").fill(f" {t2[2:12].swapcase()} , {ADDRESS['s1'].upper()}")
    expect(page.locator("tbody tr")).to_have_count(2)
    world.judge(0.5)
    expect_money(page, 0, 0.1, 0, 2, 0)

    page.get_by_title(t2).click()
    expect_money(page, 0, 0.09, 0, 1, 0)
    world.client.cancel(JOB)
    expect_money(page, 0.09, 0, 0.09, 1, 0)
    world.t2.withdraw()
    expect_money(page, 0.09, 0, 0, 1, 0)


def test_a_node_shows_its_price(page, running):
    price = Price(per_petaflop=25 * 10**14, per_ether=11 * 10**17, min_wage=10**14)
    listing = Listing(bytes(32), Hardware("A100", 8 << 30, 4, 120.0), price=price)
    running.world.stranger.register(Role.TRAINER, encode(listing), 5)
    page.goto(running.url + "/#/nodes")
    row = page.get_by_role("row", name="A100")
    expect(row).to_contain_text("0.0025 ETH")
    row.get_by_title(ADDRESS["stranger"]).click()
    offer = re.compile("0.0025 ETH.*1.1 ETH.*0.0001 ETH")
    expect(page.get_by_role("region", name="Offer")).to_contain_text(offer)


def test_a_search_for_a_client_leads_to_its_jobs(page, api):
    page.goto(f"{api.url}/#/nodes?q={ADDRESS['client'].lower()}")
    expect(page.locator("main")).to_contain_text("No node matches")
    page.get_by_role("link", name="jobs", exact=True).click()
    expect(page.locator("a.job")).to_have_count(3)
    expect(page.get_by_role("searchbox")).to_have_value(ADDRESS["client"].lower())


def test_two_deployments_jobs_of_one_number_are_both_reached(page, upgraded):
    page.goto(upgraded.url)
    expect(page.locator("a.job .name")).to_have_text(["old", "new"])
    page.locator("a.job").last.click()
    expect(page.locator("h1")).to_have_text("new")
    page.goto(f"{upgraded.url}/#/nodes/{ADDRESS['t0']}")
    page.get_by_role("region", name="Rewards").get_by_role("link", name="#1").click()
    expect(page.locator("h1")).to_have_text("new")
