import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.chain.anvil import running_anvil
from tests.node.api.live import Api, LiveWorld

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which must not outlast these tests."""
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


@pytest.fixture(scope="session")
def _api_on_anvil(tmp_path_factory):
    with running_anvil("--accounts", "1") as url:
        world = LiveWorld(url)
        world.start_job(rounds=100)
        with Api(world, tmp_path_factory.mktemp("api")) as api:
            yield api


@pytest.fixture
def running(_api_on_anvil):
    """An API whose `world` has round 1 of job 1 sealed. What a test adds to the chain is undone."""
    api, world = _api_on_anvil, _api_on_anvil.world
    snapshot = world.connection.request("evm_snapshot")
    yield api.synced()
    head = world.connection.head().number
    world.connection.request("evm_revert", [snapshot])
    # A chain that is only shorter looks like a node that lags.
    world.connection.request("anvil_mine", [head + 1 - world.connection.head().number])
    world.turn_to(world.reader.address)
