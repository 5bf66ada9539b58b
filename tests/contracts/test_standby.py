import pytest

from tdml.protocol.commitment import hash_secret
from tdml.protocol.state import EndReason, JobStatus
from tests.contracts.world import (
    ADDRESS,
    CLOSED,
    FEE,
    JOB,
    OPENED,
    SEALED,
    SECRET,
    STAKE,
    VALIDATOR_BOND,
    WAGE,
    WITH_PANEL,
    WITH_STANDBY,
    addresses,
    by_address,
    only,
    refused,
)

pytestmark = only(2)

STANDBY_FEE = WITH_STANDBY["standby_fee"]


def take_over(world):
    world.pass_deadline()
    world.standby.take_over(JOB)


def test_a_job_starts_once_both_validators_are_bonded_and_either_can_decline(world):
    with refused("BadPanel"):
        world.post(standby=ADDRESS["validator"])
    with refused("NotAdmitted"):
        world.post(standby=ADDRESS["t0"])
    world.post(**WITH_STANDBY)
    world.validator.accept(JOB)
    assert (world.job.status, world.job.bonded) == (JobStatus.POSTED, {ADDRESS["validator"]})
    with refused("AlreadyInJob"):
        world.validator.accept(JOB)
    with refused("NotStandby"):
        take_over(world)
    world.standby.decline(JOB, "No room.")
    assert (world.job.refund, world.node("validator").locked) == (world.job.budget, 0)


def test_a_standby_that_is_never_needed_earns_its_fee(world):
    world.go_to(*CLOSED, **WITH_STANDBY).play_round()
    assert world.job.payouts[ADDRESS["standby"]] == 2 * STANDBY_FEE
    assert world.node("standby").locked == 0


def test_a_validator_that_answers_keeps_the_job_and_is_asked_once_an_attempt(world):
    world.go_to(*OPENED, **WITH_STANDBY)
    with refused("NotStandby"):
        world.p0.query_validator(JOB)
    world.standby.query_validator(JOB)
    deadline = world.job.query_deadline
    world.validator.answer_query(JOB)
    world.pass_deadline(deadline)
    with refused("TooEarly"):
        world.standby.take_over(JOB)
    with refused("AlreadyQueried"):
        world.standby.query_validator(JOB)
    world.commit()
    world.close()
    world.open()
    world.standby.query_validator(JOB)


def test_a_query_cannot_be_answered_once_the_job_is_settled(world):
    """Readers count on a settled job to have no more events."""
    world.post(**WITH_STANDBY)
    world.validator.accept(JOB)
    world.standby.accept(JOB)
    world.standby.query_validator(JOB)
    world.client.cancel(JOB)
    assert world.job.settled
    with refused("WrongStatus"):
        world.validator.answer_query(JOB)


def test_a_standby_takes_over_from_a_silent_validator_whose_bond_pays_the_lost_attempt(world):
    world.go_to(*CLOSED, "open", "commit", **WITH_STANDBY).standby.query_validator(JOB)
    world.pass_deadline(world.job.query_deadline)
    world.standby.take_over(JOB)
    assert (world.job.validator, world.job.next_attempt) == (ADDRESS["standby"], (2, 2))
    with refused("NotValidator"):
        world.validator.open_round(JOB, hash_secret(SECRET), [0])
    world.play_round()
    job, twice = world.job, {name: 2 * wage for name, wage in WAGE.items()}
    assert job.payouts == by_address(validator=FEE, standby=STANDBY_FEE + FEE, **twice)
    assert job.compensation == by_address(**WAGE)
    assert job.slashed == by_address(validator=sum(WAGE.values()))


def test_the_standby_has_its_turn_before_anyone_winds_the_job_up(world):
    world.go_to(*CLOSED, **WITH_STANDBY)
    world.chain.now = world.job.wind_up_deadline
    with refused("TooEarly"):
        world.stranger.wind_up(JOB)
    world.chain.now += 1
    world.stranger.wind_up(JOB)
    assert world.job.payouts == by_address(**WAGE)


def test_a_takeover_empties_the_seats_of_the_guilty(world):
    world.go_to(*SEALED, **WITH_STANDBY).validator.challenge(JOB, ADDRESS["t2"], [0])
    world.stranger.commit(JOB, [world.signed("t1", b"second")])
    take_over(world)
    assert world.job.barred == world.job.convicted == set(addresses("t1", "t2"))


@pytest.mark.parametrize("appellant", ["t2", "client"])
def test_the_standby_does_not_pay_for_a_ruling_against_the_first_validator(world, appellant):
    world.go_to(*SEALED, **WITH_STANDBY, **WITH_PANEL, rounds=3).close(t2="fraud")
    take_over(world)
    world.open()
    world.commit()
    world.appeal(appellant)
    world.hear("overturned", "overturned", "overturned")
    world.close()
    assert world.job.end_reason is (EndReason.OVERTURNED if appellant == "client" else None)
    job = world.settle()
    assert job.slashed[ADDRESS["validator"]] == VALIDATOR_BOND
    assert world.reader.funds(ADDRESS["standby"]) == (STAKE, 0, STANDBY_FEE + FEE)
