"""Audits of rounds that begin from the optimizer state of the round before."""

from dataclasses import replace
from functools import cache

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.core import FormatError, digest_record
from tdml.core.blobs import JoinedBlobs, MemoryBlobs
from tdml.judging.audit import Auditor
from tdml.judging.carried_state import starting_blobs
from tdml.judging.review import Review
from tdml.proof.trace import Delivery, Leaf
from tdml.protocol.continuity import previous_updates
from tdml.protocol.reasons import Reason
from tdml.scheduling.validation import validate_spec
from tdml_client.terms import terms_of
from tests.end_to_end.jobs import small_job
from tests.judging.arenas import after, findings, play, reasons
from tests.training.harness import Trial

LAST = 3


@cache
def arena(stages=1, pipelines=3):
    settings = {"rounds": 9, "audit_rate": 0.25, "outer_momentum": 0}
    return Arena(small_job(stages=stages, pipelines=pipelines, **settings))


def forged_unseen(where, stage=0):
    """A second round, after a first in which no audit met the forged state of pipeline 0."""
    for seed in range(20):
        first = play(Attempt(where, seed=seed), {0: "forged-state"}, stage)
        report = first.judge()
        if not any(each.audit.failure for each in report.findings):
            return first.following(report)
    raise AssertionError("Every draw met the last segment.")


def audited(attempt, seat, segments):
    where = attempt.context, attempt.deliveries, attempt.arena.executor
    return Auditor(*where, attempt.trainers).audit(seat, segments)


def as_a_panel_would(attempt, report, seat, planted=()):
    """With no trainer to ask, and only the evidence that the validator must keep."""
    kept, artifacts = MemoryBlobs(), attempt.context.stores.artifacts
    for each in findings(attempt, report):
        for digest in (each.delivery, *each.evidence(attempt.deliveries[each.address]), *planted):
            kept.put(artifacts.get(digest))
    stores = replace(
        attempt.context.stores, artifacts=kept, carried=JoinedBlobs(MemoryBlobs(), kept)
    )
    attempt.close(report)
    context, earlier = replace(attempt.context, stores=stores), attempt.trainers.earlier_round
    return Review(context, report, attempt.arena.executor, earlier).replay(seat)


@pytest.mark.parametrize("stages", [1, 3])
def test_honest_rounds_replay_from_the_state_that_they_carry(stages):
    attempt = play(after(play(after(play(Attempt(arena(stages, 2)))))))
    report = attempt.judge()
    assert set(reasons(attempt, report)) <= {Reason.AGGREGATED, Reason.CLEARED}
    assert not any(finding.restarted for finding in report.findings)
    for seat in attempt.context.workers:
        assert attempt.context.previous_update(seat)
        found = as_a_panel_would(attempt, report, seat)
        assert found.exact and not found.failure


def test_the_state_travels_only_when_the_first_segment_is_drawn():
    attempt = play(after(play(Attempt(arena()))))
    seat, inbox = attempt.seat(0), attempt.context.stores.artifacts
    assert audited(attempt, seat, [1]).exact
    assert attempt.context.previous_update(seat) not in inbox
    assert audited(attempt, seat, [0]).exact
    assert [digest in inbox for digest in starting_blobs(attempt.context, seat)] == [True, True]


def test_a_forged_state_is_convicted_when_the_last_segment_is_drawn():
    attempt = play(Attempt(arena()), {0: "forged-state"})
    assert not audited(attempt, attempt.seat(0), range(LAST)).failure
    found = audited(attempt, attempt.seat(0), [LAST])
    assert (found.failure, found.fraud_proof.segment) == (Reason.REPLAY_MISMATCH, LAST)


@pytest.mark.parametrize(("stages", "stage"), [(1, 0), (2, 0), (2, 1)])
def test_a_forged_state_that_escaped_the_draw_is_convicted_once_it_does_harm(stages, stage):
    attempt = play(forged_unseen(arena(stages), stage))
    report, forger = attempt.judge(), attempt.seat(0, stage)
    assert report.finding(forger.address).reason is Reason.FORGED_STATE
    assert "in round 1, segment 3" in report.finding(forger.address).audit.detail
    assert [each.address for each in report.findings if each.audit.failure] == [forger.address]
    assert (report.rollback.round, report.rollback.seat) == (1, forger.address)
    # An accomplice can slip the forged state into the evidence, as parts of its own update.
    stores, state = attempt.context.stores, starting_blobs(attempt.context, forger)
    assert len(state) == 2
    for planted in ((), [stores.artifacts.put(stores.carried.get(each)) for each in state]):
        assert as_a_panel_would(attempt, report, forger, planted).failure is Reason.FORGED_STATE


def test_holding_a_forged_state_back_does_not_save_its_forger():
    attempt = play(forged_unseen(arena()))
    attempt.trainers.held[attempt.seat(0).address] = MemoryBlobs()  # it still answers on the chain
    assert audited(attempt, attempt.seat(0), [0]).failure is Reason.FORGED_STATE


def test_a_cheat_that_holds_its_honest_state_back_is_convicted_from_a_rebuilt_one():
    attempt = play(after(play(after(play(Attempt(arena()))))), {0: "sign-flip"})
    attempt.trainers.offline.add(attempt.seat(0).address)
    report = attempt.judge()
    assert reasons(attempt, report)[0] is Reason.REPLAY_MISMATCH
    assert not attempt.trainers.challenged
    assert as_a_panel_would(attempt, report, attempt.seat(0)).failure is Reason.REPLAY_MISMATCH


def test_a_trainer_cannot_start_from_another_state_than_it_committed_to():
    attempt = after(play(Attempt(arena())))
    due = attempt.context.attempt.previous_updates
    attempt.amend(previous_updates={})
    afresh = attempt.train(0)
    attempt.amend(previous_updates=due)
    attempt.hand_in(0, afresh)
    assert audited(attempt, attempt.seat(0), []).failure is Reason.MALFORMED_TRACE
    start = attempt.train(0).deliveries[0].leaves[0]
    disguised = structs.replace(
        afresh.deliveries[0], leaves=(start, *afresh.deliveries[0].leaves[1:])
    )
    attempt.hand_in(0, replace(afresh, deliveries=[disguised]))
    assert audited(attempt, attempt.seat(0), [0]).failure is Reason.REPLAY_MISMATCH


def test_a_pipeline_starts_afresh_as_a_whole_after_a_fault_or_a_new_trainer():
    first = play(Attempt(arena(2)), {0: "sign-flip"}, stage=1)
    second = play(after(first))
    assert [f.restarted for f in findings(second, second.judge())] == [True] * 2 + [False] * 4
    *others, last = second.context.attempt.pipelines
    changed = structs.replace(last, trainers=(last.trainers[0], others[0].trainers[1]))
    assert set(previous_updates(first.context.attempt, [*others, changed])) == set(
        others[1].trainers
    )


@pytest.mark.parametrize(("number", "rebuilt"), [(4, 3), (5, 0), (8, 3), (9, 0)])
def test_however_late_a_state_is_held_back_at_most_three_rounds_are_rebuilt(number, rebuilt):
    attempt = play(Attempt(where := arena(pipelines=1)))
    while attempt.context.attempt.round < number:
        attempt = play(after(attempt))
    attempt.trainers.held[attempt.seat(0).address], before = MemoryBlobs(), where.executor.segments
    assert audited(attempt, attempt.seat(0), range(LAST + 1)).exact
    assert where.executor.segments - before == (rebuilt + 1) * (LAST + 1)


def test_an_update_without_the_state_that_is_due_is_a_malformed_trace():
    attempt = after(play(after(play(after(play(Attempt(arena(pipelines=1))))))))
    (honest,) = (work := attempt.train(0)).deliveries
    update = structs.replace(honest.update, state_handed_in=False)
    leaves = (*honest.leaves[:-1], Leaf(digest_record(update)))
    attempt.hand_in(0, replace(work, deliveries=[Delivery(honest.numerics, leaves, update)]))
    assert audited(attempt, attempt.seat(0), []).failure is Reason.MALFORMED_TRACE


@pytest.mark.parametrize("settings", [{"mode": "gradient"}, {"train": "clinics"}])
def test_a_job_cannot_demand_state_of_seats_that_have_none_or_must_not_show_it(settings):
    prepared = Trial(job := small_job(**settings)).prepared
    spec, terms = prepared.spec, terms_of(job, prepared)
    validate_spec(spec, terms, prepared.notice)
    for interval in (1, 4) if "train" in settings else (None,):
        recipe = structs.replace(spec.recipe, carry_state=True, state_interval=interval)
        with pytest.raises(FormatError, match="optimizer state"):
            validate_spec(structs.replace(spec, recipe=recipe), terms, prepared.notice)
