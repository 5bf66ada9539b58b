"""Who may appeal, and what each ruling changes, in version 2."""

import pytest

from tdml.chain.abi import NOBODY
from tdml.protocol.state import EndReason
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

LOCKED = BOND + APPEAL_BOND


def appeal_verdict(world, verdict, **terms):
    world.go_to(*SEALED, **WITH_PANEL, **terms).close(t2=verdict)
    world.appeal("t2")


def panel_fees(job):
    return [job.compensation.get(member, 0) for member in addresses(*PANEL)]


def test_a_lost_appeal_pays_the_members_that_were_right_and_burns_the_rest(world):
    appeal_verdict(world, "fraud")
    world.hear("upheld", "overturned", "upheld")
    job = world.settle()
    assert (job.slashed, panel_fees(job)) == (by_address(t2=BOND), [PANEL_FEE, 0, PANEL_FEE])
    assert world.ledger.burnt == LOCKED - 2 * PANEL_FEE
    assert world.reader.funds(ADDRESS["t2"]) == (STAKE - LOCKED, 0, 0)


@pytest.mark.parametrize(
    ("verdict", "ruling"),
    [
        ("unverified", "restored"),
        ("absent", "overturned"),
        ("fraud", "dismissed"),
    ],
)
def test_a_seat_that_wins_is_made_whole_and_the_validator_pays_the_panel(world, verdict, ruling):
    appeal_verdict(world, verdict)
    world.hear(ruling, ruling, ruling)
    assert (world.job.running, world.job.appeals[0].won) == (True, True)
    job = world.settle()
    restored = job.appeals[0].wage_restored
    assert restored == WAGE["t2"]
    assert job.slashed == by_address(validator=3 * PANEL_FEE + restored)
    assert job.budget - job.refund == FEE + sum(WAGE.values()) - restored
    assert world.reader.funds(ADDRESS["t2"]) == (STAKE, 0, WAGE["t2"])


@pytest.mark.parametrize("ruling", ["restored", "overturned"])
def test_a_false_or_unproven_conviction_costs_the_validator_its_bond_and_the_job(world, ruling):
    appeal_verdict(world, "fraud")
    world.open()
    world.commit()
    world.hear(ruling, ruling, ruling)
    assert world.job.end_reason is EndReason.OVERTURNED
    job = world.settle()
    assert job.slashed == by_address(validator=VALIDATOR_BOND)
    assert job.budget - job.refund == sum(WAGE.values()) - WAGE["t2"]
    assert [world.node(name).balance for name in ("validator", "t2")] == [0, WAGE["t2"]]
    assert job.history[1].compensation == by_address(**{n: WAGE[n] for n in ("s0", "t0", "t1")})


def test_winning_back_a_wage_does_not_lift_a_later_conviction(world):
    appeal_verdict(world, "unverified")
    world.play_round(t2="fraud")
    world.hear("restored", "restored", "restored")
    job = world.settle()
    assert (job.slashed[ADDRESS["t2"]], job.payouts.get(ADDRESS["t2"])) == (BOND, None)


def test_each_appeal_of_a_wage_locks_a_bond_of_its_own(world):
    appeal_verdict(world, "unverified")
    world.play_round(t2="unverified")
    world.appeal("t2", 2)
    assert world.node("t2").locked == LOCKED + 2 * APPEAL_BOND
    for appeal in (1, 2):
        world.hear("restored", "restored", "restored", appeal=appeal)
    assert world.node("t2").locked == LOCKED
    world.settle()
    assert world.reader.funds(ADDRESS["t2"]) == (STAKE, 0, 2 * WAGE["t2"])


@pytest.mark.parametrize(
    ("votes", "ruling", "lost"),
    [
        (["upheld"] * 3, "upheld", APPEAL_BOND),
        (["dismissed"] * 3, "dismissed", 3 * PANEL_FEE),
        (["upheld", "overturned", "dismissed"], "dismissed", 3 * PANEL_FEE),
        ([], "dismissed", 0),
    ],
)
def test_a_client_that_does_not_win_changes_nothing(world, votes, ruling, lost):
    world.go_to(*CLOSED, **WITH_PANEL).appeal("client")
    world.hear(*votes)
    assert (world.job.appeals[0].ruling, world.job.running) == (ruling, True)
    job = world.settle()
    assert (job.payouts, job.slashed) == (by_address(validator=FEE, **WAGE), {})
    assert world.ledger.balances[ADDRESS["client"]] == job.refund + APPEAL_BOND - lost


@pytest.mark.parametrize(
    ("subject", "votes"),
    [(None, ["overturned", "upheld", "restored"]), ("t2", ["restored"] * 3)],
    ids=["aggregate", "hidden evidence"],
)
def test_the_client_pays_only_for_the_rounds_before_one_that_falls(world, subject, votes):
    world.go_to(*CLOSED, **WITH_PANEL).play_round()
    world.appeal("client", 2, subject)
    world.hear(*votes)
    job = world.settle()
    assert job.budget - job.refund == sum(WAGE.values()) + FEE
    assert job.slashed == by_address(validator=VALIDATOR_BOND)
    assert [world.node(name).balance for name in WAGE] == [2 * wage for wage in WAGE.values()]
    assert world.ledger.balances[ADDRESS["client"]] == job.refund + APPEAL_BOND


def test_a_wage_that_was_withheld_does_not_raise_what_the_client_pays(world):
    world.go_to(*SEALED, **WITH_PANEL).close(t2="unverified")
    world.play_round()
    world.appeal("client", 2)
    world.hear("overturned", "overturned", "overturned")
    job = world.settle()
    assert job.budget - job.refund == sum(WAGE.values()) - WAGE["t2"] + FEE


def test_a_job_ends_once_lost_appeals_leave_its_validators_bond_too_small(world):
    terms = {"rounds": 3, "validator_bond": 61_542, "panel_fee": 3000, "appeal_bond": 9000}
    appeal_verdict(world, "unverified", **terms)
    world.hear("restored", "restored", "restored")
    world.play_round()
    assert (world.job.end_reason, world.job.rounds_done) == (EndReason.OUT_OF_RESERVE, 2)


@pytest.mark.parametrize("in_round", [False, True])
def test_a_client_can_convict_an_accepted_seat_without_harming_the_validator(world, in_round):
    world.go_to(*CLOSED, **WITH_PANEL).appeal("client", 1, "t2")
    if in_round:
        world.open()
    world.hear("overturned", "overturned", "overturned")
    if in_round:
        assert world.job.pipelines[1].staffed
        world.commit()
        world.close()
    assert world.job.pipelines[1].trainers == (None,)
    job = world.settle()
    assert (job.slashed, panel_fees(job)) == (by_address(t2=BOND), [PANEL_FEE] * 3)
    assert job.payouts.get(ADDRESS["t2"], 0) == (WAGE["t2"] if in_round else 0)
    assert job.payouts[ADDRESS["validator"]] == FEE * job.rounds_done


@pytest.mark.parametrize("ruling", ["upheld", "restored"])
def test_the_validators_pay_depends_on_handing_the_model_over(world, ruling):
    world.go_to(*CLOSED, **WITH_PANEL, **WITH_STANDBY)
    with refused("NotAppealable"):
        world.client.demand_model(JOB)
    world.play_round()
    world.client.demand_model(JOB, b"round 2")
    assert world.job.appeals[0].evidence == b"round 2"
    world.hear(ruling, ruling, ruling)
    job = world.settle()
    assert [world.node(name).balance for name in WAGE] == [2 * wage for wage in WAGE.values()]
    fees = [world.node(name).balance for name in ("validator", "standby")]
    assert fees == ([2 * FEE, 400] if ruling == "upheld" else [0, 0])
    assert (job.refund == job.budget) == (ruling == "restored")


def test_only_the_party_that_lost_can_appeal_and_only_once(world):
    world.go_to(*OPENED, **WITH_PANEL)
    world.stranger.commit(JOB, [world.signed("t0"), world.signed("t2")])
    world.seal()
    world.close(advance=False, t2="unverified")
    for caller, attempt, subject in [
        ("t0", 1, "t0"),  # Accepted.
        ("t1", 1, "t1"),  # Absent, with no commitment.
        ("t2", 2, "t2"),
        ("client", 1, "t2"),
        ("client", 2, None),
    ]:
        with refused("NotAppealable"):
            world.appeal(caller, 1, subject, attempt)
    for subject in (ADDRESS["t2"], NOBODY):
        with refused("NotAppealable"):
            world.s1._send("appeal", JOB, (1, 1, subject), b"")
    with refused("WrongAmount"):
        world.client._send("appeal", JOB, (1, 1, NOBODY), b"", value=APPEAL_BOND - 1)
    world.appeal("t2")
    with refused("AlreadyAppealed"):
        world.appeal("t2")


def test_without_a_panel_there_is_no_appeal(world):
    world.go_to(*SEALED).close(t2="fraud")
    with refused("NotAppealable"):
        world.appeal("t2")


def test_settlement_waits_for_the_window_and_the_last_appeal(world):
    world.go_to(*CLOSED, **WITH_PANEL).play_round(t2="fraud")
    world.chain.now = world.job.ended.timestamp + world.job.terms.appeal_window
    with refused("TooEarly"):
        world.stranger.settle(JOB)
    world.appeal("t2", 2)
    with refused("TooLate"):
        world.appeal("client")
    with refused("AppealsOpen"):
        world.stranger.settle(JOB)
    world.hear("overturned", "overturned", "overturned")
    world.stranger.settle(JOB)
    assert world.node("t2").balance == 2 * WAGE["t2"]
    with refused("WrongStatus"):
        world.appeal("client")
