"""A job that cannot run says why, and costs nothing."""

import socket

import pytest
import torch
from torch import nn

from tdml.chain.connection import Connection
from tdml.chain.dev import fund
from tdml_client import Client, JobError, TdmlError
from tests.end_to_end.jobs import blobs, small_job
from tests.wallets import seeded_wallet

pytestmark = pytest.mark.slow

ETHER = 10**18


class Branching(nn.Module):
    def forward(self, x):
        while x.abs().max() > 0.1:
            x = x / 2
        return x


def spoilt(column, value):
    data = blobs(256)
    data[column][41] = value
    return data


@pytest.fixture
def payer(network):
    """A client with two ether of its own, and a way to read its balance."""
    connection, wallet = Connection(network.rpc_url), seeded_wallet()
    fund(connection, wallet.address, 2 * ETHER)
    with Client(network.rpc_url, network.contract, wallet) as client:
        yield client, lambda: connection.balance(wallet.address)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"round_timeout": 10 * 24 * 3600}, "the limit is 30 days"),
        ({"model": nn.Sequential(nn.Linear(12, 3), Branching())}, r"layer '1'.*torch\.where"),
        ({"train": blobs(0)}, "train has no rows"),
        ({"train": spoilt(1, 3)}, "row 41 of train, which has 3 in column 1"),
        ({"train": spoilt(1, -1)}, "row 41 of train, which has -1 in column 1"),
        ({"validation": spoilt(1, 7)}, "row 41 of validation, which has 7"),
        ({"train": spoilt(0, torch.nan)}, "Row 41 of train has NaN"),
        ({"top_k": 3}, "top_k is 3, and there are only 2 pipelines"),
        ({"top_k": 5, "pipelines": None}, "top_k is 5, and the network can staff only 4"),
        ({"budget": "3 ether"}, "budget is 3 ether plus gas, and 0x.* holds 2 ether"),
        ({"budget": 5}, "A bare number is wei"),
        ({"stages": 5}, "Cannot cut the model into 5 stages"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_job_is_refused_before_any_money_moves(payer, settings, message):
    client, balance = payer
    with pytest.raises(JobError, match=message):
        client.submit(small_job(**settings))
    assert balance() == 2 * ETHER


def test_an_unreachable_chain_is_named(network):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(TdmlError, match=endpoint):
            Client(f"http://{endpoint}", network.contract)


def test_a_job_that_nobody_takes_is_refunded_in_full(payer):
    client, balance = payer
    run = client.submit(small_job(allow=[seeded_wallet().address], hire_timeout=2))
    assert balance() < ETHER
    with pytest.raises(JobError, match=r"after 0 of 2 rounds .* and 1 ether was refunded"):
        run.wait()
    gas = 2 * ETHER - balance()
    assert 0 < gas < ETHER // 100
