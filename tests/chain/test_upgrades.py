from dataclasses import replace
from types import SimpleNamespace

import pytest

from tdml.chain import upgrades
from tdml.chain.connection import ChainError, Connection
from tdml.chain.contracts import DEPLOYMENTS, Contracts, choose_parameters, deploy, floor_seconds
from tdml.chain.creation import Creation, create
from tdml.chain.job_lookup import find_job
from tdml.chain.refusals import ContractError
from tdml.chain.sender import Sender
from tdml.chain.upgrades import announce, find_deployments, find_successor, read_ledger, upgrade
from tdml.core import TdmlError
from tests.chain.counter import rich_wallet
from tests.chain.erc20 import deploy_token
from tests.chain.proxy import Proxy
from tests.wallets import seeded_wallet


@pytest.fixture
def old(dev):
    sender = Sender(dev, rich_wallet(dev))
    return Contracts(dev, deploy(sender, version=1), sender)


def addresses(connection, address):
    return [each.address for each in find_deployments(connection, address)]


def sent_by(sender):
    return int(sender.connection.request("eth_getTransactionCount", [sender.address, "latest"]), 16)


def test_either_address_finds_both_and_the_validators_stay_admitted(old, dev, dev_url):
    old.admit(validator := seeded_wallet().address)
    assert addresses(dev, old.address) == [old.address]
    stranger = Contracts(dev, old.address, Sender(dev, rich_wallet(dev)))
    with pytest.raises(ChainError, match=f"Only the owner .* {old.sender.address}"):
        upgrade(stranger)

    new = upgrade(old, min_timeout=300, panel_bond=7)
    assert (new.version, new.previous, new.min_timeout, new.panel_bond) == (2, old.address, 300, 7)
    assert read_ledger(new).admitted == {validator}
    assert addresses(dev, old.address) == addresses(dev, new.address) == [old.address, new.address]
    with Proxy(dev_url) as proxy:  # a node that has dropped old transactions from its index
        proxy.faults["eth_getTransactionByHash"] = lambda *_: {"result": None}
        assert addresses(Connection(proxy.url), old.address) == [old.address, new.address]

    new.revoke(validator)
    head = dev.head()
    assert (upgrade(old).address, dev.head()) == (new.address, head)


def test_an_upgrade_that_is_interrupted_at_every_step_sends_nothing_twice(
    old, tmp_path, monkeypatch
):
    old.admit(seeded_wallet().address)
    before, send, allowed = sent_by(old.sender), old.sender.send, []

    def send_one(*call):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()
        return send(*call)

    monkeypatch.setattr(old.sender, "send", send_one)
    steps = len(DEPLOYMENTS[2].deploy_order) + 2
    for _ in range(steps - 1):
        allowed.append(True)
        with pytest.raises(KeyboardInterrupt):
            upgrade(old, journal=tmp_path / "journal")
        assert find_successor(old) is None
    allowed.append(True)
    assert upgrade(old, journal=tmp_path / "journal").address == find_successor(old).address
    assert sent_by(old.sender) == before + steps


def test_only_this_releases_own_code_that_follows_this_deployment_is_used(
    old, dev, tmp_path, caplog
):
    ours, sender = DEPLOYMENTS[2], old.sender
    chosen = choose_parameters(dev, None, old.address, None, None)
    genuine, creations = create(sender, ours, chosen, tmp_path / "genuine")

    def variant(chosen, changed=None):
        """The contracts before the first that differs are the genuine ones."""

        def creation_code(name, *rest):
            code = ours.creation_code(name, *rest)
            return code + bytes(32) if name == changed else code

        (journal := tmp_path / "variant").write_bytes((tmp_path / "genuine").read_bytes())
        other = SimpleNamespace(deploy_order=ours.deploy_order, creation_code=creation_code)
        return create(sender, other, chosen, journal)

    # Other creation code, though it leaves the same running code.
    announce(old, sender, *(rigged := variant(chosen, "Registry")))
    announce(old, sender, rigged[0], [*creations[:-1], rigged[1][-1]])
    announce(old, sender, *variant(chosen, ours.deploy_order[-3]))
    announce(old, sender, *variant(replace(chosen, previous=genuine)))
    announce(old, sender, *variant(replace(chosen, token=deploy_token(sender))))
    announce(old, sender, rigged[0], creations)
    announce(old, sender, genuine, creations[1:])
    announce(old, sender, genuine, [Creation("0x" + "00" * 32, 2**64 - 1)] * len(creations))
    old.admit(genuine)
    assert find_successor(old) is None
    assert caplog.text.count("They are not used") == 8

    announce(old, sender, genuine, creations)
    announce(old, sender, *variant(replace(chosen, min_timeout=5)))
    assert find_successor(old).address == genuine  # a later announcement redirects nobody


def test_version_1_refuses_each_call_that_version_2_adds_by_name(old):
    assert {name for name in dir(DEPLOYMENTS[2].calls) if name[0] != "_"} <= set(dir(old))
    with pytest.raises(ChainError, match="`resign` needs version 2"):
        old.resign(1)


def test_a_validator_that_version_1_convicted_is_not_admitted_again(old, monkeypatch):
    honest, convict = seeded_wallet().address, seeded_wallet().address
    jobs = {
        number: SimpleNamespace(validator=validator, convicted={convict})
        for number, validator in enumerate([honest, convict])
    }
    ledger = SimpleNamespace(admitted={honest, convict}, jobs=jobs)
    monkeypatch.setattr(upgrades, "read_ledger", lambda _: ledger)
    assert read_ledger(upgrade(old)).admitted == {honest}


@pytest.mark.parametrize(("gaps", "floor"), [([12] * 7 + [36], 300), ([0, 0, 0, 1] * 2, 60)])
def test_the_floor_of_deadlines_follows_the_block_time(gaps, floor):
    blocks = [SimpleNamespace(number=n, timestamp=sum(gaps[: max(0, n - 1)])) for n in range(10)]
    chain = SimpleNamespace(
        is_dev_chain=False, chain_id=1, head=lambda: blocks[-1], block=blocks.__getitem__
    )
    assert (floor_seconds(chain), floor_seconds(chain, 4)) == (floor, 100)


@pytest.mark.parametrize(
    ("given", "account", "meant"),
    [("v1", None, "v1"), ("v2", "carol", "v2"), ("v2", "ann", "v1"), ("v1", "bob", "v2")],
)
def test_a_number_in_both_means_ones_own_job_and_then_the_given_contracts(
    given, account, meant, caplog
):
    class Deployed:
        def __init__(self, version, client, numbers):
            self.version, self.address = version, f"v{version}"
            self.client, self.numbers = client, numbers

        def read(self, getter, number=None):
            if getter == "jobCount":
                return self.numbers[-1]
            if number not in self.numbers:
                raise ContractError("", b"", "NoSuchJob")
            return {"client": self.client}

    both = Deployed(1, "ann", [1, 2]), Deployed(2, "bob", [2, 3])
    assert [find_job(n, both, given, account).address for n in (1, 3)] == ["v1", "v2"]
    assert not caplog.messages
    assert find_job(2, both, given, account).address == meant
    assert f"This is the one on version {meant[1]}" in caplog.text
    with pytest.raises(TdmlError, match=r"no job 4 .* from 1 to 3"):
        find_job(4, both, given, account)
