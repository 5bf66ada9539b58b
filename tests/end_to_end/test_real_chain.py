"""A whole job where money is real: slow blocks, reorgs, and a provider that cannot be relied on."""

import contextlib
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.sender import Sender
from tdml.chain.timing.pacing import confirmations_for
from tdml.chain.watch import Watch
from tdml.core import TdmlError
from tdml.crypto.keys import save_keystore
from tdml_client import Client, Job, verify
from tests.chain.anvil import running_anvil
from tests.chain.counter import new_wallet
from tests.chain.hostile_provider import HostileProvider
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.node.commands import Command

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

CHAIN_ID = 84_532
PASSWORD = "correct horse"
DAEMONS = {"validator": "validator", "server": "server", "first": "trainer", "second": "trainer"}
FAULTS = {
    *("rate limit", "log range"),
    *("request dropped", "answer dropped", "transaction's answer dropped"),
}


class Reorg(NamedTuple):
    """It drops the next such event: at once, or if `deep` after everyone has acted on it."""

    event: str
    deep: bool


REORGS = (
    Reorg("JobPosted", deep=False),
    Reorg("Staffed", deep=False),
    Reorg("RoundOpened", deep=True),
    Reorg("Committed", deep=False),
    Reorg("RoundClosed", deep=True),
    Reorg("RoundOpened", deep=False),
    Reorg("Committed", deep=True),
    Reorg("RoundClosed", deep=False),
)


def the_job():
    """Its deadlines are the defaults."""
    return small_job(pipelines=1, stages=2, audit_rate=1, round_timeout=Job.round_timeout)


class RealChain:
    """anvil under another chain's id, with contracts and daemons set up as an operator would."""

    def __init__(self, stack, folder, block_seconds):
        self._stack, self._folder, self.block_seconds = stack, folder, block_seconds
        self.confirmations = confirmations_for(block_seconds)
        began = int(time.time()) - 100 * block_seconds
        options = "--chain-id", str(CHAIN_ID), "--timestamp", str(began), "--accounts", "1"
        self.url = stack.enter_context(running_anvil(*options))
        self.connection = Connection(self.url)
        self.wallets, self.providers, self.daemons = {}, {}, {}
        for name in ("owner", "client", "rival", *DAEMONS):
            self.wallets[name] = wallet = new_wallet()
            if name != "rival":
                save_keystore(self.keystore(name), wallet, PASSWORD)
            self.connection.request("anvil_setBalance", [wallet.address, hex(100 * 10**18)])
        self._deploy()

    def keystore(self, name):
        return self._folder / name / "home/keystore.json"

    def provider(self, name):
        """Each process has a key of its own, and so a rate limit."""
        provider = HostileProvider(self.url, seed=len(self.providers))
        self.providers[name] = self._stack.enter_context(provider)
        return provider

    def start_daemons(self):
        for name, role in DAEMONS.items():
            options = ["--home", self.keystore(name).parent, "--stake", "50 ether"]
            options += ["--bind", "127.0.0.1:0"] * (role != "trainer")
            options += ["--workers", "1"] * (role == "validator")
            url = self.provider(name).url
            self.daemons[name] = self._command(name, url, role, *options)
        self.until(lambda: all(" is ready" in each.log for each in self.daemons.values()))

    def prune(self):
        """All logs so far. A real node keeps hours of them, so the daemons get to read them."""
        last = self.events()[-1][1].block
        self.until(lambda: all(self.providers[name].has_read(last) for name in self.daemons))
        for provider in self.providers.values():
            provider.first_kept_block = last + 1
        return last + 1

    def events(self, first_block=0):
        contracts, head = self.contracts, self.connection.head().number
        logs = self.connection.logs(contracts.addresses, min(first_block, head), head)
        return [(type(contracts.deployment.decode_event(log)).__name__, log) for log in logs]

    def reorganise(self, reorg, first_block, running):
        """Returns the transaction that it dropped, and the first block of the new branch."""

        def find():
            assert not running.done(), running.result()
            return next((log for name, log in self.events(first_block) if name == reorg.event), 0)

        log = self.until(find)
        last_block = log.block + (self.confirmations + 2 if reorg.deep else 0)
        self.until(lambda: self.connection.head().number >= last_block)
        sent = self.connection.request("eth_getTransactionByHash", [log.transaction])
        depth = self.connection.head().number - log.block + 1
        self.connection.request("anvil_reorg", [depth, []])
        self._set_clock()
        assert (depth > self.confirmations) == reorg.deep
        assert self.connection.request("eth_getTransactionReceipt", [log.transaction]) is None
        print(f"{time.strftime('%X')}: {depth} block(s) from {log.block} dropped, for {reorg}")
        return sent, log.block

    def until(self, condition):
        give_up = time.monotonic() + 300 + 50 * self.block_seconds
        while not (value := condition()):
            assert time.monotonic() < give_up, "the condition never held"
            assert all(each.process.poll() is None for each in self.daemons.values())
            time.sleep(0.25)
        return value

    def _deploy(self):
        """With a block for each transaction, to save time. Then blocks come by the clock."""
        key = "--keystore", self.keystore("owner")
        self.contracts = None
        options = *key, "--block-time", self.block_seconds, "--json"
        address = self._command("owner", self.url, "deploy", *options).answer()["contract"]
        self.contracts = Contracts(self.connection, address)
        validator = self.wallets["validator"].address
        self._command("owner", self.url, "account", "admit", validator, *key, "--json").answer()
        behind_seconds = int(time.time()) - self.connection.head().timestamp
        blocks = behind_seconds // self.block_seconds
        self.connection.request("anvil_mine", [hex(blocks), hex(self.block_seconds)])
        self._set_clock()
        self.connection.request("evm_setIntervalMining", [self.block_seconds])

    def _set_clock(self):
        """anvil's falls behind in a reorg, as a real chain's does not."""
        self.connection.request("evm_setTime", [int(time.time())])

    def _command(self, name, url, *arguments):
        variables = {"TDML_RPC_URL": url, "TDML_PASSWORD": PASSWORD, "TDML_CACHE_DIR": ""}
        variables |= {"TDML_THREADS": "1", "TDML_DEVICE": "cpu"}
        variables |= {"TDML_CONTRACT": self.contracts.address} if self.contracts else {}
        return self._stack.enter_context(Command(self._folder / name, *arguments, **variables))


@pytest.fixture(scope="module")
def calm_digest():
    with QuickNetwork(servers=1, trainers=2) as network, network.client() as client:
        return client.submit(the_job()).wait().digest


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("block_seconds", [2, 12])
def test_a_job_completes_behind_a_hostile_provider_while_the_chain_reorganises(
    tmp_path, calm_digest, block_seconds
):
    def train():
        run = client.submit(the_job())
        result = run.wait()
        run.fetch(tmp_path / "model")
        return run, result

    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        chain = RealChain(stack, tmp_path, block_seconds)
        chain.start_daemons()
        provider, address = chain.provider("client"), chain.contracts.address
        first_block = chain.prune()
        assert_no_registration_is_left(provider, chain.contracts)
        client = Client(provider.url, address, chain.keystore("client"), password=PASSWORD)
        stack.enter_context(client)
        running = threads.submit(train)
        for reorg in REORGS:
            sent, first_block = chain.reorganise(reorg, first_block, running)
            if reorg.event == "JobPosted":  # someone else's takes its number
                rival = Sender(chain.connection, chain.wallets["rival"])
                rival.send(address, bytes.fromhex(sent["input"][2:]), int(sent["value"], 16))
        run, result = running.result(300 + 50 * block_seconds)

        assert (run.id, result.status, result.digest) == (2, "completed", calm_digest)
        assert_books_balance(result)
        assert_everyone_was_paid(chain, run.id)
        happened = sum((each.happened for each in chain.providers.values()), Counter())
        print(json.dumps(happened), {n: len(each.methods) for n, each in chain.providers.items()})
        assert happened.keys() >= FAULTS
        for daemon in chain.daemons.values():
            assert daemon.log.count("The chain reorganised") >= 1

        found = verify(tmp_path / "model", provider.url, address)
        assert (found.ok, found.problems, found.model) == (True, (), calm_digest)
        provider.first_kept_block = chain.connection.head().number
        with pytest.raises(TdmlError, match="prune"):
            verify(tmp_path / "model", provider.url, address)


def assert_no_registration_is_left(provider, contracts):
    def logs(url):
        last = provider.first_kept_block - 1
        return Connection(url).logs(contracts.addresses, contracts.first_block, last)

    assert len(logs(contracts.connection.url)) > len(DAEMONS) and not logs(provider.url)
    del provider.happened["log range"]  # which the product must meet by itself


def assert_everyone_was_paid(chain, number):
    """By a node that has all the logs. No attempt was lost, so each seat has every round's wage."""
    ledger = Watch(chain.connection, chain.contracts, confirmations=0).read()
    job, nodes = ledger.jobs[number], {chain.wallets[name].address for name in DAEMONS}
    assert [(each.round, each.attempt) for each in job.history] == [(1, 1), (2, 1)]
    for attempt in job.history:
        assert attempt.outcome.verdicts == dict.fromkeys(nodes - {job.validator}, "accepted")
    assert not (job.slashed or job.dismissals or job.fees_forfeited or ledger.burnt)
    assert job.payouts == job.earned and job.payouts.keys() == nodes
    for node in nodes:
        assert chain.contracts.funds(node)[::2] == (50 * 10**18, job.payouts[node])
        assert job.payouts[node] > 0
    assert ledger.jobs[1].refund == ledger.jobs[1].budget  # the rival uploaded nothing
