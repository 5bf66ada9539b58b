"""A network that pays in a token of 6 decimals, run with the commands that an operator has."""

import contextlib

import pytest
import urllib3
from prometheus_client.utils import floatToGoString

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import dev_wallet
from tdml.chain.sender import Sender
from tdml.chain.token import Token
from tdml_client import Client, JobError
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import DEV_PASSWORD
from tests.chain.devchain import DevChain
from tests.chain.erc20 import deploy_token, mint
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import assert_books_balance
from tests.node.commands import PATIENCE_SECONDS, URL, Command

pytestmark = pytest.mark.slow

TUSD = 10**6


@pytest.fixture
def dev_url(tmp_path):
    with DevChain(tmp_path / "chain") as chain:
        yield chain.url


def test_a_job_is_paid_for_and_refunded_in_the_token(dev_url, tmp_path):
    chain, user = Connection(dev_url), dev_wallet(3).address
    issuer = Sender(chain, dev_wallet(2))
    token = Token(chain, deploy_token(issuer))
    variables = {"TDML_RPC_URL": dev_url, "TDML_THREADS": "1", "TDML_DEVICE": "cpu"}
    deployed = Command(tmp_path, "deploy", "--token", token.address, "--json", **variables).answer()
    contracts = Contracts(chain, deployed["contract"])
    variables["TDML_CONTRACT"] = contracts.address

    with contextlib.ExitStack() as stack:
        daemons = {}
        for role in ("validator", "server", "trainer"):
            wallet = NodeFolder(home := tmp_path / role).wallet(DEV_PASSWORD, light=True)
            mint(issuer, token.address, wallet.address, 100 * TUSD)
            flags = "--home", home, "--stake", "100 TUSD", "--metrics", "127.0.0.1:0"
            daemons[role] = stack.enter_context(Command(home, role, *flags, **variables))
        addresses = {role: daemon.address() for role, daemon in daemons.items()}
        trainer = addresses["trainer"]
        assert "stake 100 TUSD" in daemons["trainer"].log

        mint(issuer, token.address, user, 30 * TUSD)
        client = stack.enter_context(Client(dev_url, contracts.address, dev_wallet(3)))
        with pytest.raises(JobError, match="holds 30 TUSD"):
            client.submit(small_job(pipelines=1, budget="31 TUSD"))
        result = client.submit(small_job(pipelines=1, budget="20.5 TUSD")).wait(PATIENCE_SECONDS)
        assert (result.status, result.budget) == ("completed", 20_500_000)
        assert set(result.payouts) == set(addresses.values()) and result.refund
        assert_books_balance(result)
        assert token.balance(user) == 30 * TUSD - result.cost

        wage, url = result.payouts[trainer], daemons["trainer"].says(URL + "(?=/metrics)")

        def metrics():
            return urllib3.request("GET", f"{url}/metrics").data.decode()

        eventually(lambda: f"tdml_node_earned_wei {floatToGoString(wage)}\n" in metrics())
        assert 'tdml_node_currency_info{decimals="6",symbol="TUSD"}' in metrics()

    flags = "--json", "--home", tmp_path / "trainer"
    Command(tmp_path, "account", "withdraw", *flags, **variables).answer()
    assert token.balance(trainer) == wage
    assert token.balance(contracts.registry) == 300 * TUSD + result.cost - wage
