"""A client whose first provider is out of quota, and whose second limits every third call."""

import itertools

import pytest

from tdml.chain.dev import dev_wallet
from tdml_client import Client
from tdml_client.cli.status import read_jobs
from tests.chain.proxy import Proxy, error
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork, assert_books_balance


@pytest.mark.exhaustive
def test_a_job_is_submitted_once_and_followed_to_its_end():
    def spend_the_quota(params, forward):
        first.faults = {"*": lambda *_: 402}
        forward()
        return 402

    limit, turns = error("request limit reached", -32011), itertools.cycle([False, False, True])
    with (
        QuickNetwork() as network,
        Proxy(network.rpc_url, "closed") as first,
        Proxy(network.rpc_url, "closed") as second,
    ):
        first.faults["eth_sendRawTransaction"] = spend_the_quota
        second.faults["*"] = lambda _, forward: limit if next(turns) else forward()
        wallet = dev_wallet(1)
        with Client([first.url, second.url], network.contract, wallet, max_fee="5 gwei") as client:
            assert_books_balance(client.submit(small_job()).wait())
        assert "eth_sendRawTransaction" in second.methods
        assert len(read_jobs(network.rpc_url, network.contract)) == 1
