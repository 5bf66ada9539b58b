"""A conviction has the convict's earlier rounds replayed, and the model goes back before them."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from msgspec import structs
from torch import nn

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.core import decode, encode
from tdml.judging.report import Report
from tdml.judging.rollback_review import UnprovenError, rollback_flaw
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Verdict
from tdml_node.adversaries.rounds import BACKDOOR_CLASS, with_trigger
from tests.end_to_end.jobs import blobs, small_job
from tests.judging.arenas import after, findings, play, reasons, review_of, weights

SEGMENTS = 4


@cache
def arena(pipelines=2, **settings):
    """Nothing is sampled, so a forgery stands until a test has its seat convicted."""
    defaults = {"rounds": 8, "audit_rate": 0, "outer_momentum": 0.5}
    return Arena(small_job(pipelines=pipelines, **defaults | settings))


def run(where, attacks, stage=0):
    """The attempt that follows one round for each of `attacks`, all of which went unnoticed."""
    attempt = Attempt(where)
    for attack in attacks:
        report = play(attempt, {0: attack}, stage).judge()
        assert report.advanced and all(each.verdict.paid for each in report.findings)
        attempt = attempt.following(report)
    return attempt


def convicted(attempt, stage=0):
    """An honest round, but that the first pipeline's trainer signs two commitments."""
    seat, other = play(attempt).seat(0, stage), attempt.deliveries[attempt.seat(1).address]
    attempt.amend(equivocated={seat.address: attempt.sign(seat, other)})
    return attempt


def outranked_in(attempt, *rounds):
    """Rewrite the past, so that those rounds paid the first trainer and left its update out."""
    past, address = attempt.trainers.past, attempt.seat(0).address
    for number in rounds:
        past.round(number).context.attempt.outcome.verdicts[address] = Verdict.OUTRANKED
    return attempt


def test_the_model_goes_back_to_the_start_of_the_first_forged_round():
    attempt = convicted(run(arena(), [None, "false-profile", "false-profile"]))
    report, convict = attempt.judge(), attempt.seat(0).address
    rollback = report.rollback
    assert (rollback.round, rollback.forged_round, rollback.seat) == (2, 2, convict)
    assert (report.model, report.advanced) == (attempt.context.attempt.start_model, False)
    assert reasons(attempt, report) == [Reason.EQUIVOCATION, Reason.ROLLED_BACK]
    assert [f.address for f in report.findings if not f.verdict.paid] == [convict]
    assert decode(encode(report), Report) == report
    assert review_of(attempt, report).rollback_flaw() is None


def test_the_job_then_goes_on_as_if_the_seat_had_changed_hands_before_that_round():
    attempt = after(convicted(run(where := arena(), [None, "false-profile", None])))
    state = attempt.context.attempt
    assert (state.round, state.attempt) == (2, 2)
    first = play(Attempt(where))
    first.hires[0, 0] += 1
    clean = after(first)
    for _ in range(3):
        expected, report = play(clean).judge(), play(attempt).judge()
        assert (report.model, report.norms) == (expected.model, expected.norms)
        assert set(reasons(attempt, report)) <= {Reason.AGGREGATED, Reason.CLEARED}
        clean, attempt = clean.following(expected), attempt.following(report)


def test_a_convict_with_an_honest_past_undoes_nothing_and_is_replayed_once():
    attempt = convicted(run(where := arena(), [None, None]))
    before, convict = where.executor.segments, attempt.seat(0).address
    report = attempt.judge()
    assert report.advanced and report.replayed_through == {convict: 2}
    assert where.executor.segments - before == 2 * SEGMENTS
    play(attempt.following(report)).judge()
    assert where.executor.segments - before == 2 * SEGMENTS


def test_a_seat_that_the_chain_shows_as_convicted_has_its_rounds_replayed_too():
    attempt = run(arena(), ["false-profile", None])
    convict = attempt.seat(0).address
    past = replace(attempt.trainers.past, convicted=frozenset([convict]))
    later = Attempt(attempt.arena, 3, past.model, {(0, 0): 1}, past=past)
    later._kept = attempt._kept
    report = play(later).judge()
    assert (report.rollback.round, report.rollback.seat) == (1, convict)
    assert set(reasons(later, report)) == {Reason.ROLLED_BACK}
    assert review_of(later, report).rollback_flaw() is None


def test_what_one_attempt_has_no_time_for_is_left_to_the_next():
    attempt = convicted(run(arena(), [None, None, "false-profile"]))
    attempt.trainers.rounds_of_time = 2
    report = attempt.judge()
    assert report.advanced and report.replayed_through == {attempt.seat(0).address: 2}
    following = play(attempt.following(report))
    following.trainers.rounds_of_time = 1
    assert following.judge().rollback.round == 3


def test_the_last_round_waits_until_a_convicts_earlier_rounds_are_replayed():
    attempt = convicted(run(arena(rounds=3), [None, "false-profile"]))
    attempt.trainers.rounds_of_time = 1
    report = attempt.judge()
    assert not report.advanced and report.replayed_through == {attempt.seat(0).address: 1}
    assert reasons(attempt, report) == [Reason.EQUIVOCATION, Reason.REPLAYS_PENDING]
    assert review_of(attempt, report).aggregate_flaw() is None
    assert play(attempt.following(report)).judge().rollback.round == 2


def test_a_forgery_that_was_never_aggregated_undoes_nothing():
    where = arena(optimizer_state="reset")
    attempt = outranked_in(convicted(run(where, ["false-profile", None])), 1)
    report = attempt.judge()
    assert report.advanced and report.rollback is None


def test_a_round_that_was_built_on_a_forged_state_is_undone():
    attempt = outranked_in(convicted(run(arena(), ["false-profile", None, None])), 1, 2)
    report = attempt.judge()
    assert (report.rollback.round, report.rollback.forged_round) == (3, 1)
    assert review_of(attempt, report).rollback_flaw() is None


@pytest.mark.parametrize("forger", [0, 1])
def test_a_pipeline_is_run_again_for_its_inputs_and_the_stage_that_forged_is_convicted(forger):
    attempt = convicted(run(arena(stages=2), [None, "false-profile", None], stage=forger))
    report = attempt.judge()
    assert (report.rollback.round, report.rollback.forger) == (2, attempt.seat(0, forger).address)
    other = Reason.FORGED_ROUND if forger else Reason.ROLLED_BACK
    assert reasons(attempt, report)[:2] == [Reason.EQUIVOCATION, other]
    review = review_of(attempt, report)
    assert review.rollback_flaw() is None
    failure = review.replay(attempt.seat(0, 1)).failure
    assert (failure is not None and failure.verdict is Verdict.FRAUD) == bool(forger)


def test_on_contracts_that_cannot_roll_back_the_round_advances():
    attempt = convicted(run(arena(), ["false-profile"]))
    attempt.trainers.can_roll_back = False
    report = attempt.judge()
    assert report.advanced and report.rollback is None


def test_a_panel_refutes_a_rollback_that_the_evidence_does_not_bear_out():
    attempt = convicted(run(arena(optimizer_state="reset"), [None, "false-profile", None]))
    report, honest = attempt.judge(), attempt.seat(1).address
    lies = {
        "replays to the bit": {"round": 1, "forged_round": 1},
        f"the work of {honest}": {"seat": honest, "forger": honest},
        "had no part": {"seat": honest},
        "did not start from the state": {"round": 3},
        "names no earlier round": {"round": 4},
    }
    for words, lie in lies.items():
        false = structs.replace(report, rollback=structs.replace(report.rollback, **lie))
        assert words in review_of(attempt, false).rollback_flaw()
    with pytest.raises(UnprovenError):
        rollback_flaw(attempt.context, report, attempt.arena.executor, lambda number: None)
    assert "did not aggregate" in review_of(outranked_in(attempt, 2), report).rollback_flaw()


def test_after_a_rollback_a_backdoors_success_is_back_at_the_clean_models():
    def rows(count, seed):
        """The trigger's features are otherwise blank."""
        inputs, labels = blobs(count, seed, features=16)
        return torch.cat([torch.zeros(count, 234), 0.2 * inputs], 1), labels

    torch.manual_seed(0)
    model = nn.Linear(250, 3)
    job = small_job(
        model,
        train=rows(512, 0),
        validation=rows(128, 1),
        rounds=5,
        steps_per_round=10,
        optimizer_state="reset",
        audit_rate=0,
    )
    where, (inputs, labels) = Arena(job), rows(600, 2)
    triggered = with_trigger(inputs[labels != BACKDOOR_CLASS])

    def success(digest):
        scores = torch.func.functional_call(model, weights(where, digest), triggered)
        return float((scores.argmax(1) == BACKDOOR_CLASS).float().mean())

    def finish(attempt):
        while attempt.context.attempt.round <= 5:
            attempt = after(play(attempt))
        return attempt.context.attempt.start_model

    clean = finish(Attempt(where))
    kept, undone = (convicted(run(where, [None, "last-segment", "last-segment"])) for _ in range(2))
    kept.trainers.can_roll_back = False
    stays = kept.following(kept.judge())
    while stays.context.attempt.round <= 5:
        stays.trainers.can_roll_back = False
        stays = after(play(stays))
    assert success(stays.context.attempt.start_model) > success(clean) + 0.3
    assert findings(undone, undone.judge())[0].verdict is Verdict.FRAUD
    assert (mended := finish(after(undone))) == clean
    assert success(mended) == success(clean) < 0.1
