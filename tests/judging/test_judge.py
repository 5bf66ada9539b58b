"""Whole rounds before the judge: who is convicted, who is paid, and what the model becomes."""

import pytest
import torch
from msgspec import structs

from benchmarks.byzantine.arena import Attempt
from benchmarks.byzantine.league import WHOLE
from tdml.judging.combiner import score_model
from tdml.proof import merkle
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Verdict
from tdml.training.data import join, read_chunk
from tests.contracts.verdicts import allowed_verdicts
from tests.judging.arenas import arena, findings, foreign, played, reasons, three_stages, weights

SOUND = [Reason.AGGREGATED] * 3


def with_rate(where, rate):
    [group] = where.spec.recipe.groups
    recipe = structs.replace(where.spec.recipe, groups=(structs.replace(group, lr=rate),))
    where.spec = structs.replace(where.spec, recipe=recipe)
    return where


def test_an_honest_round_pays_everyone_and_averages_the_top_k():
    attempt = played(where := arena())
    report = attempt.judge()
    worst = max(report.scores, key=lambda pipeline: report.scores[pipeline].loss)
    assert reasons(attempt, report) == [
        Reason.NOT_SELECTED if pipeline == worst else Reason.AGGREGATED for pipeline in range(4)
    ]
    assert all(finding.verdict.paid for finding in report.findings)
    for finding in findings(attempt, report):
        assert finding.audit.exact and finding.audit.replayed == finding.sampled
        assert len(finding.sampled) == 1
    kept = [attempt.deliveries[attempt.seat(p).address] for p in report.aggregated]
    changes = [where.change(each.update.parts, attempt.context.stores.artifacts) for each in kept]
    expected = {
        name: value + sum(change[name] for change in changes) / 3
        for name, value in weights(where, where.start).items()
    }
    torch.testing.assert_close(weights(where, report.model), expected)


@pytest.mark.parametrize("attack", WHOLE)
def test_a_wholly_forged_trace_is_convicted_at_once_and_leaves_no_mark(attack):
    attempt = played(arena(), {0: attack})
    report = attempt.judge()
    assert reasons(attempt, report) == [Reason.REPLAY_MISMATCH, *SOUND]
    assert report.model == played(arena(), absent=[0]).judge().model
    fraud_proof = findings(attempt, report)[0].audit.fraud_proof
    root = attempt.context.attempt.commitments[attempt.seat(0).address].commitment.trace
    assert merkle.includes(root, fraud_proof.claimed, fraud_proof.segment + 1, 6, fraud_proof.proof)


@pytest.mark.parametrize("attack", ["lazy", "one-segment", "one-segment-alie", "last-segment"])
def test_an_audit_rate_of_one_convicts_a_partial_forgery(attack):
    assert reasons(played(arena(audit_rate=1), {0: attack})) == [Reason.REPLAY_MISMATCH, *SOUND]


def test_a_hostile_majority_convicts_no_honest_seat():
    attempt = played(arena(), dict.fromkeys([0, 1, 2], "sign-flip"))
    report = attempt.judge()
    assert [each.verdict for each in findings(attempt, report)] == [
        *[Verdict.FRAUD] * 3,
        Verdict.ACCEPTED,
    ]


def test_a_suspect_is_replayed_in_full_even_when_nothing_is_sampled():
    attempt = played(arena(audit_rate=0), {0: "scale"})
    cheat, *others = findings(attempt, attempt.judge())
    assert cheat.suspicion and cheat.verdict is Verdict.FRAUD and not cheat.sampled
    assert not any(each.audit.replayed for each in others)


def test_an_honest_suspect_is_cleared_and_aggregated():
    where = arena(top_k=4)
    shards = [
        join([read_chunk(chunk, where.shards[pipeline]) for chunk in shard.chunks])
        for pipeline, shard in enumerate(where.spec.shards)
    ]
    inputs, target = (column.name for column in where.spec.program.columns)
    shards[0][target] = (shards[0][target] + 1) % 3
    where.deal([[shard[inputs], shard[target]] for shard in shards])
    attempt = played(where)
    report = attempt.judge()
    assert reasons(attempt, report) == [Reason.CLEARED, *SOUND]
    suspect = findings(attempt, report)[0]
    assert suspect.suspicion and suspect.audit.replayed == (0, 1, 2, 3)


def test_a_faithful_nan_is_paid_and_leaves_the_model_unchanged():
    attempt = played(where := with_rate(arena(), 3e38))
    report = attempt.judge()
    assert reasons(attempt, report) == [Reason.NON_FINITE] * 4
    assert all(finding.verdict.paid for finding in report.findings)
    assert (report.model, report.advanced) == (where.start, False)


@pytest.mark.parametrize(
    "conduct", [{"attacks": dict.fromkeys(range(4), "nan")}, {"absent": range(4)}]
)
def test_with_every_update_refused_the_model_is_unchanged(conduct):
    attempt = played(where := arena(), **conduct)
    report = attempt.judge()
    assert (report.model, report.advanced, report.aggregated) == (where.start, False, ())
    assert not any(finding.verdict.paid for finding in findings(attempt, report))


def test_an_absent_seat_keeps_its_bond():
    attempt = played(arena(), absent=[0])
    del attempt.deliveries[attempt.seat(1).address]
    report = attempt.judge()
    assert reasons(attempt, report) == [Reason.NO_COMMITMENT, Reason.NOT_DELIVERED, *SOUND[:2]]
    for seat in attempt.context.attempt.seats:
        assert report.finding(seat.address).verdict in allowed_verdicts(
            attempt.context.attempt, seat, now=0
        )


def test_two_commitments_are_fraud_even_if_the_work_is_sound():
    attempt = played(arena())
    seat, other = attempt.seat(0), attempt.deliveries[attempt.seat(1).address]
    attempt.amend(equivocated={seat.address: attempt.sign(seat, other)})
    assert reasons(attempt) == [Reason.EQUIVOCATION, *SOUND]


@pytest.mark.parametrize(("attack", "verdict"), [(None, "accepted"), ("alie", "fraud")])
def test_being_offline_once_neither_harms_the_honest_nor_shields_a_cheat(attack, verdict):
    attempt = played(arena(top_k=4), {0: attack})
    attempt.trainers.offline.add(attempt.seat(0).address)
    assert findings(attempt, attempt.judge())[0].verdict == verdict
    assert not attempt.trainers.challenged


@pytest.mark.parametrize("stage", range(3))
def test_a_forged_stage_takes_the_blame_alone(stage):
    expected = [Reason.PIPELINE_SPOILT] * 3
    expected[stage] = Reason.REPLAY_MISMATCH
    assert reasons(played(three_stages(), {0: "sign-flip"}, stage=stage)) == expected


@pytest.mark.parametrize("attack", ["bad-activations", "bad-gradients"])
def test_a_stage_that_computed_faithfully_on_bad_input_is_innocent(attack):
    found = reasons(played(three_stages(), {0: attack}, stage=1))
    assert found == [Reason.PIPELINE_SPOILT, Reason.REPLAY_MISMATCH, Reason.PIPELINE_SPOILT]


def test_a_pipeline_that_is_offline_is_rebuilt_and_cleared():
    attempt = played(three_stages())
    attempt.trainers.offline.update(attempt.wallets)
    assert reasons(attempt) == SOUND
    assert not attempt.trainers.challenged


def test_a_silent_victim_is_cleared_by_the_inputs_that_their_sender_opens():
    attempt = played(three_stages(), {0: "bad-activations"}, stage=0)
    attempt.trainers.offline.add(attempt.seat(0, 1).address)
    assert reasons(attempt)[:2] == [Reason.REPLAY_MISMATCH, Reason.PIPELINE_SPOILT]
    assert not attempt.trainers.challenged


def test_silence_is_fraud_only_after_a_challenge():
    attempt = played(three_stages(), {0: "bad-activations"}, stage=0)
    attempt.trainers.offline.update(
        [attempt.seat(0, 0).address, victim := attempt.seat(0, 1).address]
    )
    assert reasons(attempt)[:2] == [Reason.REPLAY_MISMATCH, Reason.MISSED_CHALLENGE]
    assert attempt.trainers.challenged == [victim]


# The draw follows the machine's bits. ALIE is within the tolerance in the last of its four
# segments, so one segment would catch it on some machines only, and two catch it on all.
@pytest.mark.parametrize(
    ("attack", "rate"), [("sign-flip", 0.25), ("alie", 0.5), ("nan", 0.25), ("zero", 0.25)]
)
def test_screening_keeps_a_forgery_out_and_slashes_nobody(attack, rate):
    where = arena(replay="screen", audit_rate=rate)
    attempt = played(where, {0: attack}, numerics=foreign(where))
    report = attempt.judge()
    assert reasons(attempt, report) == [Reason.NO_EXACT_REPLAY, *SOUND]
    assert not any(finding.audit.exact for finding in report.findings)


def test_a_seed_fixes_a_cheats_choices():
    def root(attack, seed):
        return Attempt(arena(), seed=seed).train(0, attack).deliveries[0].root

    for attack in ("gaussian", "one-segment"):
        assert root(attack, 0) == root(attack, 0)
        assert len({root(attack, seed) for seed in range(4)}) > 1


def test_one_conviction_has_the_whole_round_replayed():
    attempt = played(arena(), {0: "sign-flip", 1: "one-segment-alie"})
    first, second, *honest = findings(attempt, attempt.judge())
    assert first.verdict is second.verdict is Verdict.FRAUD
    assert all(
        each.verdict.paid and len(each.sampled) < len(each.audit.replayed) == 4 for each in honest
    )


@pytest.mark.parametrize(("attacks", "times"), [({}, 0), ({0: "nan"}, 1)])
def test_the_starting_model_is_scored_only_when_a_loss_is_in_doubt(attacks, times, monkeypatch):
    attempt, scored = played(where := arena(audit_rate=0), attacks), []
    run = where.executor.run

    def noting(function, *arguments, **options):
        if function is score_model:
            scored.append(arguments[1])
        return run(function, *arguments, **options)

    monkeypatch.setattr(where.executor, "run", noting)
    report = attempt.judge()
    assert scored == [where.start] * times + [report.model]
