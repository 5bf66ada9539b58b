"""Each test is a way to cheat that version 1 allowed."""

import pytest

from tdml.protocol.commitment import hash_secret
from tdml.protocol.state import EndReason
from tdml.protocol.terms import MAX_HOLD_SECONDS, MAX_PANEL_BOND_RATIO
from tdml_node.runtime.resignations import is_held_too_long
from tests.contracts.tester import GAS_PRICE_WEI
from tests.contracts.world import (
    ADDRESS,
    APPEAL_BOND,
    BOND,
    CLOSED,
    FEE,
    JOB,
    MIN_TIMEOUT,
    OPENED,
    PANEL_BOND,
    PANEL_FEE,
    REPORT,
    SEALED,
    SECRET,
    STAFFED,
    STAKE,
    VALIDATOR_BOND,
    WAGE,
    WITH_PANEL,
    WITH_POOL,
    WITH_STANDBY,
    addresses,
    by_address,
    only,
    refused,
)

pytestmark = only(2)

DAY = 24 * 3600
SEATS = addresses(*WAGE)


def paid_to(job, accounts):
    return sum(job.payouts.get(each, 0) + job.compensation.get(each, 0) for each in accounts)


def test_a_validator_that_pays_its_own_seats_for_nothing_does_not_keep_the_budget(world):
    """Honest panels vote `restored` when the validator shows no evidence."""
    world.go_to(*CLOSED, **WITH_PANEL).play_round()
    world.appeal("client")
    world.hear("restored", "restored", "restored")
    job = world.settle()
    assert (job.payouts, job.refund) == ({}, job.budget)
    assert job.slashed == by_address(validator=VALIDATOR_BOND)
    assert paid_to(job, SEATS) == 2 * sum(WAGE.values()) < VALIDATOR_BOND


def test_a_validator_cannot_empty_its_bond_by_losing_appeals_to_its_own_seats(world):
    costly = {"rounds": 1, "validator_bond": 21_000, "panel_fee": 3000, "appeal_bond": 9000}
    world.go_to(*SEALED, **WITH_PANEL, **costly).close(t0="unverified", t2="unverified")
    for name in ("t0", "t2", "client"):
        world.appeal(name)
        world.hear("restored", "restored", "restored")
    job = world.settle()
    assert job.refund == job.budget
    assert paid_to(job, SEATS) == sum(WAGE.values())


def test_a_client_with_one_friend_on_a_drawn_panel_does_not_train_for_free(world):
    world.go_to("volunteer", *CLOSED, **WITH_POOL).play_round()
    for subject in ("t2", None):
        world.appeal("client", 1, subject)
        world.hear("overturned", "upheld", "upheld")
    job = world.settle()
    assert job.payouts == by_address(validator=2 * FEE, **{n: 2 * w for n, w in WAGE.items()})
    assert job.slashed == {}


def test_a_panel_that_is_the_clients_friend_voids_only_the_wages_that_it_rules_on(world):
    world.go_to(*CLOSED, panel=addresses("p0"), panel_fee=0, appeal_bond=0).play_round()
    for subject in (*WAGE, None):
        world.appeal("client", 2, subject)
        world.hear("overturned")
    job = world.settle()
    assert job.payouts == by_address(**WAGE)
    assert job.refund == job.budget - sum(WAGE.values())


@pytest.mark.parametrize(
    "term",
    [f"{n}_timeout" for n in ("hire", "round", "judge", "challenge", "hearing")]
    + ["appeal_window"],
)
def test_no_deadline_is_shorter_than_the_deployments_floor(world, term):
    with refused("TermOutOfRange") as caught:
        world.post(**WITH_PANEL, **{term: MIN_TIMEOUT - 1})
    assert (caught.value.details["term"], caught.value.details["least"]) == (term, MIN_TIMEOUT)


def test_the_shortest_terms_leave_time_to_answer_on_a_12_second_chain(world):
    world.go_to(*SEALED, challenge_timeout=MIN_TIMEOUT).validator.challenge(JOB, ADDRESS["t2"], [0])
    world.chain.now += 24 * 12
    world.t2.answer(JOB, REPORT)
    world.close()
    assert world.job.earned[ADDRESS["t2"]] == WAGE["t2"]


@pytest.mark.parametrize("exit", ["wind_up", "cancel", "drop_job"])
def test_a_missed_challenge_is_not_paid_when_the_job_ends(world, exit):
    world.go_to(*SEALED).validator.challenge(JOB, ADDRESS["t2"], [0])
    world.pass_deadline()
    if exit == "wind_up":
        world.t2.wind_up(JOB)
    elif exit == "drop_job":
        world.validator.drop_job(JOB, "")
    else:
        world.client.cancel(JOB)
        world.close(t2="fraud")
    assert world.job.settled
    assert (paid_to(world.job, addresses("t2")), world.job.slashed[ADDRESS["t2"]]) == (0, BOND)


def test_a_client_can_appeal_a_cheat_that_was_outranked(world):
    world.go_to(*SEALED, **WITH_PANEL).close(t2="outranked")
    assert world.job.earned[ADDRESS["t2"]] == WAGE["t2"]
    world.appeal("client", 1, "t2")
    world.hear("overturned", "overturned", "overturned")
    job = world.settle()
    assert (paid_to(job, addresses("t2")), job.slashed) == (0, by_address(t2=BOND))


def test_a_server_cannot_move_a_wage_just_before_the_round_opens(world):
    with refused("NoVacancy"):
        world.go_to(*STAFFED).s0.staff(JOB, 0, addresses("t0", "t1"), [10_000, 0])
    world.play_round()
    assert world.job.earned[ADDRESS["t1"]] == WAGE["t1"]


def test_a_server_cannot_move_a_wage_by_making_a_vacancy_either(world):
    surveyed = world.go_to(*STAFFED).job.staffings
    world.t0.resign(JOB)
    world.s0.staff(JOB, 0, addresses("spare", "t1"), [10_000, 0])
    with refused("SeatsChanged"):
        world.validator.open_round(JOB, hash_secret(SECRET), [0, 1], surveyed)


def test_a_convicted_validator_cannot_be_named_again(world):
    world.go_to(*CLOSED, **WITH_PANEL).appeal("client")
    world.hear("overturned", "overturned", "overturned")
    assert not world.node("validator").admitted
    with refused("NotAdmitted"):
        world.post()
    assert ADDRESS["validator"] in world.settle().slashed


@pytest.mark.parametrize("steps", [OPENED, SEALED], ids=["training", "judging"])
def test_cancelling_just_before_the_close_saves_the_client_nothing(world, steps):
    world.go_to(*steps).client.cancel(JOB)
    assert (world.job.running, world.job.stopping) == (True, EndReason.CANCELLED)
    if steps is OPENED:
        world.commit()
    world.close()
    assert world.job.end_reason is EndReason.CANCELLED
    assert world.job.payouts == by_address(validator=FEE, **WAGE)


def test_a_seat_with_no_free_stake_and_only_gas_money_can_appeal(world):
    world.go_to(*SEALED, **WITH_PANEL).close(t2="fraud")
    world.t2.unstake(world.node("t2").free_stake)
    before = world.chain.balance(ADDRESS["t2"])
    receipt = world.t2.appeal(JOB, 1, 1, ADDRESS["t2"])
    assert before - world.chain.balance(ADDRESS["t2"]) == receipt.gas_used * GAS_PRICE_WEI
    assert world.job.appeals[0].bond == APPEAL_BOND


def test_a_validator_gains_nothing_by_losing_an_appeal_to_an_idle_seat_of_its_own(world):
    world.go_to(*SEALED, **WITH_PANEL).close(t2="absent")
    world.appeal("t2")
    world.hear("restored", "restored", "restored")
    job, own = world.settle(), addresses("validator", "t2")
    assert job.budget - job.refund == FEE + sum(WAGE.values()) - WAGE["t2"]
    assert paid_to(job, own) - job.slashed[own[0]] == FEE - 3 * PANEL_FEE


@pytest.mark.parametrize("first", [None, "upheld"], ids=["open", "lost"])
def test_a_seat_with_no_free_stake_can_appeal_its_conviction_after_another_appeal(world, first):
    world.go_to(*SEALED, **WITH_PANEL).close(t2="unverified")
    world.appeal("t2")
    if first:
        world.hear(first, first, first)
    world.t2.unstake(world.node("t2").free_stake)
    world.play_round(t2="fraud")
    world.appeal("t2", 2)
    world.hear("overturned", "overturned", "overturned")
    assert ADDRESS["t2"] not in world.job.convicted


@pytest.mark.parametrize(
    "wrong",
    [
        {"panel_fee": PANEL_BOND // MAX_PANEL_BOND_RATIO - 1},
        {"hearing_timeout": 30 * DAY + 1},
        {"challenge_timeout": 30 * DAY + 1},
    ],
    ids=str,
)
def test_volunteers_are_not_drawn_unpaid_or_held_for_months(world, wrong):
    with refused("TermOutOfRange") as caught:
        world.go_to("volunteer").post(**WITH_POOL, **wrong)
    assert {caught.value.details["term"]} == set(wrong)
    world.post(**WITH_PANEL, **wrong)


@pytest.mark.parametrize("how", ["extensions", "audits pending", "dismissed"])
def test_a_seat_that_is_leaving_is_held_for_60_days_at_most(world, how):
    long = dict.fromkeys(("judge_timeout", "hire_timeout"), 30 * DAY)
    world.go_to(*SEALED, rounds=5, validator_bond=110_000, **long, **WITH_PANEL)
    if how == "dismissed":
        world.close(audited=False)
        world.validator.dismiss(JOB, addresses("t2"), "")
    else:
        world.t2.resign(JOB)
    last = (world.job.resigned | world.job.left)[ADDRESS["t2"]] + MAX_HOLD_SECONDS
    for _ in range(2):
        world.chain.now = min(world.job.deadline - 10, last - DAY)
        if how == "extensions":
            world.validator.extend_deadline(JOB)
        elif world.job.current:
            world.close(audited=False)
        else:
            world.play_round(audited=False)
    assert not is_held_too_long(world.job, ADDRESS["t2"], world.chain.now)
    with refused("TooEarly"):
        world.t2.wind_up(JOB)
    world.pass_deadline(last)
    assert [is_held_too_long(world.job, each, last + 1) for each in SEATS].count(True) == 1
    with refused("TooEarly"):
        world.t0.wind_up(JOB)
    world.t2.wind_up(JOB)
    world.settle()
    assert world.reader.funds(ADDRESS["t2"])[:2] == (STAKE, 0)


def test_a_close_answers_the_standby_so_that_it_takes_over_nothing_unseen(world):
    world.go_to(*SEALED, **WITH_STANDBY).standby.query_validator(JOB)
    world.pass_deadline(world.job.query_deadline)
    world.close(audited=False)
    assert world.job.query_deadline is None
    with refused("TooEarly"):
        world.standby.take_over(JOB)
