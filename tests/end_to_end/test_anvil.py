"""The whole product on an independent Ethereum node, started the way an operator starts it."""

import contextlib

import pytest
import urllib3

from tdml.chain.connection import Connection
from tdml.chain.dev import dev_wallet, fund
from tdml.chain.upgrades import find_deployments
from tdml_client import Client
from tests.chain.anvil import running_anvil
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import assert_books_balance
from tests.node.commands import PATIENCE_SECONDS, URL, Command

pytestmark = pytest.mark.slow

AMOUNTS = ("stake", "locked", "balance")


@pytest.mark.exhaustive
def test_a_job_runs_on_anvil_and_the_api_follows_a_reorg_to_the_wei(tmp_path):
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(running_anvil())

        def start(name, *arguments):
            variables = {"TDML_RPC_URL": url, "TDML_THREADS": "1", "TDML_DEVICE": "cpu"}
            return stack.enter_context(Command(tmp_path / name, *arguments, **variables))

        chain = Connection(url)
        first = start("owner", "deploy", "--json").answer()["contract"]
        _, contracts = find_deployments(chain, first)
        chain.request("evm_setIntervalMining", [1])
        cheat = start("cheat", "trainer", "--adversary", "sign-flip")
        services = [cheat, start("validator", "validator"), start("server", "server")]
        services.append(trainer := start("trainer", "trainer"))  # the cheat is cheaper
        services.append(start("api", "api", "--api-port", 0))
        job = small_job(pipelines=1, rounds=1, audit_rate=1, budget=10**18 + 7)
        for node in services[:4]:
            node.address()
        api = services[4].says(URL)

        fund(chain, dev_wallet(1).address, 10 * 10**18)
        client = stack.enter_context(Client(url, first, dev_wallet(1)))
        result = client.submit(job).wait(PATIENCE_SECONDS)
        assert_books_balance(result)
        assert result.rounds[-1].verdicts[trainer.address()] == "accepted"
        assert result.slashed == {cheat.address(): contracts.read("terms", 1)["bond"]}

        wage = result.payouts[trainer.address()]
        start("wallet", "account", "withdraw", "--json", *home(tmp_path)).answer()
        assert contracts.funds(trainer.address()).balance == 0
        assert_api_equals_contracts(api, contracts, client.address)

        # The new branch lacks the last close, which settled the job, and the withdrawals.
        settlement = get(api, "/v1/jobs/1")["settled"]
        chain.request("evm_setIntervalMining", [0])
        chain.request("anvil_reorg", [chain.head().number - settlement["block"] + 1, []])
        assert contracts.read("summary", 1)["status"] != "settled"
        assert contracts.funds(trainer.address()).locked > 0
        assert_api_equals_contracts(api, contracts, client.address)

        # The validator may have let the updates go, and would wait out the round for them.
        chain.request("evm_increaseTime", [int(job.round_timeout)])
        chain.request("evm_setIntervalMining", [1])
        eventually(lambda: contracts.read("summary", 1)["status"] == "settled", PATIENCE_SECONDS)
        assert contracts.funds(trainer.address()).balance == wage > 0
        assert_api_equals_contracts(api, contracts, client.address)
        assert get(api, "/v1/jobs/1")["settled"]["block"] > settlement["block"]

        shown = start("wallet", "account", "--json", *home(tmp_path)).answer()
        assert (shown["earned"], shown["pending"]) == (str(wage), "0")
        for service in services:
            service.process.terminate()
        assert [service.process.wait(PATIENCE_SECONDS) for service in services] == [0] * 5


def home(tmp_path):
    return "--home", tmp_path / "trainer/tdml/chain-31337/trainer"


def get(api, path):
    return urllib3.request("GET", api + path).json()


def assert_api_equals_contracts(api, contracts, client):
    expected = from_contracts(contracts, client)
    with contextlib.suppress(AssertionError):  # so that a failure shows the figures that differ
        eventually(lambda: from_api(api) == expected, 60)
    assert from_api(api) == expected


def from_contracts(contracts, client):
    summary, chain = contracts.read("summary", 1), contracts.connection
    members = {contracts.read("terms", 1)["validator"], *summary["members"]}
    both = find_deployments(chain, contracts.address)
    funds = {a: tuple(map(sum, zip(*(c.funds(a) for c in both), strict=True))) for a in members}
    escrow, burnt = contracts.funds(contracts.address).balance, contracts.read("burnt")
    owed = sum(balance for *_, balance in funds.values()) + contracts.funds(client).balance
    return {
        "funds": funds,
        "status": summary["status"],
        "job": (summary["budget"], summary["reserve"], summary["rounds_done"]),
        "earned": {
            a: won for a in summary["members"] if (won := contracts.read("party", 1, a)["earned"])
        },
        "staked": sum(chain.balance(each.registry) for each in both) - owed - escrow - burnt,
        "escrow": escrow,
        "burnt": burnt,
    }


def from_api(api):
    job, totals = get(api, "/v1/jobs/1"), get(api, "/v1/overview")
    nodes, rewards = get(api, "/v1/nodes")["items"], get(api, "/v1/rewards")["items"]
    return {
        "funds": {node["address"]: tuple(int(node[name]) for name in AMOUNTS) for node in nodes},
        "status": job["status"],
        "job": (int(job["budget"]), int(job["reserve"]), job["rounds_done"]),
        "earned": {
            x["address"]: int(x["earned"])
            for x in rewards
            if x["role"] != "validator" and int(x["earned"])
        },
        **{name: int(totals[name]) for name in ("staked", "escrow", "burnt")},
    }
