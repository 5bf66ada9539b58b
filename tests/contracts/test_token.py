"""A deployment that pays in a token of 6 decimals."""

import pytest

from tdml.chain.sender import InsufficientFundsError
from tests.contracts.world import (
    ADDRESS,
    CLOSED,
    STAKE,
    WAGE,
    WITH_PANEL,
    only,
    refused,
)

pytestmark = only("token")


def test_a_job_with_an_appeal_is_paid_in_the_token_from_start_to_end(world):
    before = world.reader.holdings(ADDRESS["client"])
    world.go_to(*CLOSED, **WITH_PANEL).appeal("client", 1, "t2")
    world.check_ledger()
    world.hear("overturned", "overturned", "overturned")
    job = world.settle()
    world.client.withdraw()
    assert before - world.reader.holdings(ADDRESS["client"]) == sum(job.payouts.values())
    world.t0.withdraw(ADDRESS["stranger"])
    assert world.reader.holdings(ADDRESS["stranger"]) == before + WAGE["t0"]
    assert [world.chain.balance(address) for address in world.reader.addresses] == [0, 0]
    assert job.currency.format(job.budget) == "0.069028 TUSD"


def test_refusals_give_amounts_in_the_token(world):
    with pytest.raises(InsufficientFundsError, match="holds 9 TUSD, and `stake` takes 10 TUSD"):
        world.t0.stake(10 * STAKE)
    with refused("InsufficientStake") as caught:
        world.t0.unstake(2 * STAKE)
    assert "has 1 TUSD of free stake and needs 2 TUSD" in str(caught.value)
    with refused("EtherNotAccepted"):
        world.t0._send("stake", 1, value=1)
