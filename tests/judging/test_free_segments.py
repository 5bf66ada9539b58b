"""No state that a trainer can jump to lets its later segments pass without the work."""

import math
from collections import Counter
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.core.tensors import unpack
from tdml.proof.replay import replay, replay_sample
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Verdict
from tdml.training.stage_round import StageRound
from tdml_node.adversaries.rounds import ROUNDS
from tests.end_to_end.jobs import blobs, small_job
from tests.judging.arenas import after, auditor_of, findings, foreign, play, weights

SEGMENTS = 10
IDLERS = [("idle", False), ("idle-by-nan", True), ("idle-by-zeros", True)]


@cache
def arena(pipelines=1, sgd=False, **settings):
    """The default optimizer (AdamW), audit rate (0.1) and segments (10)."""
    optimizer = {} if sgd else {"optimizer": None}
    settings = {"steps_per_round": SEGMENTS, "rounds": 3} | optimizer | settings
    return Arena(small_job(pipelines=pipelines, **settings))


@cache
def relu_arena():
    torch.manual_seed(0)
    layers = nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)
    job = small_job(nn.Sequential(*layers), pipelines=1, optimizer=None, steps_per_round=SEGMENTS)
    return Arena(job)


def passed(attempt):
    """The segments that the first pipeline would get away with, if one of them were drawn."""
    auditor = auditor_of(attempt)
    return [n for n in range(SEGMENTS) if not auditor.audit(attempt.seat(0), [n]).failure]


def sample(attempt, segment):
    """Only once an audit has had the segment opened."""
    seat = attempt.seat(0)
    return replay_sample(
        attempt.context.task(seat), attempt.deliveries[seat.address], segment, "cpu"
    )


@pytest.mark.parametrize(("attack", "sgd"), IDLERS)
def test_a_trainer_that_computes_no_gradient_fails_whichever_segment_is_drawn(attack, sgd):
    assert passed(play(Attempt(arena(1, sgd)), {0: attack})) == []


def test_the_gradients_in_a_leaf_give_away_a_segment_whose_checkpoint_is_right():
    attempt = Attempt(arena())
    work = attempt.train(0, "idle")
    task = attempt.arena.task(1, attempt.arena.start, 0, 0, work.blobs)
    (delivery,), honest = work.deliveries, StageRound(task)
    honest.restore(unpack(work.blobs.get(delivery.leaves[5].state)))
    honest.run_segment(5, None)
    claimed = unpack(work.blobs.get(delivery.leaves[6].state))
    assert all(torch.equal(v, claimed[k]) for k, v in honest.checkpoint().items() if "/" in k)
    assert honest.checksums.take() != delivery.leaves[6].gradients


def test_an_idle_trainer_is_not_paid_among_three_honest_pipelines():
    """Its update is last round's public step plus noise. It knows nothing of its peers' work."""
    where = arena(4)
    model = play(Attempt(where)).judge().model
    before, later = weights(where, where.start), weights(where, model)
    step = {name: later[name] - before[name] for name in before}
    honest = {pipeline: Attempt(where, 2, model).train(pipeline) for pipeline in (1, 2, 3)}
    verdicts = Counter()
    for seed in range(20):
        attempt = Attempt(where, 2, model, seed=seed)
        attempt.hand_in(0, attempt.train(0, "idle", peers=[step]))
        for pipeline, work in honest.items():
            attempt.hand_in(pipeline, work)
        verdicts[attempt.judge().finding(attempt.seat(0).address).verdict] += 1
    assert verdicts == {Verdict.FRAUD: 20}


@pytest.mark.parametrize(("attack", "sgd"), IDLERS)
def test_a_lone_idle_trainer_is_convicted_in_its_first_round_100_times_in_100(attack, sgd):
    found = []
    for seed in range(100):
        attempt = play(Attempt(arena(1, sgd), seed=seed), {0: attack})
        found += findings(attempt, attempt.judge())
    assert Counter(each.verdict for each in found) == {Verdict.FRAUD: 100}
    assert {each.sampled for each in found} == {(n,) for n in range(SEGMENTS)}


class Detour(StageRound):
    """Jumps in its first segment, and back in its last.

    In between it runs the honest code, in place of the shortcut that such a state would allow.
    """

    def __init__(self, jump, task, device, peers, seed):
        super().__init__(task, device)
        self._jump = jump

    @torch.no_grad()
    def run_segment(self, segment, channel):
        with torch.enable_grad():
            super().run_segment(segment, channel)
        if segment == 0:
            self._home = {name: value.clone() for name, value in self._parameters.items()}
            self._jump(self._parameters, self._optimizer.state())
        elif segment == self.recipe.segments - 1:
            for name, value in self._home.items():
                self._parameters[name].copy_(value)


def fill(value, *names):
    return lambda w, state: [w[name].fill_(value) for name in names or w]


def fill_state(slot, value):
    return lambda w, state: [v.fill_(value) for k, v in state.items() if k.startswith(slot + "/")]


JUMPS = {
    "nan weights": (fill(math.nan), "is not finite"),
    "zeroed weights": (fill(0), "has lost what the round began with"),
    "one zeroed layer": (fill(0, "0.weight"), "0.weight has lost"),
    "identical units": (fill(0.05, "2.weight"), "2.weight has lost"),
    "huge weights": (lambda w, state: [v.mul_(1e4) for v in w.values()], "far from"),
    "units shut off by their biases": (fill(-1e3, "2.bias"), "far from"),
    "an infinite second moment": (fill_state("exp_avg_sq", math.inf), "is not finite"),
    "a huge second moment": (fill_state("exp_avg_sq", 1e30), "leaves the gradients no effect"),
    "a negative second moment": (fill_state("exp_avg_sq", -1), "is negative"),
    "a huge first moment": (fill_state("exp_avg", 1e3), "do not fit each other"),
    "another step count": (fill_state("step", 500), "has taken 504 steps"),
}


@pytest.mark.parametrize("name", JUMPS)
def test_segments_that_replay_from_an_implausible_state_do_not_pass(name, monkeypatch):
    jump, words = JUMPS[name]
    monkeypatch.setitem(ROUNDS, "detour", partial(Detour, jump))
    attempt = play(Attempt(relu_arena()), {0: "detour"})
    assert passed(attempt) == []
    found = sample(attempt, 5 if "step" in name else 1)
    assert found.drift == 0 and words in found.doubt.reason


def test_dead_units_are_found_however_far_the_update_claims_to_go(monkeypatch):
    class Stays(Detour):
        def run_segment(self, segment, channel):
            (Detour if segment == 0 else StageRound).run_segment(self, segment, channel)

    monkeypatch.setitem(ROUNDS, "detour", partial(Stays, fill(-20, "2.bias")))
    attempt = play(Attempt(relu_arena()), {0: "detour"})
    assert passed(attempt) == []
    assert sample(attempt, 3).doubt.reason == "the gradient of 0.bias is dead"


def test_a_round_cannot_be_copied_from_one_that_had_the_same_rows():
    """Without shuffling, the same checkpoint leads to the same gradients in every epoch."""
    loader = DataLoader(TensorDataset(*blobs(160)), batch_size=16)
    where = Arena(small_job(train=loader, pipelines=1, steps_per_round=SEGMENTS))
    first = play(Attempt(where))
    (old,), held = first.deliveries.values(), first.trainers.held[first.seat(0).address]
    task = where.task(2, first.judge().model, 0, 0, held)
    again = StageRound(task)
    again.restore(unpack(held.get(old.leaves[3].state)))
    again.run_segment(3, None)
    copied = unpack(held.get(old.leaves[4].state))
    assert all(torch.equal(value, copied[key]) for key, value in again.checkpoint().items())
    assert replay(task, old, range(3, 4), "cpu").segment == 3


def test_a_segment_with_no_step_does_not_stand_for_a_short_round():
    where = arena(epochs=1, rounds=2, steps_per_round=13)
    attempt = play(after(play(Attempt(where))), {0: "idle"})
    assert len(where.spec.recipe.steps_in(2)) == 3
    assert passed(attempt) == []


def test_an_inert_state_that_is_carried_in_convicts_the_round_that_made_it(monkeypatch):
    class EndsInert(StageRound):
        def ending_state(self):
            state = super().ending_state()
            return {k: v + 1e30 if k.startswith("exp_avg_sq/") else v for k, v in state.items()}

    monkeypatch.setitem(ROUNDS, "inert", lambda task, device, *_: EndsInert(task, device))
    tries = (play(Attempt(arena(), seed=seed), {0: "inert"}) for seed in range(20))
    attempt = play(next(each for each in map(after, tries) if each.context.attempt.round == 2))
    auditor = auditor_of(attempt)
    assert {auditor.audit(attempt.seat(0), [n]).failure for n in (0, 4, 9)} == {Reason.FORGED_STATE}


def test_screening_keeps_out_a_trainer_that_waits_at_an_inert_state():
    attempt = Attempt(where := arena(replay="screen"))
    attempt.hand_in(0, attempt.train(0, "idle", numerics=foreign(where)))
    assert passed(attempt) == []


def test_an_honest_trainer_loses_nothing_by_an_implausible_state():
    """At this rate the units die, and the weights forget their start."""
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=9)
    job = small_job(model, pipelines=1, optimizer=optimizer, steps_per_round=SEGMENTS)
    attempt = play(Attempt(Arena(job)))
    found = auditor_of(attempt).audit(attempt.seat(0), [5])
    assert found.clears(SEGMENTS) and "has lost what the round began with" in found.detail
    assert findings(attempt, attempt.judge())[0].verdict is Verdict.ACCEPTED


OPTIMIZERS = [
    "SGD",
    "Adam",
    "Adamax",
    "NAdam",
    "RAdam",
    "Adadelta",
    "Adagrad",
    "Adafactor",
    "RMSprop",
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ordinary_training_raises_no_doubt(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
    attempt = Attempt(Arena(small_job(model, pipelines=1, optimizer=optimizer)))
    for _ in range(2):
        auditor = auditor_of(play(attempt))
        audits = [auditor.audit(attempt.seat(0), [n]) for n in range(4)]
        assert [(a.detail, a.replayed) for a in audits] == [("", (n,)) for n in range(4)]
        attempt = after(attempt)
