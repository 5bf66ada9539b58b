"""Rollbacks, and wages whose audits are still pending."""

import pytest

from tdml.protocol.state import EndReason, Rollback
from tests.contracts.world import (
    ADDRESS,
    BOND,
    CLOSED,
    FEE,
    JOB,
    PANEL_FEE,
    REPORT,
    SEALED,
    STAKE,
    WAGE,
    WITH_PANEL,
    addresses,
    by_address,
    only,
    refused,
)

pytestmark = only(2)

ROUND = sum(WAGE.values()) + FEE
"""What a whole round costs."""
ROOMY = {"validator_bond": 200_000}


def roll_back(world, **terms):
    """t2 forged round 1, and is caught in round 2."""
    world.go_to(*CLOSED, **ROOMY, **terms).play_round(advance=False, rollback=(1, "t2"), t2="fraud")


def finish_without_t2(world):
    world.s1.staff(JOB, 1, addresses("spare"), [10_000])
    while world.job.running:
        world.play_round()


def test_a_rollback_restores_the_model_and_the_forgers_bond_pays_for_what_is_undone(world):
    roll_back(world)
    job = world.job
    assert (job.model, job.rounds_done, job.next_attempt) == (job.terms.model, 0, (1, 2))
    assert [attempt.undone for attempt in job.history] == [True, True]
    assert job.history[1].outcome.rollback == Rollback(1, ADDRESS["t2"])
    world.check_ledger()
    finish_without_t2(world)
    job = world.job
    assert (job.end_reason, job.completion_of(1).attempt) == (EndReason.COMPLETED, 2)
    assert job.budget - job.refund <= 2 * ROUND
    assert [world.node(name).balance for name in ("t0", "t2")] == [4 * WAGE["t0"], 0]
    assert job.slashed == by_address(t2=BOND)
    assert world.ledger.burnt == BOND - sum(job.compensation.values())


@pytest.mark.parametrize(("reserve", "rounds_done"), [(40_000, 2), (15_000, 1)])
def test_the_reserve_pays_beyond_the_bond_for_as_long_as_it_lasts(world, reserve, rounds_done):
    roll_back(world, bond=1000, reserve=reserve)
    finish_without_t2(world)
    assert (world.job.rounds_done, sum(world.job.compensation.values())) == (rounds_done, 1000)
    assert (world.job.end_reason is EndReason.OUT_OF_RESERVE) == (rounds_done == 1)


def test_a_signature_from_an_undone_round_is_good_no_more(world):
    old = world.go_to(*SEALED, **ROOMY).signed("t0")
    roll_back(world)
    world.open()
    with refused("WrongAttempt"):
        world.s0.commit(JOB, [old])


def test_a_rollback_needs_a_convict_that_worked_in_a_round_that_is_done(world):
    world.go_to(*CLOSED, "dismiss").s0.staff(JOB, 0, addresses("t0", "spare"), [5000, 5000])
    world.open()
    world.commit()
    for advance, rollback in [
        (True, (1, "t2")),
        (False, (2, "t2")),
        (False, (1, "t0")),
        (False, (1, "spare")),
    ]:
        with refused("BadRollback"):
            world.close(advance, rollback=rollback, t2="fraud", spare="fraud")


def test_the_validator_pays_for_a_rollback_whose_convict_is_acquitted(world):
    roll_back(world, **WITH_PANEL)
    finish_without_t2(world)
    world.appeal("t2", 2)
    world.hear("dismissed", "dismissed", "dismissed")
    job = world.settle()
    assert job.budget - job.refund == 2 * ROUND - WAGE["t2"]
    assert job.slashed == by_address(validator=2 * ROUND + WAGE["t2"] + 3 * PANEL_FEE)
    assert world.reader.funds(ADDRESS["t2"]) == (STAKE, 0, 2 * WAGE["t2"])


def test_the_next_round_opens_while_audits_run_and_a_later_close_makes_its_wages_final(world):
    world.go_to(*SEALED).close(audited=False)
    assert world.job.audits_pending
    world.play_round()
    assert (world.job.audits_pending, world.job.slashed) == (False, {})
    assert world.job.budget - world.job.refund == 2 * ROUND


def test_the_client_never_pays_for_an_attempt_whose_audits_did_not_finish(world):
    world.go_to(*CLOSED).play_round(audited=False)
    job = world.job
    assert job.budget - job.refund == ROUND
    assert [world.node(name).balance for name in WAGE] == [2 * wage for wage in WAGE.values()]
    assert (world.node("validator").balance, job.fees_forfeited) == (0, True)
    assert job.slashed == by_address(validator=2 * sum(WAGE.values()) - ROUND)


def test_a_seat_cannot_escape_a_pending_audit_by_resigning_or_by_silence(world):
    world.go_to(*SEALED).close(audited=False)
    world.t2.resign(JOB)
    assert world.job.seat(ADDRESS["t2"])
    world.open()
    world.seal()
    world.validator.challenge(JOB, ADDRESS["t2"], [0])
    world.t2.answer(JOB, REPORT)
    world.close(advance=False, rollback=(1, "t2"), t2="fraud")
    assert (world.job.convicted, world.job.rounds_done) == ({ADDRESS["t2"]}, 0)


@pytest.mark.parametrize("audited", [True, False])
def test_a_cancel_leaves_the_validator_one_attempt_to_finish_its_audits(world, audited):
    world.go_to(*SEALED, rounds=3).client.cancel(JOB)
    world.close(audited=False)
    assert world.job.running
    world.open()
    world.seal()
    world.close(advance=False, audited=audited)
    assert world.job.end_reason is EndReason.CANCELLED
    assert world.job.budget - world.job.refund == (ROUND if audited else 0)
