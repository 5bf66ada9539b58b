import json

import pytest

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import fund
from tdml.chain.sender import Sender
from tdml.crypto.keys import is_throwaway, load_keystore
from tdml.protocol.terms import Role
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import DEV_PASSWORD, ETHER
from tests.wallets import seeded_wallet


@pytest.fixture
def node(chain_url, contract, tmp_path):
    """The address of a validator that has 3 ether at stake, and its key in the folder `node`."""
    wallet = NodeFolder(tmp_path / "node").wallet(DEV_PASSWORD, light=True)
    connection = Connection(chain_url)
    fund(connection, wallet.address, 10 * ETHER)
    contracts = Contracts(connection, contract, Sender(connection, wallet))
    contracts.register(Role.VALIDATOR, b"", 3 * ETHER)
    return wallet.address


@pytest.fixture
def account(tdml_node):
    def run(*arguments):
        result = tdml_node("account", *arguments, "--json", TDML_HOME="node")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


def test_stake_goes_in_and_comes_out_to_the_wei(account, node, chain_url):
    account("stake", "1 wei")
    account("unstake", "0.5ether")
    assert (account()["stake"], account()["balance"]) == (str(25 * 10**17 + 1), str(ETHER // 2))
    account("unstake")
    payee = seeded_wallet().address
    account("withdraw", "--to", payee.lower())
    assert Connection(chain_url).balance(payee) == 3 * ETHER + 1
    assert (account()["stake"], account()["balance"]) == ("0", "0")


def test_what_is_not_there_cannot_be_moved(tdml_node, node):
    for arguments, cause in [
        (["unstake", "4 ether", "--home", "node"], "has 3 ether of free stake"),
        (["withdraw", "--home", "node"], "nothing to withdraw"),
        (["withdraw"], "There is no key at"),
    ]:
        result = tdml_node("account", *arguments)
        assert result.exit_code == 1
        assert cause in result.output


def test_only_the_owner_admits_a_validator(tdml_node, account, node):
    assert tdml_node("account", "admit", node, "--keystore", "node/keystore.json").exit_code == 1
    assert "validator, not admitted yet" in tdml_node("account", node.lower()).stdout
    account("admit", node)
    assert account(node)["admitted"]


def test_a_new_key_is_well_protected_and_never_overwritten(tdml_node, tmp_path):
    make = ("account", "new", "--keystore", "key.json", "--json")
    assert "needs a password" in tdml_node(*make).output
    made = json.loads(tdml_node(*make, TDML_PASSWORD="secret").stdout)
    assert tdml_node(*make, TDML_PASSWORD="other").exit_code == 1
    assert load_keystore(tmp_path / "key.json", "secret").address == made["address"]
    assert not is_throwaway(tmp_path / "key.json")
