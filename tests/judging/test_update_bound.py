"""An update beyond the bound is replayed from the validator's own state, or else clipped."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from msgspec import structs
from torch import nn

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.aggregation.rules import norm
from tdml.core import JobError
from tdml.judging.update_bound import MAX_GROWTH, MEDIANS, MEDIANS_WITHOUT_REPLAY
from tdml.protocol.reasons import Reason
from tdml.training.stage_round import StageRound
from tdml_client.job import later_settings
from tdml_node.adversaries.rounds import ROUNDS
from tests.end_to_end.jobs import small_job
from tests.judging.arenas import after, findings, foreign, play, reasons, review_of, weights

SEGMENTS, TINY = 4, 1e-3


@cache
def arena(pipelines=1, **settings):
    """Nothing is sampled unless a test says so, and so only the bound has anything replayed."""
    defaults = {"rounds": 6, "audit_rate": 0, "outer_momentum": 0}
    return Arena(small_job(pipelines=pipelines, **defaults | settings))


def moved(where, before, later):
    start, end = weights(where, before), weights(where, later)
    return norm(end[name] - start[name] for name in start)


class Stretched(StageRound):
    """Its last segment ends so many times as far from the round's start."""

    factor = 1.0

    def __init__(self, task, device, *_):
        super().__init__(task, device)

    @torch.no_grad()
    def write_update(self, blobs):
        for name, start in self.starting_tensors({}):
            self.state[name].copy_(start + self.factor * (self.state[name] - start))
        return super().write_update(blobs)


@pytest.fixture
def stretch(monkeypatch):
    monkeypatch.setitem(ROUNDS, "stretched", Stretched)
    return lambda factor: monkeypatch.setattr(Stretched, "factor", factor)


@pytest.mark.parametrize(("pipelines", "stages"), [(1, 1), (3, 1), (2, 2)])
def test_no_bound_changes_an_honest_model_by_a_bit(pipelines, stages):
    usual = Attempt(arena(pipelines, stages=stages))
    strict = Attempt(arena(pipelines, stages=stages, max_update_norm=TINY))
    for _ in range(3):
        expected, report = play(usual).judge(), play(strict).judge()
        assert report.model == expected.model
        assert report.norms.oversized == set(report.eligible) and not report.norms.clipped
        assert all(each.audit.clears(SEGMENTS) for each in findings(strict, report))
        assert review_of(strict, report).aggregate_flaw() is None
        usual, strict = usual.following(expected), strict.following(report)


@pytest.mark.parametrize("pipelines", [1, 2, 3])
def test_by_default_the_bound_follows_the_last_rounds_median(pipelines):
    first = play(Attempt(where := arena(pipelines)))
    opening = first.judge()
    sizes = sorted(opening.norms.by_pipeline.values())
    assert opening.median_norm == sizes[pipelines // 2]
    whole_model = norm(weights(where, where.start).values())
    assert opening.norms.bound == (MEDIANS * sizes[1] if pipelines == 3 else whole_model)
    second = play(first.following(opening)).judge()
    assert second.norms.bound == MEDIANS * opening.median_norm
    assert not second.norms.oversized


def test_a_rising_learning_rate_raises_the_bound_with_it():
    first = play(Attempt(arena(warmup_steps=8)))
    opening = first.judge()
    rates = (5 + 6 + 7 + 8) / (1 + 2 + 3 + 4)
    bound = play(first.following(opening)).judge().norms.bound
    assert bound == pytest.approx(MEDIANS * opening.median_norm * rates)


def test_one_forged_segment_beyond_the_bound_is_convicted_whatever_the_draw(stretch):
    stretch(3)
    attempt = play(after(play(Attempt(arena()))), {0: "stretched"})
    (found,) = findings(attempt, attempt.judge())
    assert found.reason is Reason.REPLAY_MISMATCH and not found.sampled
    assert "the bound is" in found.suspicion


def test_a_lone_trainer_cannot_raise_its_own_bound_at_will(stretch):
    first = play(Attempt(arena()))
    opening = first.judge()
    stretch(1.1)
    report = play(first.following(opening), {0: "stretched"}).judge()
    assert MAX_GROWTH * opening.median_norm < report.norms.by_pipeline[0] <= report.norms.bound
    assert report.median_norm == MAX_GROWTH * opening.median_norm


def test_the_replay_starts_from_the_last_state_that_the_validator_computed_itself():
    """A state that was handed in, as after round 4, is only the trainer's word."""
    attempt = Attempt(where := arena(optimizer=None))
    for _ in range(4):
        attempt = after(play(attempt))
    history, before = attempt.trainers.past, where.executor.segments
    *earlier, last = history.standing
    last = replace(last, report=structs.replace(last.report, median_norm=TINY))
    attempt.trainers.past = replace(history, standing=(*earlier, last))
    report = play(attempt).judge()
    assert where.executor.segments - before == 5 * SEGMENTS
    assert report.replayed_through == {attempt.seat(0).address: 4} and not report.norms.clipped
    before = where.executor.segments
    report = play(attempt.following(structs.replace(report, median_norm=TINY))).judge()
    assert where.executor.segments - before == SEGMENTS and not report.norms.clipped


def test_an_update_beyond_the_bound_brings_an_old_forgery_to_light():
    attempt = after(play(Attempt(arena())))
    attempt = after(play(after(play(attempt, {0: "one-segment"}))))
    report = play(attempt).judge()
    attempt = play(attempt.following(structs.replace(report, median_norm=TINY)))
    report = attempt.judge()
    (found,) = findings(attempt, report)
    assert (found.reason, found.audit.forged_round) == (Reason.FORGED_STATE, 2)
    assert report.rollback.round == 2
    assert review_of(attempt, report).replay(attempt.seat(0)).failure is Reason.FORGED_STATE


def test_with_no_time_for_the_rounds_before_it_is_clipped_and_the_next_round_goes_on():
    attempt = after(play(after(play(Attempt(where := arena())))))
    attempt = attempt.following(structs.replace(play(attempt).judge(), median_norm=TINY))
    play(attempt).trainers.rounds_of_time = 2
    report = attempt.judge()
    assert report.norms.clipped == (0,) and reasons(attempt, report) == [Reason.AGGREGATED]
    start = attempt.context.attempt.start_model
    assert moved(where, start, report.model) == pytest.approx(MEDIANS * TINY, rel=1e-3)
    assert report.replayed_through == {attempt.seat(0).address: 2}


def screened(where):
    attempt = Attempt(where)
    for pipeline in where.pipelines:
        attempt.hand_in(pipeline, attempt.train(pipeline, numerics=foreign(where)))
    return attempt


def test_an_update_that_cannot_be_replayed_is_clipped_and_paid():
    attempt = screened(where := arena(replay="screen", max_update_norm=0.01, audit_rate=0.25))
    report = attempt.judge()
    assert moved(where, where.start, report.model) == pytest.approx(0.01, rel=1e-3)
    (found,) = findings(attempt, report)
    assert found.reason is Reason.AGGREGATED and found.suspicion.endswith("so it was clipped")


def test_clipping_shrinks_the_change_in_buffers_too():
    def change(bound):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        where = Arena(small_job(model, pipelines=1, replay="screen", max_update_norm=bound))
        report = screened(where).judge()
        return report, weights(where, report.model)["1.running_var"] - 1

    (_, whole), (report, clipped) = change(None), change(0.01)
    torch.testing.assert_close(clipped, whole * report.scales[0])
    assert report.scales[0] < 0.1


def test_by_default_a_job_without_replay_has_a_wide_bound_and_none_at_first():
    first = screened(arena(2, replay="screen"))
    opening = first.judge()
    assert opening.norms.bound is None
    second = play(first.following(opening)).judge()
    assert second.norms.bound == MEDIANS_WITHOUT_REPLAY * opening.median_norm


LIES = {
    "the updates have the norms": lambda norms: {"by_pipeline": norms.by_pipeline | {0: 1e-4}},
    "the bound on an update is": lambda norms: {"bound": 0.02},
    "are to be clipped": lambda norms: {"clipped": (1,)},
}


def test_a_panel_reproduces_clipping_and_finds_a_lie_about_it():
    attempt = screened(arena(2, replay="screen", max_update_norm=0.01, audit_rate=0.25))
    report = attempt.judge()
    assert report.norms.clipped == (0, 1)
    assert review_of(attempt, report).aggregate_flaw() is None
    lies = {
        words: structs.replace(report, norms=structs.replace(report.norms, **lie(report.norms)))
        for words, lie in LIES.items()
    }
    lies["lacks the updates' norms"] = structs.replace(report, norms=None)
    lies["the median norm is"] = structs.replace(report, median_norm=9.0)
    for words, lie in lies.items():
        assert words in review_of(attempt, lie).aggregate_flaw()


def test_a_panel_recomputes_the_default_bound_from_the_round_before():
    attempt = play(after(play(Attempt(arena(2)))))
    report = attempt.judge()
    assert review_of(attempt, report).aggregate_flaw() is None
    lie = structs.replace(report, norms=structs.replace(report.norms, bound=1e9))
    assert "the bound on an update is" in review_of(attempt, lie).aggregate_flaw()


@pytest.mark.parametrize("bound", [0, -1, float("nan"), float("inf"), "1", True])
def test_a_bound_that_is_no_positive_number_is_refused(bound):
    with pytest.raises(JobError, match="max_update_norm is"):
        small_job(max_update_norm=bound)


def test_the_setting_is_refused_where_it_would_have_no_effect():
    with pytest.raises(JobError, match="max_update_norm has no meaning in gradient mode"):
        small_job(mode="gradient", max_update_norm=1)
    assert later_settings(small_job(max_update_norm=1)) == ["max_update_norm"]
