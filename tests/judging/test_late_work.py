"""What counts towards a quorum, and how work is judged once its round has gone on without it."""

from contextlib import closing
from threading import Semaphore

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import STAMP
from tdml.judging.judge import Judge
from tdml.protocol.reasons import Reason
from tests.judging.arenas import arena, played


def judge_of(attempt):
    return closing(Judge(attempt.context, attempt.secret, attempt.arena.executor))


def without(attempt, pipeline):
    return {
        a: each for a, each in attempt.deliveries.items() if a != attempt.seat(pipeline).address
    }


def late_report(attempt):
    """On pipeline 0."""
    state, address = attempt.context.attempt, attempt.seat(0).address
    own = {"pipelines": state.pipelines[:1], "commitments": {address: state.commitments[address]}}
    work = structs.replace(state, sealed=STAMP, late_event=1, **own)
    deliveries = {address: attempt.deliveries[address]}, without(attempt, 0)
    with judge_of(attempt) as judge:
        return judge.decide_late(work, *deliveries, attempt.trainers, {})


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
