"""`check_books` also holds `pending` against the contracts, at the end of every contract test."""

import pytest

from tdml_node.observability.earnings import money_by_address
from tests.contracts.world import (
    ADDRESS,
    CLOSED,
    JOB,
    LATE,
    PANEL_FEE,
    SEALED,
    WAGE,
    WITH_PANEL,
    WITH_QUORUM,
    WITH_STANDBY,
    shared_world,
)


def money(world):
    return money_by_address([world.ledger])


def pending_is_paid(world):
    """Ends the job, and holds each node's pending against what the contracts then pay it."""
    if world.job.running:
        world.client.cancel(JOB)
    assert not world.job.settled
    before = money(world)
    world.settle()
    after = money(world)
    for address in world.ledger.nodes:
        assert after[address].pending == 0
        assert after[address].earned == before[address].earned + before[address].pending
        paid = world.reader.funds(address).balance - before[address].balance
        assert paid == before[address].pending
    return {name: before[address].pending for name, address in ADDRESS.items()}


@pytest.mark.parametrize("kind", [1, 2, "token"])
def test_a_conviction_takes_pending_wages_and_a_won_appeal_gives_them_back(kind):
    world = shared_world(kind).go_to(*CLOSED, **WITH_PANEL)
    assert money(world)[ADDRESS["t2"]].pending == WAGE["t2"]
    world.play_round(t1="fraud", t2="fraud")
    assert money(world)[ADDRESS["t2"]].pending == 0
    world.appeal("t2", round=2)
    world.hear(*["restored"] * (2 if kind == 1 else 3))
    pending = pending_is_paid(world)
    assert (pending["t1"], pending["t2"]) == (0, 2 * WAGE["t2"])


def test_a_seat_that_the_client_had_convicted_keeps_its_other_wages():
    world = shared_world(2).go_to(*CLOSED, **WITH_PANEL)
    world.play_round()
    world.appeal("client", subject="t2")
    world.hear(*["overturned"] * 3)
    assert money(world)[ADDRESS["p0"]].earned == PANEL_FEE, "a bond pays the panel at once"
    assert money(world)[ADDRESS["t2"]].slashed == 3 * PANEL_FEE
    assert pending_is_paid(world)["t2"] == WAGE["t2"]


def test_a_standby_keeps_its_fees_when_the_validator_before_it_is_convicted():
    world = shared_world(2).go_to(*CLOSED, **WITH_PANEL, **WITH_STANDBY)
    world.pass_deadline()
    world.standby.take_over(JOB)
    world.play_round()
    world.appeal("client")
    world.hear(*["overturned"] * 3)
    pending = pending_is_paid(world)
    assert pending["validator"] == 0 < pending["standby"]


def test_a_rollback_leaves_the_honest_their_wages():
    world = shared_world(2).go_to(*CLOSED, **WITH_PANEL)
    world.open()
    world.commit()
    world.close(False, rollback=(1, "t2"), t2="fraud")
    pending = pending_is_paid(world)
    assert (pending["t0"], pending["t2"]) == (2 * WAGE["t0"], 0)


def test_late_work_is_pending_at_its_share_once_it_is_judged():
    world = shared_world(2).go_to(*LATE, **WITH_PANEL, **WITH_QUORUM)
    world.close()
    world.commit_late()
    assert money(world)[ADDRESS["t0"]].pending == 0
    world.close_late()
    assert pending_is_paid(world)["t0"] == WAGE["t0"] // 2


def test_a_service_owes_by_use():
    world = shared_world(2).go_to(*SEALED, **WITH_PANEL, metered_bps=10_000)
    world.close(usage={"t0": 5000})
    assert pending_is_paid(world)["t0"] == WAGE["t0"] // 2


def test_deployments_add_up():
    ledgers = [shared_world(version).go_to(*CLOSED, **WITH_PANEL).ledger for version in (1, 2)]
    assert money_by_address(ledgers)[ADDRESS["t2"]].pending == 2 * WAGE["t2"]
