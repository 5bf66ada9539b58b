import json
from types import SimpleNamespace

import pytest

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.dev import fund
from tdml.chain.sender import Sender
from tdml.chain.upgrades import find_deployments, read_ledger, upgrade
from tdml.protocol.terms import Role
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import DEV_PASSWORD, ETHER
from tests.chain.anvil import running_anvil
from tests.chain.erc20 import deploy_token, mint
from tests.contracts.world import make_terms
from tests.node.commands import Command
from tests.wallets import seeded_wallet

OWNER, NODE = ("--keystore", "owner/keystore.json"), ("--home", "node")
LOCKED = 70_000


@pytest.fixture
def keys(chain_url, tmp_path):
    connection, senders = Connection(chain_url), {}
    for name in ("owner", "node"):
        wallet = NodeFolder(tmp_path / name).wallet(DEV_PASSWORD, light=True)
        fund(connection, wallet.address, 10 * ETHER)
        senders[name] = Sender(connection, wallet)
    return SimpleNamespace(**senders)


@pytest.fixture
def old(keys):
    """Version 1, as seen by a validator with 3 ether at stake, some of it locked, and a balance."""
    owner = Contracts(keys.owner.connection, deploy(keys.owner, version=1), keys.owner)
    own = Contracts(owner.connection, owner.address, keys.node)
    owner.admit(keys.node.address)
    own.register(Role.VALIDATOR, b"an old listing", 3 * ETHER + 5)
    own.unstake(5)
    own.accept(owner.post(make_terms(validator=keys.node.address, validator_bond=LOCKED), 10**6)[0])
    return own


@pytest.fixture
def run(tdml_node):
    def run(contracts, *arguments, fails=False):
        address = contracts.address if contracts else ""
        result = tdml_node(*arguments, "--json", TDML_CONTRACT=address)
        assert bool(result.exit_code) == fails, result.output
        return result.output if fails else json.loads(result.stdout) | {"said": result.stderr}

    return run


def newest(old):
    return find_deployments(old.connection, old.address, old.sender)[-1]


def test_the_owner_upgrades_once_and_each_operator_moves_what_is_free(run, old, keys):
    node = keys.node.address
    assert f"and that is {keys.owner.address}" in run(old, "upgrade", *NODE, fails=True)
    assert "cannot revoke" in run(old, "account", "revoke", node, *OWNER, fails=True)

    said = run(old, "upgrade", *OWNER, "--block-time", "12s", "--panel-bond", "0.5 ether")
    new, head = newest(old), old.connection.head()
    assert (said["contract"], said["new"]) == (new.address, True)
    assert (new.min_timeout, new.panel_bond) == (300, ETHER // 2)
    again = run(new, "upgrade", *OWNER, "--min-timeout", "1h")
    assert "--min-timeout cannot be changed" in again["said"]
    assert (again["new"], old.connection.head()) == (False, head)

    said = run(old, "upgrade", *NODE, "--keep", "1 ether")
    assert [said[name] for name in ("moved", "locked")] == [str(2 * ETHER), str(LOCKED)]
    assert (old.funds(node), new.funds(node)) == ((ETHER, LOCKED, 0), (2 * ETHER, 0, 0))
    assert run(old, "upgrade", *NODE, "--keep", "1 ether")["moved"] == "0"
    said = run(new, "upgrade", *NODE)["said"]
    assert "70000 wei is locked in version 1 jobs" in said and "--keep" in said
    assert "Start the daemon from this release" in said
    assert (old.funds(node).stake, new.funds(node).stake) == (LOCKED, 3 * ETHER - LOCKED)
    state = read_ledger(new).nodes[node]
    assert (state.role, state.admitted, state.listing) == (Role.VALIDATOR, True, b"")

    shown = run(old, "account", *NODE)
    assert (shown["stake"], shown["running_jobs"]) == (str(3 * ETHER), 1)
    assert [each["locked"] for each in shown["deployments"]] == [str(LOCKED), "0"]
    run(new, "account", "stake", "9 wei", "--contracts-version", 1, *NODE)
    run(old, "account", "stake", "1 wei", *NODE)
    assert (old.funds(node).stake, new.funds(node).stake) == (LOCKED + 9, 3 * ETHER - LOCKED + 1)

    new.volunteer(["ab" * 32])
    run(old, "account", "unstake", *NODE)
    run(old, "account", "withdraw", "--to", payee := "0x" + "12" * 20, *NODE)
    assert old.connection.balance(payee) == 3 * ETHER - LOCKED + 10

    assert "stays admitted on version 1" in run(old, "account", "revoke", node, *OWNER)["message"]
    assert not run(old, "account", *NODE)["admitted"]
    assert "is not admitted" in run(old, "account", "revoke", node, *OWNER, fails=True)


def test_a_move_that_is_interrupted_before_or_after_any_step_loses_and_doubles_nothing(
    run, old, keys, monkeypatch
):
    run(old, "upgrade", *OWNER)
    new, node, send, plan = newest(old), keys.node.address, Sender.send, {}

    def interrupted(*call):
        plan["left"] -= 1
        if plan["left"] == 0:
            raise KeyboardInterrupt
        receipt = send(*call)
        plan["gas"] += receipt.gas_used * 10**9
        plan["left"] -= 1
        if plan["left"] == 0:
            raise KeyboardInterrupt
        return receipt

    monkeypatch.setattr(Sender, "send", interrupted)
    wallet, plan["gas"] = old.connection.balance(node), 0
    for moment in range(1, 7):  # around `unstake`, `withdraw` and `stake`
        arguments = "upgrade", *NODE, "--keep", 3 * ETHER - 1000 * moment
        plan["left"] = moment
        run(old, *arguments, fails=True)
        plan["left"] = -1
        assert run(old, *arguments)["moved"] == "1000"
        assert (old.funds(node).stake, new.funds(node).stake) == (arguments[-1], 1000 * moment)
    assert old.connection.balance(node) == wallet + 5 - plan["gas"]


def test_a_token_deployment_counts_in_the_tokens_own_decimals(run, tdml_node, keys):
    token, node = deploy_token(keys.owner), keys.node.address
    mint(keys.owner, token, node, 50 * 10**6)
    flags = "deploy", *OWNER, "--token", token
    assert "no ERC-20 token" in run(None, *flags[:-1], node, fails=True)
    assert "pays in TUSD" in run(None, *flags, "--panel-bond", "1 ether", fails=True)
    assert "from 1 s to a year" in run(None, *flags, "--min-timeout", 0, fails=True)
    said = run(None, *flags, "--panel-bond", "2.5 TUSD", "--min-timeout", "2m")
    own = Contracts(keys.node.connection, said["contract"], keys.node)
    assert (own.token, own.panel_bond, own.min_timeout) == (token, 2_500_000, 120)
    assert "follow no older ones" in run(own, "upgrade", *OWNER, fails=True)

    own.register(Role.TRAINER, b"")
    assert run(own, "account", "stake", "12.5 TUSD", *NODE)["message"] == "Staked 12.5 TUSD."
    assert "holds 37.5 TUSD" in run(own, "account", "stake", "40 TUSD", *NODE, fails=True)
    run(own, "account", "unstake", "0.000001 TUSD", *NODE)
    assert run(own, "account", "withdraw", *NODE)["message"] == f"Sent 0.000001 TUSD to {node}."
    shown = run(own, "account", *NODE)
    assert (shown["wallet"], shown["stake"]) == ("37500001", "12499999")
    assert shown["currency"] == {"token": token, "symbol": "TUSD", "decimals": 6}
    text = tdml_node("account", *NODE, TDML_CONTRACT=own.address).stdout
    assert "12.499999 TUSD" in text and text.count("ether") == 1  # the gas


def test_a_dev_chain_has_both_versions_and_prints_the_address_that_every_release_opens(
    run, contract, chain_url
):
    said, found = run(None, "deploy"), find_deployments(Connection(chain_url), contract)
    assert [(each.version, each.address) for each in found] == [(1, contract), (2, said["newest"])]
    assert (said["contract"], said["new"]) == (contract, False)
    assert "no stake was moved" in run(None, "upgrade")["said"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "confirmations", ["0", pytest.param("", id="default", marks=pytest.mark.exhaustive)]
)
def test_where_money_is_real_a_daemon_joins_an_upgrade_and_never_pays_for_it_twice(
    tmp_path, confirmations
):
    with running_anvil("--chain-id", "4242") as url:
        chain, wallet = Connection(url), NodeFolder(tmp_path).wallet("secret")
        owner = Sender(chain, seeded_wallet())
        for address in (wallet.address, owner.address):
            chain.request("anvil_setBalance", [address, hex(5 * ETHER)])
        old = Contracts(chain, deploy(owner, version=1), owner)
        variables = {"TDML_RPC_URL": url, "TDML_CONTRACT": old.address, "TDML_PASSWORD": "secret"}
        variables["TDML_CONFIRMATIONS"] = confirmations

        def start(*arguments):
            return Command(tmp_path / arguments[0], *arguments, "--home", tmp_path, **variables)

        def stakes():
            return [each.funds(wallet.address).stake for each in (old, new)]

        with start("trainer", "--device", "cpu") as daemon:
            daemon.address()
            new = upgrade(old)
            daemon.says("The network was upgraded")
            assert "`tdml-node upgrade` moves its free stake" in daemon.log
            assert daemon.log.count("never rolled back") == 1
            assert stakes() == [ETHER, 0]
            start("upgrade", "--keep", "0.25 ether", "--json").answer()
        head = chain.head()
        with start("trainer", "--device", "cpu") as daemon:
            daemon.address()
        assert (stakes(), chain.head()) == ([ETHER // 4, 3 * ETHER // 4], head)
        assert chain.balance(wallet.address) > 3.99 * ETHER
