"""Audits of sparse jobs, whose carried state is rounded and holds a residual."""

from functools import cache

import pytest
import torch

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.protocol.reasons import Reason
from tdml.training.stage_round import StageRound
from tdml.training.update_encoder import UpdateEncoder
from tdml_node.adversaries.rounds import ROUNDS
from tests.end_to_end.jobs import small_job, wide_model
from tests.judging.arenas import after, auditor_of, foreign, play, reasons, review_of

LAST = 3


@cache
def arena(stages=1, pipelines=3, **settings):
    optimizer = torch.optim.AdamW((model := wide_model()).parameters(), lr=3e-4)
    settings |= {"compression": "sparse", "rounds": 9, "audit_rate": 0.25, "optimizer": optimizer}
    return Arena(small_job(model, stages=stages, pipelines=pipelines, **settings))


def audited(attempt, segments):
    return auditor_of(attempt).audit(attempt.seat(0), segments)


def forged_unseen(where, attack="forged-feedback", stage=0):
    """A second round, after a first in which no audit met the forged residual of pipeline 0."""
    for seed in range(20):
        first = play(Attempt(where, seed=seed), {0: attack}, stage)
        report = first.judge()
        if not any(each.audit.failure for each in report.findings):
            return play(first.following(report))
    raise AssertionError("Every draw met the last segment.")


def ending_with(monkeypatch, forge):
    """The name of an attack that carries `forge(weights)` as each layer's residual."""

    class Forging(StageRound):
        def update_encoder(self):
            weights = self.state

            class Encoder(UpdateEncoder):
                def keep(self, name, residual):
                    super().keep(name, forge(weights[name].detach()))

            return Encoder(self.task, self._states, {})

    monkeypatch.setitem(ROUNDS, "forging", lambda task, device, *_: Forging(task, device))
    return "forging"


@pytest.mark.parametrize("optimizer_state", ["keep", "reset"])
def test_honest_sparse_rounds_are_neither_suspect_nor_doubted(optimizer_state):
    attempt = play(Attempt(arena(optimizer_state=optimizer_state)))
    for _ in range(3):
        report = attempt.judge()
        assert reasons(attempt, report) == [Reason.AGGREGATED] * 3
        attempt = play(attempt.following(report))
    for segment in range(LAST + 1):
        found = audited(attempt, [segment])
        assert (found.exact, found.replayed, found.detail) == (True, (segment,), "")


def test_a_state_that_is_held_back_is_rebuilt_with_its_residual():
    attempt = play(after(play(after(play(Attempt(arena(2, 1)))))))
    attempt.trainers.offline.add(attempt.seat(0).address)
    found = audited(attempt, [LAST])
    assert found.exact and not found.failure


def test_a_forged_residual_is_convicted_when_the_last_segment_is_drawn():
    attempt = play(Attempt(arena()), {0: "forged-feedback"})
    assert not audited(attempt, range(LAST)).failure
    found = audited(attempt, [LAST])
    assert (found.failure, found.fraud_proof.segment) == (Reason.REPLAY_MISMATCH, LAST)


@pytest.mark.parametrize(
    ("stages", "settings"),
    [
        (1, {}),
        (1, {"audit": "rounds"}),
        pytest.param(2, {}, marks=pytest.mark.exhaustive),
        pytest.param(1, {"optimizer_state": "reset"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_forged_residual_that_escaped_the_draw_is_convicted_once_it_does_harm(stages, settings):
    attempt = forged_unseen(arena(stages, **settings), stage=stages - 1)
    report, forger = attempt.judge(), attempt.seat(0, stages - 1)
    assert [each.address for each in report.findings if each.audit.failure] == [forger.address]
    assert report.finding(forger.address).reason is Reason.FORGED_STATE
    assert (report.rollback.round, report.rollback.seat) == (1, forger.address)
    assert review_of(attempt, report).replay(forger).failure is Reason.FORGED_STATE


@pytest.mark.parametrize("segment", [0, 1])
def test_a_residual_that_wipes_the_weights_out_is_doubted_and_convicted(monkeypatch, segment):
    attack = ending_with(monkeypatch, lambda weights: -1.8 * weights)
    attempt = forged_unseen(arena(pipelines=1), attack)
    assert audited(attempt, [segment]).failure is Reason.FORGED_STATE


def test_a_residual_that_cannot_be_read_convicts_its_maker(monkeypatch):
    attack = ending_with(monkeypatch, lambda weights: torch.nan * weights)
    first = next(
        each
        for each in (play(Attempt(arena(pipelines=1), seed=n), {0: attack}) for n in range(20))
        if each.judge().advanced
    )
    # Honest code would refuse that state, so the forger goes on as if it had no residual.
    with monkeypatch.context() as patch:
        patch.setattr(UpdateEncoder, "_residual", lambda *_: None)
        second = play(after(first))
    assert audited(second, [0]).failure is Reason.FORGED_STATE


@pytest.mark.parametrize("attack", [None, "forged-feedback"])
def test_screening_compares_the_residual_too(attack):
    attempt = Attempt(where := arena(pipelines=1, replay="screen"))
    attempt.hand_in(0, attempt.train(0, attack, numerics=foreign(where)))
    assert audited(attempt, [LAST]).failure is (Reason.NO_EXACT_REPLAY if attack else None)
