"""What counts towards a quorum, and how work is judged once its round has gone on without it."""

from contextlib import closing
from dataclasses import replace
from threading import Semaphore
from unittest.mock import patch

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import STAMP
from tdml.judging.combiner import Inspection
from tdml.judging.hearing import late_work_to_review, opinion_from_evidence, seats_to_replay
from tdml.judging.judge import Judge
from tdml.judging.review import Review
from tdml.modes.local_sgd.mode import LocalSgdCombiner
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AppealState
from tdml.protocol.terms import Ruling, Verdict
from tdml.receipts.verification import _Verifier
from tdml.training.evaluation import Score
from tests.judging.arenas import arena, played
from tests.scheduling.postings import job_for


def judge_of(attempt):
    return closing(Judge(attempt.context, attempt.secret, attempt.arena.executor))


def without(attempt, pipeline):
    return {
        a: each for a, each in attempt.deliveries.items() if a != attempt.seat(pipeline).address
    }


def late_work(attempt):
    """That of pipeline 0."""
    state, address = attempt.context.attempt, attempt.seat(0).address
    own = {"pipelines": state.pipelines[:1], "commitments": {address: state.commitments[address]}}
    return structs.replace(state, sealed=STAMP, late_event=1, **own)


def late_report(attempt, scores=None):
    address = attempt.seat(0).address
    deliveries = {address: attempt.deliveries[address]}, without(attempt, 0)
    with judge_of(attempt) as judge:
        return judge.decide_late(late_work(attempt), *deliveries, scores, attempt.trainers, {})


class PaidLateCheat:
    """A closed attempt and its late work, whose forgery no audit looked at."""

    def __init__(self, promised_audit_rate=0):
        attempt = played(where := arena(pipelines=2, audit_rate=0), {0: "false-profile"})
        self.executor, self.cheat = where.executor, attempt.seat(0)
        work, report = late_work(attempt), late_report(attempt)
        assert report.finding(self.cheat.address).verdict is Verdict.LATE
        notice = structs.replace(where.notice, audit_rate=promised_audit_rate)
        whole, attempt.context = attempt.context, replace(attempt.context, attempt=work)
        attempt.amend(over_event=3)
        self.late = replace(attempt.close(report).context, notice=notice), report
        attempt.context, attempt.deliveries = whole, without(attempt, 0)
        attempt.amend(pipelines=whole.attempt.pipelines[1:], late_pipelines=(0,), over_event=2)
        report = attempt.judge()
        self.in_time = attempt.close(report).context, report
        past = {"history": (attempt.context.attempt,), "late_history": (self.late[0].attempt,)}
        self.job = job_for(notice, whole.attempt.pipelines, (), contracts_version=2, **past)


@pytest.mark.parametrize("junk", ["nan", "zero", "gaussian"])
def test_junk_counts_towards_no_quorum(junk):
    attempt, scored = played(arena(), {0: junk}), Semaphore(0)
    with judge_of(attempt) as judge:
        assert judge.unsuspected(attempt.deliveries) == set()
        judge.look_at(attempt.deliveries, scored.release)
        assert all(scored.acquire(timeout=60) for _ in range(4))
        assert judge.unsuspected(attempt.deliveries) == {1, 2, 3}


def test_an_update_that_was_scored_and_left_behind_leaves_no_mark():
    attempt, scored = played(arena()), Semaphore(0)
    state = attempt.context.attempt
    sealed = structs.replace(state, pipelines=state.pipelines[1:], sealed=STAMP)
    with judge_of(attempt) as judge:
        judge.look_at(attempt.deliveries, scored.release)
        report = judge.decide(sealed, without(attempt, 0), attempt.trainers, {})
    assert (report.model, list(report.scores)) == (
        played(arena(), absent=[0]).judge().model,
        [1, 2, 3],
    )


def test_sound_late_work_has_its_draw_replayed_and_changes_no_model():
    report = late_report(played(where := arena()))
    server, trainer = report.findings
    assert server.reason is trainer.reason is Reason.LATE
    assert trainer.audit.exact and trainer.audit.replayed == trainer.sampled != ()
    assert (report.model, report.aggregated, list(report.scores)) == (where.start, (), [0])


def test_late_work_is_held_against_its_peers_even_when_nothing_is_drawn():
    _, trainer = late_report(played(arena(audit_rate=0), {0: "zero"})).findings
    assert trainer.suspicion and trainer.reason is Reason.REPLAY_MISMATCH


def test_a_late_loss_is_held_against_all_of_its_round_and_only_four_are_scored_again():
    losses = [2.0, 0.5, 0.6, 0.7, 0.8, 1.0, 1.2, 1.5, 1.8]
    scores, scored = dict(enumerate(map(Score, losses))), []

    def inspect(_, deliveries, pipeline, seed):
        scored.append(pipeline)
        return Inspection(scores[pipeline])

    def suspicion(**options):
        attempt = played(arena(pipelines=9, audit_rate=0), **options)
        with patch.object(LocalSgdCombiner, "inspect", inspect):
            return late_report(attempt, scores).findings[-1].suspicion

    assert suspicion() == ""
    assert sorted(scored) == [0, 1, 2, 3, 4]
    assert "validation loss" in suspicion(absent=range(5, 9))


@pytest.mark.parametrize(("audit_rate", "ruling"), [(1, Ruling.OVERTURNED), (0, Ruling.UPHELD)])
def test_a_late_convict_costs_the_validator_only_if_its_audit_was_drawn(audit_rate, ruling):
    case = PaidLateCheat(audit_rate)
    appeal = AppealState(2, case.job.client, 1, 1, None, 0, 0, STAMP)
    won = structs.replace(appeal, subject=case.cheat.address, ruling=Ruling.OVERTURNED)

    def after_conviction(block):
        earlier = structs.replace(won, resolved=structs.replace(STAMP, block=block))
        return structs.replace(case.job, appeals=(earlier,))

    assert late_work_to_review(case.job, appeal) == []
    assert late_work_to_review(after_conviction(appeal.filed.block + 1), appeal) == []
    job = after_conviction(appeal.filed.block)
    assert late_work_to_review(job, appeal) == [case.late[0].attempt]
    assert seats_to_replay(job, appeal) == [case.cheat]
    opinion = opinion_from_evidence(job, appeal, *case.in_time, case.executor, None, [case.late])
    assert opinion.ruling is ruling


@pytest.mark.parametrize("undone", [False, True])
def test_a_paid_late_forgery_fails_verification_unless_its_round_was_undone(undone):
    case = PaidLateCheat()
    job = structs.replace(case.job, history=(structs.replace(case.job.history[0], undone=undone),))
    context, _ = case.late
    verifier = _Verifier(None, job, job, context.spec, context.notice, case.executor, replay=True)
    verifier._review(Review(*case.late, case.executor))
    assert ["does not replay" in each for each in verifier._problems] == [True] * (not undone)
