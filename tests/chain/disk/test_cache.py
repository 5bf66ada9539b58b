import contextlib
from pathlib import Path

import pytest

from benchmarks import rpc_calls
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.dev import fund
from tdml.chain.disk.cache import user_cache
from tdml.chain.disk.known_deployments import known_deployments, read_ledgers
from tdml.chain.ledger import Ledger
from tdml.chain.sender import Sender
from tdml.chain.upgrades import find_deployments, upgrade
from tdml.chain.watch import Watch
from tdml.core.units import ETHER
from tdml.protocol.terms import Role
from tests.chain.erc20 import deploy_token
from tests.chain.histories import state_of
from tests.chain.proxy import Proxy
from tests.contracts.world import WALLETS
from tests.storage.damage import DAMAGES

pytestmark = pytest.mark.usefixtures("short_memory")

OWNER = WALLETS["owner"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TDML_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def deployed(connection, version=2, stakes=1, **options):
    """Its owner has a stake of as many wei as there were blocks that staked."""
    fund(connection, OWNER.address, 10**20)
    sender = Sender(connection, OWNER)
    own = Contracts(connection, deploy(sender, version=version, **options), sender)
    for count in range(stakes):
        own.stake(1) if count else own.register(Role.TRAINER, b"", 1)
    return own


def from_scratch(contracts):
    ledger, connection = Ledger(contracts.deployment, contracts.currency), contracts.connection
    for log in connection.logs(contracts.addresses, 0, connection.head().number):
        ledger.apply(log)
    return ledger


def stake_in(ledger):
    return ledger.nodes[OWNER.address].stake


class Reader:
    """Each `read` is as by a new process."""

    def __init__(self, proxy, contracts):
        self._proxy, self._contracts = proxy, contracts
        proxy.faults["eth_getLogs"] = self._note

    def read(self):
        self._proxy.methods.clear()
        self.first_blocks = []
        *_, ledger = read_ledgers(Connection(self._proxy.url), self._contracts.address).values()
        self.calls = len(self._proxy.methods)
        return ledger

    def _note(self, params, forward):
        self.first_blocks += [int(each["fromBlock"], 16) for each in params if "fromBlock" in each]
        return forward()


@contextlib.contextmanager
def reading(contracts):
    with Proxy(contracts.connection.origin, websocket="closed") as proxy:
        reader = Reader(proxy, contracts)
        reader.read()
        yield reader


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_a_restart_takes_few_calls_however_long_the_history(anvil, version, monkeypatch):
    monkeypatch.setattr("tdml.chain.follower.BATCH_BLOCKS", 10)
    own = deployed(anvil, version)
    anvil.request("anvil_mine", [hex(150)])
    with reading(own) as reader:
        read = anvil.head().number
        own.stake(5)
        assert stake_in(reader.read()) == 6
        assert reader.calls <= 20 and all(block >= read for block in reader.first_blocks)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "blocks"), [("version 2", 15_000), ("version 1", 500), ("both versions", 500)]
)
def test_a_daemon_restarts_in_twenty_calls(tmp_path, kind, blocks):
    """On version 2, however long it was away. Version 1 has to read the blocks that it missed."""
    with rpc_calls.long_chain(blocks) as url:
        network = rpc_calls.Network(url, kind, tmp_path)
        with network.trainer(url, "--confirmations", "0"):
            pass
        rpc_calls.mine(url, blocks)
        assert network.restart_calls().total() <= 20


@pytest.mark.parametrize("depth", [pytest.param(1, marks=pytest.mark.exhaustive), 14])
def test_a_reorg_that_came_while_nobody_watched_undoes_only_its_blocks(anvil, depth):
    own = deployed(anvil, stakes=16)
    with reading(own) as reader:
        fork = anvil.head().number - depth
        anvil.request("anvil_reorg", [depth, []])
        Contracts(anvil, own.address, Sender(anvil, OWNER)).stake(100)
        ledger = reader.read()
    assert stake_in(ledger) == 116 - depth and state_of(ledger) == state_of(from_scratch(own))
    assert all(block >= fork for block in reader.first_blocks)


def test_a_running_watch_reads_no_log_from_before_a_fork(anvil, cache):
    own = deployed(anvil, stakes=4)
    with Proxy(anvil.origin) as proxy, Watch(Connection(proxy.url), own, 0, cache) as watch:
        reader, fork = Reader(proxy, own), anvil.head().number - 1
        reader.first_blocks, before = [], watch.ledger
        anvil.request("anvil_reorg", [1, []])
        assert watch.wait(lambda: stake_in(watch.ledger) == 3, timeout=20)
    assert stake_in(before) == 4, "nodes tell a reorg by the ledger's being another object"
    assert all(block >= fork for block in reader.first_blocks)
    assert stake_in(Watch(anvil, own, 0, cache).ledger) == 3


def test_a_file_that_is_ahead_of_what_is_confirmed_is_not_believed(anvil, cache):
    own = deployed(anvil, stakes=3)
    before = anvil.request("evm_snapshot")
    own.stake(10)
    assert stake_in(Watch(anvil, own, 0, cache).read()) == 13
    assert stake_in(Watch(anvil, own, 2, cache).read()) == 2
    assert stake_in(Watch(anvil, own, 0, cache).read()) == 13
    anvil.request("evm_revert", [before])
    assert stake_in(Watch(anvil, own, 0, cache).read()) == 3


@pytest.mark.parametrize("blocks_later", [0, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_another_chain_at_the_same_address_takes_the_files_over(anvil, cache, blocks_later):
    empty = anvil.request("evm_snapshot")
    first = deployed(anvil, stakes=5, min_timeout=7)
    with reading(first) as reader:
        files = sorted(cache.iterdir())
        anvil.request("evm_revert", [empty])
        anvil.request("evm_increaseTime", [100])
        second = deployed(anvil, stakes=2, min_timeout=9)
        anvil.request("anvil_mine", [hex(blocks_later)])
        assert second.address == first.address and stake_in(reader.read()) == 2
    assert known_deployments(anvil, first.address, cache)[0].min_timeout == 9
    assert sorted(cache.iterdir()) == files


def test_remembered_contracts_are_those_that_the_chain_gives(anvil, cache):
    def attributes(contracts):
        names = {name for name in dir(contracts) if not name.startswith("_")}
        found = {name: getattr(contracts, name) for name in names - {"first_block_hash"}}
        return type(contracts), {name: each for name, each in found.items() if not callable(each)}

    old = deployed(anvil, 1, stakes=0)
    in_token = deployed(anvil, stakes=0, token=deploy_token(Sender(anvil, OWNER)))
    assert len(read_ledgers(anvil, old.address)) == 1
    new = upgrade(Contracts(anvil, old.address, Sender(anvil, OWNER)))
    for given in (old, new, in_token):
        read_ledgers(anvil, given.address)
        calls = anvil.calls
        known = known_deployments(anvil, given.address, cache)
        assert anvil.calls == calls + 1
        found = find_deployments(anvil, given.address)
        assert list(map(attributes, known)) == list(map(attributes, found))
        assert (known[0].currency is ETHER) == (given is not in_token)


@pytest.mark.exhaustive
def test_no_damage_to_the_cache_changes_an_answer(anvil, cache):
    with reading(deployed(anvil, stakes=2)) as reader:
        for damage in DAMAGES.values():
            for path in list(cache.iterdir()):
                damage(path)
            assert stake_in(reader.read()) == 2


def test_a_folder_that_cannot_be_made_means_memory(anvil, cache, caplog):
    cache.write_bytes(b"")
    with reading(deployed(anvil)) as reader:
        assert stake_in(reader.read()) == 1
    assert "not kept on disk" in caplog.text and str(cache) in caplog.text


def test_a_watch_goes_on_while_the_disk_is_full_and_says_so_once(anvil, cache, caplog, monkeypatch):
    monkeypatch.setattr("tdml.chain.disk.cache._SAVE_SECONDS", 0)
    own = deployed(anvil)
    with Watch(anvil, own, 0, cache) as watch:
        history = watch._history
        with history._lock:
            history.store._database.execute("PRAGMA max_page_count = 1")
        for _ in range(6):
            watch.catch_up(own.register(Role.TRAINER, bytes(2000), 1).block)
        assert stake_in(watch.ledger) == 7
        with history._lock:
            history.store._database.execute("PRAGMA max_page_count = 1000000")
    assert caplog.text.count("disk is full") == 1
    assert stake_in(Watch(anvil, own, 0, cache).ledger) == 7


def test_the_cache_is_the_users_own_and_holds_nothing_of_the_dev_chain(dev, anvil, monkeypatch):
    monkeypatch.setenv("TDML_CACHE_DIR", " ")
    assert user_cache(anvil) is None
    monkeypatch.setenv("TDML_CACHE_DIR", "~/kept")
    assert user_cache(dev) == Path.home() / "kept"
    monkeypatch.delenv("TDML_CACHE_DIR")
    assert user_cache(dev) is None and "tdml" in user_cache(anvil).parts
