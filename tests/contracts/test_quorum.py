"""A round that goes on without its slowest pipelines, and what becomes of their work."""

import pytest
from msgspec.structs import replace

from tdml.chain.v2.late_work import after_close
from tdml.protocol.commitment import hash_secret
from tdml.protocol.state import EndReason, JobStatus
from tdml.protocol.terms import Verdict
from tests.contracts.world import (
    ADDRESS,
    FEE,
    JOB,
    LATE,
    LATE_SECRET,
    OPENED,
    PANEL_FEE,
    REPORT,
    SEALED,
    SECRET,
    WAGE,
    WITH_PANEL,
    WITH_QUORUM,
    WITH_STANDBY,
    addresses,
    by_address,
    only,
    refused,
)

pytestmark = only(2)

HALF = {"s0": 500, "t0": 1351, "t1": 3152}
IN_TIME = {"s1": WAGE["s1"], "t2": WAGE["t2"]}
LEFT_BEHIND = (*LATE, "close")
COMMITTED_LATE = (*LEFT_BEHIND, "commit_late")


def test_late_work_is_paid_its_share_after_later_rounds_have_closed(world):
    world.go_to(*LEFT_BEHIND, **WITH_QUORUM, rounds=4, validator_bond=100_000)
    with refused("PipelineBusy"):
        world.validator.open_round(JOB, hash_secret(SECRET), [0, 1])
    world.play_round()
    world.open()
    world.commit_late()
    world.close_late()
    world.check_ledger()
    (work,) = world.job.late_history
    assert (work.round, work.wages, world.job.current.round) == (1, by_address(**HALF), 3)
    assert world.job.history[0].late_pipelines == (0,)
    assert world.job.attempt(1, 1, ADDRESS["t0"]) == work != world.job.attempt(1, 1)
    assert world.ledger.totals_of(ADDRESS["t0"]).verdicts == {Verdict.LATE: 1}
    with refused("NotLate"):
        world.validator.close_late(JOB, 0, LATE_SECRET, REPORT, work.outcome.verdicts)

    world.commit()
    world.close()
    world.open()
    assert [each.index for each in world.job.current.pipelines] == [0, 1]
    assert set(world.job.current.previous_updates).isdisjoint(addresses("t0", "t1"))


def test_only_the_validator_goes_on_and_only_with_a_quorum_that_has_committed(world):
    world.go_to(*OPENED, **WITH_QUORUM)
    hashed = hash_secret(LATE_SECRET)
    with refused("NotCommitted"):
        world.leave_behind(0)
    world.commit_in_time()
    with refused("NotValidator"):
        world.s1.declare_quorum(JOB, {0: hashed})
    with refused("BelowQuorum"):
        world.leave_behind(0, 1)
    with refused("NoSuchPipeline"):
        world.leave_behind(2)
    world.go_to(*OPENED).commit_in_time()
    with refused("NoQuorum"):
        world.leave_behind(0)


def test_a_quorum_need_not_wait_for_a_server_whose_trainers_have_committed(world):
    world.go_to(*OPENED, **WITH_QUORUM).commit_in_time()
    world.t0.commit(JOB, [world.signed("t0"), world.signed("t1")])
    world.validator.declare_quorum(JOB, {})
    world.close()
    assert world.job.history[0].wages.keys() == set(addresses("t0", "t1", "s1", "t2"))


@pytest.mark.parametrize("terms", [{"quorum": 3}, {"quorum": 1, "servers_commit": True}], ids=str)
def test_a_quorum_that_cannot_work_is_refused_at_the_posting(world, terms):
    with refused("TermOutOfRange"):
        world.post(**terms)


def test_a_pipeline_that_committed_and_is_still_uploading_can_be_left_behind(world):
    world.go_to(*SEALED, **WITH_QUORUM).leave_behind(0)
    assert world.job.open_late[0].sealed
    assert set(world.job.current.commitments) == {ADDRESS["t2"]}
    with refused("WrongStatus"):
        world.close_late()
    world.close()
    world.close_late()
    assert world.job.late_history[0].wages == by_address(**HALF)

    world.go_to(*SEALED, **WITH_QUORUM).validator.challenge(JOB, ADDRESS["t0"], [0])
    with refused("AlreadyChallenged"):
        world.leave_behind(0)


def test_late_work_has_its_own_secret_which_stays_in_until_it_is_sealed(world):
    world.go_to(*LEFT_BEHIND, **WITH_QUORUM)
    with refused("WrongStatus"):
        world.close_late()
    with refused("TooEarly"):
        world.stranger.seal_late(JOB, 0)
    with refused("BadSignature"):
        world.s0.commit(JOB, [world.signed("t0", model=world.job.model)])
    with refused("WrongAttempt"):
        world.s0.commit(JOB, [world.signed("t0", round=2)])
    world.commit_late()
    with refused("WrongSecret"):
        world.close_late(secret=SECRET)


def test_work_that_misses_the_round_timeout_is_absent(world):
    world.go_to(*LEFT_BEHIND, **WITH_QUORUM)
    world.pass_deadline(world.job.open_late[0].commit_deadline)
    world.stranger.seal_late(JOB, 0)
    with refused("AlreadySealed"):
        world.commit_late()
    with refused("VerdictNotAllowed"):
        world.close_late(t0="late")
    world.close_late()
    assert world.job.late_history[0].wages == {}


@pytest.mark.parametrize("verdict", ["accepted", "outranked"])
def test_late_work_cannot_be_judged_as_if_it_were_in_time(world, verdict):
    with refused("VerdictNotAllowed"):
        world.go_to(*COMMITTED_LATE, **WITH_QUORUM).close_late(t0=verdict)


@pytest.mark.parametrize("verdict", ["absent", "unverified", "fraud"])
def test_a_quorum_that_is_not_paid_costs_the_late_nothing(world, verdict):
    world.go_to(*LATE, **WITH_QUORUM).close(advance=False, t2=verdict)
    world.commit_late()
    world.close_late()
    assert world.job.late_history[0].wages == by_address(**{name: WAGE[name] for name in HALF})


def test_a_late_cheat_is_slashed_and_its_earlier_rounds_can_be_rolled_back(world):
    world.go_to(*SEALED, "close", "open", **WITH_QUORUM, rounds=3).commit_in_time()
    world.leave_behind(0)
    world.close()
    world.commit_late()
    world.close_late(t0="fraud")
    world.open()
    world.commit()
    world.close(advance=False, rollback=(1, "t0"))
    job = world.settle()
    assert (job.rounds_done, job.slashed) == (0, by_address(t0=job.terms.bond))


def test_a_late_seat_is_convicted_by_a_second_commitment_or_a_missed_challenge(world):
    world.go_to(*COMMITTED_LATE, **WITH_QUORUM).open()
    deadline = world.job.deadline
    world.stranger.commit(JOB, [world.signed("t0", b"other")])
    for name in ("t0", "t1"):
        world.validator.challenge(JOB, ADDRESS[name], [0])
    world.t0.answer(JOB, REPORT)
    with refused("ChallengePending"):
        world.close_late(t0="fraud")
    world.pass_deadline(world.job.open_late[0].challenges[ADDRESS["t1"]].deadline)
    world.close_late(t0="fraud", t1="fraud")
    assert (world.job.convicted, world.job.deadline) == (set(addresses("t0", "t1")), deadline)


def test_a_late_seat_can_be_neither_dismissed_nor_leave_before_its_audit(world):
    world.go_to(*COMMITTED_LATE, **WITH_QUORUM)
    with refused("PipelineBusy"):
        world.validator.dismiss(JOB, addresses("t0"), "")
    world.t0.resign(JOB)
    assert world.job.seat(ADDRESS["t0"])
    world.close_late()
    assert world.job.barred == {ADDRESS["t0"]}


def test_an_appeal_of_late_work_is_over_its_share_and_no_more(world):
    world.go_to(*COMMITTED_LATE, **WITH_QUORUM | WITH_PANEL).close_late(t1="unverified")
    with refused("NotAppealable"):
        world.appeal("t0")
    world.appeal("t1")
    world.hear(*["overturned"] * 3)
    world.appeal("client", subject="t0")
    world.hear(*["overturned"] * 3)
    job = world.settle()
    assert (job.appeals[0].wage_restored, job.appeals[1].wage_voided) == (HALF["t1"], HALF["t0"])
    assert job.slashed == by_address(validator=3 * PANEL_FEE + HALF["t1"], t0=job.terms.bond)


@pytest.mark.parametrize("ending", ["completed", "cancelled", "abandoned"])
def test_a_job_ends_with_the_last_of_its_late_work(world, ending):
    world.go_to(*LEFT_BEHIND, **WITH_QUORUM, rounds=1 if ending == "completed" else 2)
    if ending == "abandoned":
        world.validator.abandon(JOB, "Enough.")
    world.client.cancel(JOB)
    world.check_ledger()
    assert (world.job.finishing, world.job.status) == (True, JobStatus.HIRING)
    assert world.job.deadline > world.job.open_late[0].judge_deadline
    with refused("NoMoreRounds"):
        world.open()
    world.commit_late()
    world.close_late()
    job = world.job
    assert (job.end_reason, job.end_note) == (ending, "Enough." * (ending == "abandoned"))
    assert job.payouts == by_address(validator=FEE, **HALF | IN_TIME)


def test_late_work_that_is_not_judged_in_time_is_paid_by_the_validator(world):
    world.go_to(*COMMITTED_LATE, **WITH_QUORUM, rounds=1)
    with refused("TooEarly"):
        world.t0.drop_late(JOB, 0)
    world.pass_deadline(world.job.open_late[0].judge_deadline)
    world.t0.drop_late(JOB, 0)
    job = world.job
    assert (job.end_reason, job.compensation) == (EndReason.COMPLETED, by_address(**HALF))
    assert job.payouts == by_address(validator=FEE, **IN_TIME)
    assert job.slashed == by_address(validator=sum(HALF.values()))


@pytest.mark.parametrize("rounds", [1, 2])
def test_an_attempt_that_is_slow_to_judge_does_not_use_up_the_time_of_its_late_work(world, rounds):
    world.go_to(*LATE, "commit_late", **WITH_QUORUM, rounds=rounds)
    world.pass_deadline(world.job.open_late[0].judge_deadline)
    world.validator.extend_deadline(JOB)
    world.close()
    world.check_ledger()
    job = world.job
    due = job.history[0].outcome.at.timestamp + job.terms.judge_timeout
    assert job.open_late[0].judge_deadline == due
    assert rounds > 1 or job.deadline > due
    with refused("TooEarly"):
        world.t0.drop_late(JOB, 0)
    world.close_late(t0="fraud")
    assert world.job.compensation == {}


def test_the_close_of_its_attempt_gives_late_work_no_more_time_to_commit(world):
    world.go_to(*LATE, **WITH_QUORUM).pass_deadline(world.job.open_late[0].commit_deadline)
    world.close()
    world.stranger.seal_late(JOB, 0)
    world.check_ledger()
    assert world.job.open_late[0].sealed


def test_a_takeover_pays_each_seat_once_for_the_work_that_it_drops(world):
    world.go_to(*LATE, "commit_late", **WITH_QUORUM | WITH_STANDBY).pass_deadline(10**10)
    with refused("WrongStatus"):
        world.t0.drop_late(JOB, 0)
    world.standby.take_over(JOB)
    assert (world.job.open_work, world.job.compensation) == ((), by_address(**HALF | IN_TIME))
    world.play_round()
    assert len(world.settle().history[-1].pipelines) == 2


def test_the_least_budget_covers_late_work_that_a_rollback_has_undone(world):
    world.go_to(*LEFT_BEHIND, **WITH_QUORUM, reserve=0, bond=0)
    assert world.job.reserve == 0
    world.open()
    world.commit()
    world.close(advance=False, rollback=(1, "t2"), t2="fraud")
    assert world.job.finishing
    world.commit_late()
    world.close_late()
    job = world.job
    paid = {name: job.payouts[ADDRESS[name]] for name in HALF}
    assert (job.end_reason, paid) == (EndReason.OUT_OF_RESERVE, HALF)


def test_late_work_is_not_taken_for_that_of_an_attempt_opened_in_the_same_transaction(world):
    job = world.go_to(*LEFT_BEHIND, **WITH_QUORUM).job
    second = replace(job.history[0], round=2)
    job = replace(job, history=(*job.history, second))
    later = replace(second.outcome.at, timestamp=job.open_late[0].judge_deadline)
    assert after_close(job, later).open_late == job.open_late
    assert job.late_work_of(second) == []
