import math

import pytest

from tdml.chain.abi import NOBODY
from tdml.chain.refusals import ContractError
from tdml.core import digest_of
from tdml.protocol.state import EndReason, JobStatus
from tdml.protocol.terms import BPS, MAX_CHALLENGED_SEGMENTS, Verdict
from tests.contracts.verdicts import allowed_verdicts
from tests.contracts.world import (
    ADDRESS,
    CLOSED,
    FEE,
    JOB,
    OPENED,
    REPORT,
    RESERVE,
    SEALED,
    SECRET,
    STAKE,
    WAGE,
    addresses,
    by_address,
    only,
    refused,
)

MODEL = digest_of(b"next model")
ALL_ACCEPTED = by_address(**dict.fromkeys(WAGE, Verdict.ACCEPTED))


def test_closing_records_the_outcome_and_pays_sound_seats(world):
    world.go_to(*SEALED)
    verdicts = ALL_ACCEPTED | by_address(t0=Verdict.OUTRANKED, t1=Verdict.UNVERIFIED)
    world.validator.close_round(JOB, SECRET, MODEL, REPORT, True, 0.1, verdicts, by_address(t1=7))
    attempt = world.job.attempts[0]
    outcome = attempt.outcome
    assert (outcome.secret, outcome.model, outcome.report) == (SECRET, MODEL, REPORT)
    assert (outcome.loss, outcome.verdicts) == (0.1, verdicts)
    assert outcome.reasons == by_address(s0=0, t0=0, t1=7, s1=0, t2=0)
    assert attempt.wages == by_address(**{name: WAGE[name] for name in WAGE if name != "t1"})
    assert (world.job.model, world.job.next_attempt) == (MODEL, (2, 1))
    assert world.job.reserve == RESERVE + WAGE["t1"] + 1


def test_a_close_needs_the_secret_and_one_verdict_for_each_seat(world):
    def close(secret=SECRET, verdicts=ALL_ACCEPTED, caller="validator"):
        world[caller].close_round(JOB, secret, MODEL, REPORT, True, None, verdicts)

    world.go_to(*OPENED)
    with refused("WrongStatus"):
        close()
    world.go_to(*SEALED)
    with refused("NotValidator"):
        close(caller="client")
    with refused("WrongSecret"):
        close(secret=bytes(32))
    fewer = dict(list(ALL_ACCEPTED.items())[1:])
    with refused("WrongVerdictCount"):
        close(verdicts=fewer)
    with refused("NotInRound"):
        close(verdicts=fewer | by_address(spare=Verdict.FRAUD))

    five_wages = [(ADDRESS["t2"], Verdict.ACCEPTED, 0, BPS)] * 5
    with refused("VerdictsOutOfOrder"):
        world.validator._close(JOB, (SECRET, MODEL, REPORT, True, 0, True, 0, NOBODY), five_wages)


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("t2", {"accepted", "outranked", "unverified", "absent", "fraud"}),
        ("s1", {"accepted", "outranked", "fraud"}),
        ("t0", {"absent"}),
        ("s0", {"absent", "fraud"}),
    ],
    ids=["committed trainer", "delivered server", "idle trainer", "idle server"],
)
def test_the_chain_limits_verdicts_as_python_predicts(world, name, allowed):
    world.go_to(*OPENED).s1.commit(JOB, [world.signed("t2")])
    world.seal()
    attempt, sealed = world.job.current, world.chain.snapshot()
    known = set(Verdict) - {Verdict.LATE} if world.version == 1 else set(Verdict)
    seat, errors = attempt.seat(ADDRESS[name]), {}
    assert allowed_verdicts(attempt, seat, world.chain.now) == allowed
    for verdict in known:
        try:
            world.close(**{name: verdict})
        except ContractError as error:
            errors[verdict] = error.name
        world.chain.restore(sealed)
    assert errors == dict.fromkeys(known - allowed, "VerdictNotAllowed")


def test_fraud_costs_the_seat_its_place_its_wages_and_its_bond(world):
    world.go_to(*CLOSED).play_round(t2="fraud")
    job = world.job
    assert job.pipelines[1].trainers == (None,)
    assert ADDRESS["t2"] not in job.payouts
    assert job.refund == RESERVE + 2 + 2 * WAGE["t2"]
    assert job.slashed == by_address(t2=job.terms.bond)
    assert world.reader.funds(ADDRESS["t2"]) == (STAKE - job.terms.bond, 0, 0)
    assert world.ledger.burnt == job.terms.bond


def test_a_retry_keeps_the_model_and_is_paid_from_the_reserve(world):
    world.go_to(*SEALED).close(advance=False, loss=math.inf)
    job = world.job
    assert (job.model, job.next_attempt) == (job.terms.model, (1, 2))
    assert job.attempts[0].outcome.loss is None
    fee = 0 if world.version == 1 else FEE
    assert job.reserve == RESERVE - sum(WAGE.values()) - fee
    assert job.earned.get(ADDRESS["validator"], 0) == fee
    world.play_round()
    assert world.job.attempt(1, 2).outcome.advanced


@pytest.mark.parametrize(
    ("terms", "reason"),
    [({"max_attempts": 1}, EndReason.OUT_OF_ATTEMPTS), ({"reserve": 0}, EndReason.OUT_OF_RESERVE)],
)
def test_a_job_that_cannot_retry_ends_with_its_last_good_model(world, terms, reason):
    good = world.go_to(*CLOSED, **terms).job.model
    world.play_round(advance=False)
    job = world.job
    assert (job.status, job.end_reason, job.model) == (JobStatus.SETTLED, reason, good)
    fees = FEE if world.version == 1 else 2 * FEE
    assert job.payouts == by_address(validator=fees, **{n: 2 * wage for n, wage in WAGE.items()})


def test_only_the_validator_challenges_a_committed_seat_once_after_sealing(world):
    world.go_to(*OPENED).s1.commit(JOB, [world.signed("t2")])
    with refused("WrongStatus"):
        world.validator.challenge(JOB, ADDRESS["t2"], [0])
    world.seal()
    with refused("NotValidator"):
        world.s1.challenge(JOB, ADDRESS["t2"], [0])
    with refused("NotCommitted"):
        world.validator.challenge(JOB, ADDRESS["t0"], [0])
    world.validator.challenge(JOB, ADDRESS["t2"], [9, 0, MAX_CHALLENGED_SEGMENTS - 1])
    with refused("AlreadyChallenged"):
        world.validator.challenge(JOB, ADDRESS["t2"], [1])
    challenge = world.job.current.challenges[ADDRESS["t2"]]
    assert challenge.segments == (0, 9, MAX_CHALLENGED_SEGMENTS - 1)
    assert world.job.deadline == challenge.deadline + world.job.terms.judge_timeout


def test_a_server_can_be_challenged_only_over_a_commitment_of_its_own(world):
    assert ADDRESS["s0"] in world.go_to(*SEALED).job.current.delivered
    with refused("NotCommitted"):
        world.validator.challenge(JOB, ADDRESS["s0"], [0])
    world.go_to(*SEALED, servers_commit=True).validator.challenge(JOB, ADDRESS["s0"], [0])
    assert set(world.job.current.challenges) == {ADDRESS["s0"]}


def test_an_answer_in_time_lifts_the_challenge_for_that_attempt_alone(world):
    world.go_to(*SEALED).validator.challenge(JOB, ADDRESS["t0"], [3])
    world.chain.now = world.job.current.challenges[ADDRESS["t0"]].deadline
    with refused("ChallengePending"):
        world.close(t0="fraud")
    with refused("NotChallenged"):
        world.t1.answer(JOB, REPORT)
    world.t0.answer(JOB, REPORT)
    with refused("NotChallenged"):
        world.t0.answer(JOB, MODEL)
    assert world.job.current.challenges[ADDRESS["t0"]].answer == REPORT
    world.close()
    world.open()
    world.commit()
    world.validator.challenge(JOB, ADDRESS["t0"], [3])
    with refused("ChallengePending"):
        world.close()


def test_a_missed_challenge_forces_fraud(world):
    world.go_to(*SEALED).validator.challenge(JOB, ADDRESS["t0"], [3])
    attempt = world.job.current
    seat, deadline = attempt.seat(ADDRESS["t0"]), attempt.challenges[ADDRESS["t0"]].deadline
    assert allowed_verdicts(attempt, seat, deadline) == set()
    assert allowed_verdicts(attempt, seat, deadline + 1) == {Verdict.FRAUD}
    world.pass_deadline(deadline)
    with refused("TooLate"):
        world.t0.answer(JOB, REPORT)
    with refused("VerdictNotAllowed"):
        world.close(t0="absent")
    world.close(t0="fraud")
    assert world.job.convicted == world.job.barred == set(addresses("t0"))


@only(2)
def test_late_work_and_low_usage_earn_a_part_of_the_wage(world):
    world.go_to(*SEALED, quorum=1, late_share_bps=2500, metered_bps=8000).leave_behind(1)
    with refused("TermOutOfRange"):
        world.close(usage={"t1": BPS + 1})
    world.close(usage={"t1": 5000, "s0": 0})
    world.close_late(usage={"s1": 0})
    (attempt,), (late,) = world.job.history, world.job.late_history
    assert attempt.wages == by_address(s0=200, t0=WAGE["t0"], t1=3782)
    assert late.wages == by_address(s1=50, t2=2251)
    assert world.job.wage(attempt, attempt.seat(ADDRESS["t1"])) == 3782


@only(2)
def test_a_validator_can_extend_its_deadline_a_few_times(world):
    world.go_to(*SEALED)
    with refused("NotValidator"):
        world.t0.extend_deadline(JOB)
    for _ in range(world.job.terms.rounds + 2):
        now = world.chain.now = world.job.deadline
        world.validator.extend_deadline(JOB)
        assert world.job.deadline == now + world.job.terms.judge_timeout
    with refused("TermOutOfRange"):
        world.validator.extend_deadline(JOB)


@only(2)
def test_a_validator_earns_no_fee_for_an_attempt_with_no_work_in_it(world):
    world.go_to(*OPENED).seal()
    world.close(advance=False)
    assert (world.job.earned, world.job.reserve) == ({}, RESERVE)
