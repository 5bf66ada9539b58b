import pytest

from tdml.chain.connection import RevertError
from tdml.chain.v1 import DEPLOYMENT
from tdml.protocol.state import EndReason, JobStatus
from tdml.protocol.terms import Ruling
from tests.contracts.world import (
    ADDRESS,
    APPEAL_BOND,
    BOND,
    CLOSED,
    FEE,
    JOB,
    OPENED,
    PANEL,
    PANEL_FEE,
    SEALED,
    VALIDATOR_BOND,
    WAGE,
    WITH_PANEL,
    addresses,
    by_address,
    only,
    refused,
)

pytestmark = only(1)


def appeal_verdict(world, verdict, **terms):
    world.go_to(*SEALED, **WITH_PANEL, **terms).close(t2=verdict)
    world.t2.appeal(JOB, 1, 1, ADDRESS["t2"])


def test_an_upheld_conviction_also_burns_the_appeal_bond(world):
    appeal_verdict(world, "fraud")
    world.hear("upheld", "overturned", "upheld")
    job = world.settle()
    assert job.slashed == by_address(t2=BOND)
    assert [job.payouts[member] for member in addresses(*PANEL)] == [PANEL_FEE] * 3
    assert world.ledger.burnt == BOND + APPEAL_BOND
    assert world.node("t2").balance == 0


@pytest.mark.parametrize("verdict", ["fraud", "unverified", "absent"])
def test_a_restored_seat_gets_everything_back_and_the_job_goes_on(world, verdict):
    appeal_verdict(world, verdict)
    world.hear("restored", "restored")
    assert world.job.running
    assert world.job.appeals[0].wage_restored == WAGE["t2"]
    job = world.settle()
    assert (job.slashed, job.payouts[ADDRESS["validator"]]) == ({}, FEE)
    assert world.node("t2").balance == WAGE["t2"] + APPEAL_BOND


def test_a_false_conviction_costs_the_validator_its_bond_its_fees_and_the_job(world):
    appeal_verdict(world, "fraud")
    world.open()
    world.commit()
    world.hear("overturned", "overturned")
    assert world.job.end_reason is EndReason.OVERTURNED
    job = world.settle()
    assert job.slashed == by_address(validator=VALIDATOR_BOND)
    twice = {name: 2 * WAGE[name] for name in ("s0", "t0", "t1")}
    assert job.payouts == by_address(**WAGE | twice, p0=PANEL_FEE, p1=PANEL_FEE)


def test_winning_back_a_wage_does_not_lift_a_later_conviction(world):
    appeal_verdict(world, "unverified")
    world.play_round(t2="fraud")
    world.hear("restored", "restored")
    job = world.settle()
    assert ADDRESS["t2"] in job.slashed
    assert ADDRESS["t2"] not in job.payouts


def test_panel_fees_never_touch_the_money_for_wages(world):
    appeal_verdict(world, "unverified", reserve=PANEL_FEE)
    world.hear("restored", "upheld", "restored")
    world.play_round()
    job = world.settle()
    assert [job.payouts.get(member, 0) for member in addresses(*PANEL)] == [PANEL_FEE, 1, 0]
    assert job.payouts[ADDRESS["t2"]] == 2 * WAGE["t2"]


def test_without_a_quorum_a_seat_is_restored_and_a_client_dismissed(world):
    appeal_verdict(world, "fraud")
    world.client.appeal(JOB, 1, 1, None)
    world.hear("upheld", appeal=1)
    world.hear("overturned", appeal=2)
    world.chain.now = world.job.appeals[0].deadline
    with refused("TooEarly"):
        world.stranger.resolve(JOB, 1)
    world.pass_deadline(world.job.appeals[1].deadline)
    with refused("TooLate"):
        world.p1.vote(JOB, 1, Ruling.UPHELD)
    world.stranger.resolve(JOB, 1)
    world.stranger.resolve(JOB, 2)
    assert [appeal.ruling for appeal in world.job.appeals] == [Ruling.RESTORED, Ruling.DISMISSED]
    assert (world.job.convicted, world.job.running) == (frozenset(), True)
    assert world.ledger.balances[ADDRESS["client"]] == APPEAL_BOND
    with refused("AppealNotOpen"):
        world.stranger.resolve(JOB, 1)


@pytest.mark.parametrize(
    ("votes", "ruling", "fee", "slashed"),
    [
        (["upheld", "upheld"], "upheld", FEE, {}),
        (["restored", "restored"], "restored", 0, {}),
        (["overturned", "upheld", "restored"], "restored", 0, {}),
        (["overturned", "overturned"], "overturned", 0, by_address(validator=VALIDATOR_BOND)),
    ],
)
def test_a_client_can_dispute_an_aggregate(world, votes, ruling, fee, slashed):
    world.go_to(*CLOSED, **WITH_PANEL).client.appeal(JOB, 1, 1, None)
    world.hear(*votes)
    assert (world.job.appeals[0].ruling, world.job.running) == (ruling, ruling == "upheld")
    job = world.settle()
    assert (job.payouts.get(ADDRESS["validator"], 0), job.slashed) == (fee, slashed)
    returned = 0 if ruling == "upheld" else APPEAL_BOND
    assert world.ledger.balances[ADDRESS["client"]] == job.refund + returned


@pytest.mark.parametrize("in_round", [False, True])
def test_a_client_can_convict_an_accepted_seat_without_harming_the_validator(world, in_round):
    world.go_to(*CLOSED, **WITH_PANEL).client.appeal(JOB, 1, 1, ADDRESS["t2"])
    if in_round:
        world.open()
    world.hear("overturned", "overturned")
    if in_round:
        assert world.job.pipelines[1].staffed
        world.commit()
        world.close()
    assert world.job.pipelines[1].trainers == (None,)
    job = world.settle()
    assert job.slashed == by_address(t2=BOND)
    assert ADDRESS["t2"] not in job.payouts
    assert job.payouts[ADDRESS["validator"]] == FEE * job.rounds_done


def test_missing_evidence_convicts_no_accepted_seat(world):
    world.go_to(*CLOSED, **WITH_PANEL).client.appeal(JOB, 1, 1, ADDRESS["t2"])
    world.hear("restored", "restored")
    assert (world.job.convicted, world.job.running) == (frozenset(), True)


def test_only_the_party_that_lost_can_appeal_and_only_once(world):
    world.go_to(*OPENED, **WITH_PANEL)
    world.stranger.commit(JOB, [world.signed("t0"), world.signed("t2")])
    world.seal()
    world.close(advance=False, t2="unverified")
    for caller, attempt, subject in [
        ("t0", 1, "t0"),  # Accepted.
        ("t1", 1, "t1"),  # Absent, with no commitment.
        ("t2", 2, "t2"),
        ("s1", 1, "t2"),
        ("client", 1, "t2"),
        ("client", 1, None),  # The attempt made no aggregate.
    ]:
        with refused("NotAppealable"):
            world[caller].appeal(JOB, 1, attempt, ADDRESS.get(subject))
    call = DEPLOYMENT.artifacts.function("appeal").encode((JOB, 1, 1, ADDRESS["t2"]))
    with pytest.raises(RevertError) as caught:
        world.t2.sender.send(world.reader.address, call, APPEAL_BOND - 1)
    assert DEPLOYMENT.explain("appeal", caught.value).name == "WrongAppealBond"
    world.t2.appeal(JOB, 1, 1, ADDRESS["t2"])
    with refused("AlreadyAppealed"):
        world.t2.appeal(JOB, 1, 1, ADDRESS["t2"])


def test_without_a_panel_there_is_no_appeal(world):
    world.go_to(*SEALED).close(t2="fraud")
    with refused("NotAppealable"):
        world.t2.appeal(JOB, 1, 1, ADDRESS["t2"])


def test_each_member_of_the_panel_has_one_vote(world):
    appeal_verdict(world, "fraud")
    with refused("NotOnPanel"):
        world.validator.vote(JOB, 1, Ruling.UPHELD)
    with refused("NotAVote"):
        world.hear("dismissed")
    world.hear("upheld")
    with refused("AlreadyVoted"):
        world.hear("upheld")
    world.p1.vote(JOB, 1, Ruling.UPHELD)
    with refused("AppealNotOpen"):
        world.p2.vote(JOB, 1, Ruling.RESTORED)
    assert world.job.appeals[0].votes == by_address(p0="upheld", p1="upheld")


def test_settlement_waits_for_the_window_and_the_last_appeal(world):
    world.go_to(*CLOSED, **WITH_PANEL).play_round(t2="fraud")
    job = world.job
    assert job.status is JobStatus.ENDED
    assert job.deadline == job.ended.timestamp + job.terms.appeal_window
    world.chain.now = job.deadline
    with refused("TooEarly"):
        world.stranger.settle(JOB)
    world.t2.appeal(JOB, 2, 1, ADDRESS["t2"])
    with refused("TooLate"):
        world.client.appeal(JOB, 1, 1, None)
    with refused("AppealsOpen"):
        world.stranger.settle(JOB)
    assert world.node("t2").locked == BOND
    world.hear("overturned", "overturned")
    world.stranger.settle(JOB)
    assert world.job.end_reason is EndReason.COMPLETED
    assert world.job.payouts[ADDRESS["t2"]] == 2 * WAGE["t2"]
    with refused("WrongStatus"):
        world.stranger.settle(JOB)
    with refused("WrongStatus"):
        world.client.appeal(JOB, 1, 1, None)
