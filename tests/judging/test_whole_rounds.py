"""Audits that draw whole rounds: what they catch, what they fetch, and what a cheat can hide."""

from dataclasses import replace
from functools import cache, partial
from itertools import count

import pytest
import torch
from msgspec import structs

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.aggregation.divergence import Suspicion
from tdml.core import digest_of
from tdml.core.blobs import JoinedBlobs, MemoryBlobs
from tdml.judging.carried_state import starting_blobs
from tdml.judging.consistency import finding_flaw
from tdml.proof.trace import NO_CHECKPOINT
from tdml.protocol.commitment import hash_secret
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Ruling, Verdict
from tests.end_to_end.jobs import small_job, small_model, wide_model
from tests.judging.arenas import after, findings, play, reasons, review_of
from tests.judging.test_hearing import Case, with_finding

SEGMENTS, INTERVAL = 4, 6
QUIET = "false-profile"
"""A forgery that no statistic shows."""
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


@cache
def arena(stages=1, pipelines=1, **settings):
    defaults = {"audit": "rounds", "audit_rate": 0.5, "rounds": 16, "max_update_norm": 1e6}
    model = wide_model() if settings.get("compression") == "sparse" else small_model()
    # It learns slowly, so that no jump in its loss makes a suspect.
    defaults["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return Arena(small_job(model, stages=stages, pipelines=pipelines, **defaults | settings))


def secrets():
    return (bytes.fromhex(digest_of(b"%d" % number)) for number in count())


def drawing(attempt, *pipelines):
    """Give an attempt that has its commitments a secret that draws just those pipelines."""
    sample, seats = attempt.context.sample, attempt.context.workers
    attempt.secret = next(
        secret
        for secret in secrets()
        if {seat.pipeline for seat in seats if sample(secret, seat)} == set(pipelines)
    )
    attempt.amend(secret_hash=hash_secret(attempt.secret))
    return attempt


def undrawn(attempt, attacks, stage=0):
    """The attempt that follows one paid round for each of the first pipeline's `attacks`."""
    for attack in attacks:
        report = drawing(play(attempt, {0: attack}, stage)).judge()
        assert report.advanced and all(each.verdict.paid for each in report.findings)
        attempt = attempt.following(report)
    return attempt


def hiding(attempt, how, stage=0):
    address = attempt.seat(0, stage).address
    getattr(attempt.trainers, how).add(address)
    return attempt


def fetched(attempt):
    """Records what the judge asks the trainers for."""
    asked, request = set(), attempt.trainers.request

    def recording(seat, digests):
        asked.update(digests)
        return request(seat, digests)

    attempt.trainers.request = recording
    return asked


def judged(attempt):
    """The report, and how many rounds of one seat it took to replay."""
    before = attempt.arena.executor.segments
    return attempt.judge(), (attempt.arena.executor.segments - before) / SEGMENTS


@pytest.mark.parametrize("compression", [exhaustive(None), "sparse"])
def test_the_kind_of_audit_does_not_change_the_model(compression):
    models = []
    for audit in ("segments", "rounds"):
        attempt = Attempt(arena(2, 2, audit=audit, compression=compression, rounds=2))
        models.append(after(play(after(play(attempt)))).context.attempt.start_model)
    assert models[0] == models[1] != attempt.arena.start


def test_a_round_stores_no_checkpoint_and_only_the_last_hands_in_its_state():
    attempt, handed_in = Attempt(arena(rounds=5)), []
    for _ in range(5):
        (delivery,) = play(attempt).deliveries.values()
        assert [leaf.state for leaf in delivery.leaves[1:-1]] == [NO_CHECKPOINT] * (SEGMENTS - 1)
        assert all(leaf.gradients for leaf in delivery.leaves[1:])
        handed_in.append(delivery.update.carried in delivery.update.digests)
        attempt = after(attempt)
    assert handed_in == [False] * 4 + [True]


@pytest.mark.parametrize("stages", [1, 3])
def test_a_drawn_pipeline_shows_only_its_states_and_the_others_nothing(stages):
    attempt = drawing(play(undrawn(Attempt(arena(stages, 2)), [None])), 1)
    asked, context = fetched(attempt), attempt.context
    report, replays = judged(attempt)
    assert set(reasons(attempt, report)) == {Reason.AGGREGATED} and replays == stages
    states = [starting_blobs(context, seat) for seat in context.group(1)]
    assert asked == {digest for own in states for digest in own} and len(asked) == 2 * stages
    audits = [each.audit for each in findings(attempt, report)]
    assert [each.clears(SEGMENTS) for each in audits] == [False] * stages + [True] * stages
    assert [list(each.carried) for each in audits[stages:]] == states
    case = Case(attempt, report)
    assert case.client_rulings() == {Ruling.UPHELD}
    seat = context.group(1)[0]
    skipped = structs.replace(report.finding(seat.address), audit=audits[0])
    assert "were not replayed" in finding_flaw(case.context, case.state.outcome, seat, skipped)


@pytest.mark.parametrize("attack", [QUIET, exhaustive("forged-state")])
@pytest.mark.parametrize("compression", [None, "bf16", "int8", "sparse"])
@pytest.mark.parametrize("audit", ["segments", "rounds"])
def test_a_cheat_is_convicted_under_each_codec_and_each_kind_of_audit(audit, compression, attack):
    convict(arena(audit=audit, compression=compression), attack)


@pytest.mark.parametrize("audit", ["segments", "rounds"])
def test_a_forged_error_feedback_buffer_is_convicted_under_each_kind_of_audit(audit):
    convict(arena(audit=audit, compression="sparse"), "forged-feedback")


def convict(where, attack):
    """By a draw that takes in the last segment, where a forged state first shows."""
    attempt = play(Attempt(where), {0: attack})
    seat = attempt.seat(0)
    attempt.secret = next(s for s in secrets() if SEGMENTS - 1 in attempt.context.sample(s, seat))
    case = Case(attempt)
    finding = case.report.finding(seat.address)
    assert (finding.reason, finding.suspicion) == (Reason.REPLAY_MISMATCH, "")
    assert case.ruling(seat) is Ruling.UPHELD


@pytest.mark.parametrize(
    ("attack", "forger"),
    [exhaustive(QUIET, 0), (QUIET, 2), ("bad-activations", 1), exhaustive("bad-gradients", 1)],
)
def test_of_a_pipelines_stages_only_the_forger_is_convicted(attack, forger):
    attempt = drawing(play(undrawn(Attempt(arena(3)), [None]), {0: attack}, forger), 0)
    due = [Reason.PIPELINE_SPOILT] * 3
    due[forger] = Reason.REPLAY_MISMATCH
    case = Case(attempt)
    assert reasons(attempt, case.report) == due
    assert case.ruling(attempt.seat(0, forger)) is Ruling.UPHELD


def test_a_suspect_is_replayed_undrawn_and_its_conviction_has_the_others_replayed():
    attempt = drawing(play(Attempt(arena(pipelines=3)), {0: "scale", 1: QUIET}))
    assert reasons(attempt)[:2] == [Reason.REPLAY_MISMATCH] * 2


def test_a_pipeline_that_is_always_suspect_shows_one_state_and_is_replayed_once_a_round(
    monkeypatch,
):
    attempt, left, costs = undrawn(Attempt(arena()), [None, None]), MemoryBlobs(), []
    suspicion = Suspicion(0, None, "it looks odd")
    monkeypatch.setattr("tdml.modes.local_sgd.mode.find_suspects", lambda *_, **__: [suspicion])
    for _ in range(2):
        stores = attempt.context.stores  # a validator keeps the states that the last replay left
        stores = replace(stores, carried=JoinedBlobs(left, stores.artifacts))
        attempt.context = replace(attempt.context, stores=stores)
        asked = fetched(drawing(play(attempt)))
        report, replays = judged(attempt)
        assert reasons(attempt, report) == [Reason.CLEARED]
        costs.append((len(asked), replays))
        attempt = attempt.following(report)
    assert costs == [(2, 2), (0, 1)]


@pytest.mark.parametrize("stages", [1, exhaustive(2)])
def test_a_quiet_forgery_that_was_not_drawn_is_rolled_back_after_a_later_conviction(stages):
    where = arena(stages, 2)
    attempt = undrawn(Attempt(where), [None, QUIET, None])
    report = drawing(play(attempt, {0: QUIET}), 0).judge()
    assert (report.rollback.round, report.rollback.seat) == (2, attempt.seat(0).address)
    assert review_of(attempt, report).rollback_flaw() is None
    first = drawing(play(Attempt(where)))
    first.hires[0, 0] += 1
    clean, mended = (undrawn(each, [None]) for each in (after(first), attempt.following(report)))
    assert mended.context.attempt.start_model == clean.context.attempt.start_model


@pytest.mark.parametrize("how", ["quiet", "offline"])
@pytest.mark.parametrize(("stages", "stage"), [(1, 0), exhaustive(2, 1)])
@pytest.mark.parametrize("forged_before", [False, True])
def test_hiding_when_drawn_saves_neither_the_forger_nor_its_work(forged_before, stages, stage, how):
    attempt = undrawn(Attempt(arena(stages)), [None, QUIET if forged_before else None], stage)
    attempt = hiding(drawing(play(attempt, {0: QUIET}, stage), 0), how, stage)
    case, forger = Case(attempt), attempt.seat(0, stage)
    convicts = [each.address for each in case.report.findings if each.verdict is Verdict.FRAUD]
    assert convicts == [forger.address] and not case.report.advanced
    assert (case.report.rollback and case.report.rollback.round) == (2 if forged_before else None)
    assert case.ruling(forger) is case.ruling() is Ruling.UPHELD


def test_a_pipeline_that_is_never_drawn_is_replayed_before_its_state_is_out_of_reach():
    attempt, replayed = Attempt(where := arena()), []
    assert where.spec.recipe.state_interval == INTERVAL
    for _ in range(2 * INTERVAL):
        report = drawing(play(attempt)).judge()
        replayed += [attempt.context.attempt.round] * bool(findings(attempt, report)[0].audit.exact)
        attempt = attempt.following(report)
    assert replayed == [INTERVAL + 1]
    report, replays = judged(hiding(drawing(play(attempt)), "quiet"))
    assert reasons(attempt, report) == [Reason.NOT_OPENED] and replays == INTERVAL + 1


def test_a_hider_goes_unpaid_when_time_runs_out_and_the_validator_wins_its_appeal():
    attempt = hiding(drawing(play(undrawn(Attempt(arena()), [None] * 5)), 0), "quiet")
    attempt.trainers.rounds_of_time = 0
    (report, replays), seat = judged(attempt), attempt.seat(0)
    assert reasons(attempt, report) == [Reason.NOT_OPENED] and replays == 4
    case = Case(attempt, report)
    assert case.ruling(seat, case.acknowledgement(seat)) is Ruling.UPHELD


def test_a_panel_convicts_an_undrawn_forger_and_faults_a_validator_that_kept_no_state():
    attempt = undrawn(Attempt(arena()), [None] * (INTERVAL + 1))
    case, seat = Case(drawing(play(attempt, {0: QUIET}))), attempt.seat(0)
    assert case.ruling(seat) is Ruling.OVERTURNED
    assert case.ruling(convicted=seat) is Ruling.UPHELD
    past, kept = attempt.trainers.past, attempt.trainers.past.standing[-1]
    bare = with_finding(kept.report, seat, audit=case.report.finding(seat.address).audit)
    stores = attempt._stores(MemoryBlobs())
    for digest in kept.deliveries[seat.address].update.digests:
        stores.artifacts.put(kept.context.stores.artifacts.get(digest))
    hidden = replace(kept, context=replace(kept.context, stores=stores), report=bare)
    attempt.trainers.past = replace(past, standing=(*past.standing[:-1], hidden))
    assert Case(attempt, case.report).ruling(seat) is Ruling.RESTORED


def test_a_standby_takes_no_count_of_rounds_from_the_validator_before_it():
    attempt = undrawn(Attempt(arena()), [None])
    attempt.amend(by_standby=True)
    (finding,) = findings(attempt, drawing(play(attempt)).judge())
    assert finding.audit.clears(SEGMENTS) and finding.audit.carried


def test_a_seat_that_no_replay_could_convict_is_not_paid_for_an_undrawn_round():
    attempt = Attempt(where := arena())
    false = structs.replace(where.numerics(0, 0), probe=digest_of(b"false"))
    attempt.hand_in(0, attempt.train(0, QUIET, numerics=false))
    assert reasons(drawing(attempt)) == [Reason.NO_EXACT_REPLAY]


def test_a_stage_whose_neighbour_hands_in_nothing_is_replayed_undrawn():
    attempt = play(Attempt(arena(2)), {0: QUIET})
    del attempt.deliveries[attempt.seat(0, 1).address]
    assert reasons(drawing(attempt)) == [Reason.REPLAY_MISMATCH, Reason.NOT_DELIVERED]
