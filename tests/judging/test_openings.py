"""What it costs a trainer not to open its work, and that the judge's own losses cost it nothing."""

from contextlib import closing
from functools import cache

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.core import MissingBlobError, StorageError
from tdml.judging.consistency import finding_flaw
from tdml.judging.judge import Judge
from tdml.modes.local_sgd.inspection import inspect_update
from tdml.proof.executor import OutOfMemoryError, WorkerDiedError
from tdml.proof.replay import replay, replay_sample
from tdml.protocol.reasons import Reason
from tdml.training.parts import Snapshot
from tests.end_to_end.jobs import small_job
from tests.judging.arenas import (
    after,
    arena,
    auditor_of,
    findings,
    play,
    played,
    reasons,
    three_stages,
)


@cache
def halves():
    """Two of four segments are drawn, so that every audit needs a checkpoint."""
    return Arena(small_job(pipelines=2, rounds=4, audit_rate=0.5))


def test_a_trainer_that_opens_nothing_pays_for_the_replay_that_it_causes():
    attempt = play(Attempt(halves()))
    attempt.trainers.quiet.add(address := attempt.seat(0).address)
    report = attempt.judge()
    assert reasons(attempt, report) == [Reason.NOT_OPENED, Reason.AGGREGATED]
    assert not report.finding(address).verdict.paid
    assert attempt.trainers.challenged == [address]
    assert report.model == played(halves(), absent=[0]).judge().model


def test_opening_nothing_does_not_save_a_cheats_bond():
    attempt = play(Attempt(halves()), {0: "one-segment"})
    attempt.trainers.quiet.add(attempt.seat(0).address)
    assert reasons(attempt)[0] is Reason.REPLAY_MISMATCH


def test_a_trainer_that_opens_once_it_is_challenged_is_only_sampled(monkeypatch):
    attempt = play(Attempt(halves()))
    trainers, challenge = attempt.trainers, attempt.trainers.challenge
    trainers.quiet.add(attempt.seat(0).address)
    monkeypatch.setattr(trainers, "challenge", lambda *it: trainers.quiet.clear() or challenge(*it))
    late = findings(attempt, attempt.judge())[0]
    assert trainers.challenged and late.verdict.paid and late.audit.replayed == late.sampled


def test_a_trainer_that_refuses_and_then_misses_its_challenge_is_convicted(monkeypatch):
    attempt = play(Attempt(halves()))
    attempt.trainers.quiet.add(attempt.seat(0).address)
    monkeypatch.setattr(attempt.trainers, "challenge", lambda seat, digests: False)
    assert reasons(attempt)[0] is Reason.MISSED_CHALLENGE


def test_being_offline_is_excused_once_in_a_job_and_never_challenged():
    attempt, paid = Attempt(halves()), []
    for offline in (True, False, True):
        play(attempt).trainers.offline.update([attempt.seat(0).address] * offline)
        report = attempt.judge()
        assert not attempt.trainers.challenged
        paid.append([each.verdict.paid for each in findings(attempt, report)])
        attempt = attempt.following(report)
    assert paid == [[True, True], [True, True], [False, True]]
    assert findings(attempt, report)[0].reason is Reason.NOT_OPENED and report.aggregated == (1,)


def test_a_version_1_job_replays_and_pays_a_trainer_that_opens_nothing():
    where = Arena(small_job(pipelines=1, audit_rate=0.5), execution_version=1)
    attempt = play(Attempt(where))
    attempt.trainers.quiet.add(attempt.seat(0).address)
    report = attempt.judge()
    assert reasons(attempt, report) == [Reason.AGGREGATED] and not attempt.trainers.challenged
    assert report.format_version() == 1


def test_inputs_that_their_sender_shows_are_not_held_against_a_seat():
    attempt = played(three_stages(audit_rate=1))
    attempt.trainers.quiet.add(attempt.seat(0, 1).address)
    assert reasons(attempt) == [Reason.AGGREGATED] * 3 and not attempt.trainers.challenged


def test_a_validator_cannot_withhold_a_wage_for_a_refusal_without_a_challenge():
    attempt = play(Attempt(halves()))
    attempt.trainers.quiet.add((seat := attempt.seat(0)).address)
    report = attempt.judge()
    closed = attempt.close(report).context
    finding, outcome = report.finding(seat.address), closed.attempt.outcome
    assert finding_flaw(closed, outcome, seat, finding, None) is None
    attempt.amend(challenges={})
    assert "never challenged" in finding_flaw(attempt.context, outcome, seat, finding, None)
    excused = structs.replace(report, offline=(seat.address,))
    assert finding_flaw(attempt.context, outcome, seat, finding, excused) is None


def lose(monkeypatch, store, digest):
    """The blob is found damaged when it is read, and is deleted as a vault would."""
    get = store.get

    def read(wanted):
        if wanted == digest:
            monkeypatch.delitem(store._blobs, digest, raising=False)
        return get(wanted)

    monkeypatch.setattr(store, "get", read)


def own_blobs(attempt):
    where, delivery = attempt.arena, attempt.deliveries[attempt.seat(0).address]
    inbox = attempt.context.stores.artifacts
    return {
        "shard": (where.shards[0], where.spec.shards[0].digests[0]),
        "model": (where.models, Snapshot.read(where.start, where.models).parts[0]),
        "validation rows": (where.folds, where.spec.folds[0].digests[0]),
        "update": (inbox, next(iter(delivery.update.parts.values()))),
    }


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("blob", ["shard", "model", "validation rows", "update"])
def test_a_blob_that_the_judge_has_lost_is_an_error_and_no_verdict(blob, offline, monkeypatch):
    attempt = played(arena())
    attempt.trainers.offline.update([attempt.seat(0).address] * offline)
    with monkeypatch.context() as damaged:
        store, digest = own_blobs(attempt)[blob]
        lose(damaged, store, digest)
        with pytest.raises(MissingBlobError, match=digest):
            attempt.judge()
    assert not attempt.trainers.challenged
    assert all(each.verdict.paid for each in attempt.judge().findings)


@pytest.mark.parametrize("segments", [[1], range(4)])
def test_an_input_that_was_shown_and_then_lost_is_not_held_against_its_seat(segments, monkeypatch):
    attempt = played(three_stages())
    seat = attempt.seat(0, 1)
    digest = attempt.deliveries[seat.address].inputs([1])[0]
    lose(monkeypatch, attempt.context.stores.artifacts, digest)
    with pytest.raises(MissingBlobError, match=digest):
        auditor_of(attempt).audit(seat, segments)
    assert not attempt.trainers.challenged


def test_a_lost_shard_does_not_have_an_offline_pipeline_challenged_for_its_inputs(monkeypatch):
    attempt = played(where := three_stages())
    attempt.trainers.offline.update(attempt.wallets)
    lose(monkeypatch, where.shards[0], where.spec.shards[0].digests[0])
    with pytest.raises(MissingBlobError):
        auditor_of(attempt).audit(attempt.seat(0, 1), [1])
    assert not attempt.trainers.challenged


def test_a_lost_copy_of_a_state_that_was_handed_in_is_rebuilt():
    attempt = Attempt(Arena(small_job(pipelines=1, rounds=6, audit_rate=0.5)))
    for _ in range(4):
        attempt = after(play(attempt))
    fourth = attempt.trainers.earlier_round(4)
    (delivery,) = fourth.deliveries.values()
    del fourth.context.stores.artifacts._blobs[delivery.update.carried]
    play(attempt).trainers.offline.add(attempt.seat(0).address)
    assert auditor_of(attempt).audit(attempt.seat(0), range(4)).clears(4)
    assert not attempt.trainers.challenged


def fail(monkeypatch, executor, fault, when):
    run = executor.run

    def failing(function, *arguments, **options):
        if when(function, *arguments):
            raise fault("It is this machine's own.")
        return run(function, *arguments, **options)

    monkeypatch.setattr(executor, "run", failing)


@pytest.mark.parametrize(
    "work", [(replay, replay_sample), (inspect_update,)], ids=["replay", "score"]
)
@pytest.mark.parametrize("fault", [StorageError, WorkerDiedError, OutOfMemoryError])
def test_work_that_the_judges_machine_fails_is_an_error_and_no_verdict(fault, work, monkeypatch):
    attempt = played(where := arena())
    fail(monkeypatch, where.executor, fault, lambda function, *_: function in work)
    with pytest.raises(fault):
        attempt.judge()


def test_a_forged_update_that_kills_the_worker_which_scores_it_is_still_convicted(monkeypatch):
    attempt = played(where := arena(audit_rate=0), {0: "alie"})
    forged = attempt.deliveries[attempt.seat(0).address].update.parts

    def scores_it(function, *arguments):
        return function is inspect_update and arguments[2] == forged

    fail(monkeypatch, where.executor, WorkerDiedError, scores_it)
    assert reasons(attempt) == [Reason.REPLAY_MISMATCH, *[Reason.AGGREGATED] * 3]


def unscored(attempt):
    with closing(Judge(attempt.context, attempt.secret, attempt.arena.executor)) as judge:
        return judge.decide_unscored(
            attempt.context.attempt, attempt.deliveries, attempt.trainers, {}
        )


def test_a_job_that_fails_as_it_is_scored_still_has_its_seats_replayed():
    attempt = played(arena(audit_rate=0), {0: "one-segment"})
    report = unscored(attempt)
    assert reasons(attempt, report) == [Reason.REPLAY_MISMATCH, *[Reason.JOB_FAILED] * 3]
    assert (report.advanced, report.model) == (False, attempt.arena.start)


def test_a_job_that_kills_every_replay_too_is_closed_with_nobody_convicted(monkeypatch):
    attempt = played(where := arena())
    fail(monkeypatch, where.executor, WorkerDiedError, lambda function, *_: function is replay)
    assert reasons(attempt, unscored(attempt)) == [Reason.NO_EXACT_REPLAY] * 4
