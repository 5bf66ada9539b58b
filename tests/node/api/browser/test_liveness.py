from playwright.sync_api import expect

from tdml.protocol.reasons import Reason
from tests.chain.devchain import DevChain
from tests.node.api.live import Api, LiveWorld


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
