"""A page says "Live" only while it is."""

import signal
import threading
import time

import pytest
from playwright.sync_api import expect

from tests.chain.anvil import running_anvil
from tests.chain.proxy import Proxy
from tests.contracts.world import JOB
from tests.node.api.live import Api, LiveWorld


@pytest.fixture
def health(page):
    return page.locator("#health").get_by_role("status")


@pytest.mark.slow
def test_a_paused_api_shows_as_disconnected_within_20_seconds_and_recovers(page, health, running):
    page.goto(running.url + "/#/ledger")
    expect(health).to_have_text("Live")
    expect(page.locator("h1")).to_have_text("Ledger")
    running.process.send_signal(signal.SIGSTOP)
    try:
        expect(health).to_have_text("Disconnected", timeout=20_000)
        expect(page.get_by_role("alert")).to_contain_text("Cannot reach the API")
        running.world.validator.announce(JOB, "during the pause")
    finally:
        running.process.send_signal(signal.SIGCONT)
    expect(page.locator("main")).to_contain_text("during the pause")
    expect(health).to_have_text("Live")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_page_whose_own_requests_fail_is_not_live(page, health, running):
    page.goto(running.url + "/#/ledger")
    expect(page.locator("h1")).to_have_text("Ledger")
    page.route("**/v1/ledger?*", lambda route: route.fulfill(status=502, body="Bad gateway"))
    running.world.validator.announce(JOB, "behind a bad gateway")
    expect(health).to_have_text("Not updating")
    page.unroute("**/v1/ledger?*")
    expect(page.locator("main")).to_contain_text("behind a bad gateway")
    expect(health).to_have_text("Live")


def hang(proxy, world, mended):
    proxy.faults["*"] = lambda _, forward: mended.wait(60) and forward()


def lag(proxy, world, mended):
    earlier = hex(world.connection.head().number - 3)
    old = {"result": world.connection.request("eth_getBlockByNumber", [earlier, False])}
    proxy.faults["eth_getBlockByNumber"] = lambda params, forward: (
        old if params[0] == "latest" else forward()
    )


def lose_logs(proxy, world, mended):
    proxy.faults["eth_getLogs"] = lambda *_: {"result": []}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "cause"), [(hang, "does not answer"), (lag, "lags"), (lose_logs, "logs")]
)
def test_a_page_is_not_live_while_the_rpc_node_fails_it(
    page, health, running, tmp_path, fault, cause
):
    world, mended = running.world, threading.Event()
    with (
        Proxy(world.rpc_url, websocket="closed") as proxy,
        Api(world, tmp_path, rpc_url=proxy.url) as api,
    ):
        page.goto(api.synced().url + "/#/ledger")
        expect(health).to_have_text("Live")
        fault(proxy, world, mended)
        world.judge(0.3125)
        expect(health).to_have_text("Stalled")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        assert api.http.get("/healthz").status_code == 503
        proxy.faults.clear()
        mended.set()
        expect(page.locator("main")).to_contain_text("closed at loss 0.3125")
        expect(health).to_have_text("Live")


@pytest.mark.exhaustive
def test_a_page_is_not_live_while_a_real_chains_newest_block_is_old(page, health, tmp_path):
    past = ["--timestamp", str(int(time.time()) - 600)]
    with running_anvil("--accounts", "1", *past) as url, Proxy(url, websocket="closed") as proxy:
        world = LiveWorld(url)
        proxy.faults["eth_chainId"] = lambda *_: {"result": hex(11155111)}
        with Api(world, tmp_path, rpc_url=proxy.url) as api:
            page.goto(api.url)
            expect(health).to_have_text("No new blocks")
            expect(page.get_by_role("alert")).to_contain_text("10 min old")
            world.connection.request("evm_mine", [int(time.time())])
            expect(health).to_have_text("Live")
