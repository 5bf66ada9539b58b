"""One stage can be replayed alone, from a checkpoint and the inputs that its trace lists."""

import pytest
import torch
from msgspec.structs import replace

from tdml.core import digest_of
from tdml.proof.pipeline import record_pipeline
from tdml.proof.replay import Sample, replay, replay_sample, screen_sample
from tdml.proof.sampling import draw_segments
from tdml.training.stage_round import StageRound
from tests.graph import zoo
from tests.training.harness import NUMERICS, Trial, job_for

STAGES, SEGMENTS = 3, 4


@pytest.fixture(scope="module")
def trial():
    torch.manual_seed(0)
    case = zoo.cnn()
    adam = torch.optim.Adam(case.model.parameters())
    settings = {"steps_per_round": SEGMENTS, "micro_batches": 2, "clip_norm": 1.0}
    return Trial(job_for(case, optimizer=adam, stages=STAGES, **settings))


class OffByOneBit(StageRound):
    def run_segment(self, segment, link):
        super().run_segment(segment, link)
        if segment == 2:
            weight = next(each for each in self.state.values() if each.requires_grad).detach()
            weight.copy_(weight.nextafter(weight + 1))


def test_every_segment_of_an_honest_stage_replays_alone(trial):
    for task, delivery in zip(trial.tasks(STAGES), trial.deliveries(STAGES), strict=True):
        assert delivery.flaw(task.assignment, SEGMENTS) is None
        for segment in range(SEGMENTS):
            assert replay(task, delivery, range(segment, segment + 1), "cpu") is None
            assert replay_sample(task, delivery, segment, "cpu") == Sample(0)
        assert screen_sample(task, delivery, SEGMENTS - 1, "cpu").drift == 0


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("cnn", "lstm", "bf16")
        else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in zoo.ZOO
    ],
)
def test_no_honest_segment_of_a_common_model_is_implausible(name):
    torch.manual_seed(0)
    case = zoo.ZOO[name]()
    trained = [each for each in case.model.parameters() if each.requires_grad]
    own = Trial(job_for(case, optimizer=torch.optim.AdamW(trained), steps_per_round=SEGMENTS))
    (task,), (delivery,) = own.tasks(), own.deliveries()
    found = [replay_sample(task, delivery, segment, "cpu") for segment in range(SEGMENTS)]
    assert found == [Sample(0)] * SEGMENTS


@pytest.mark.parametrize("cheat", range(STAGES))
def test_a_change_in_the_last_bit_is_pinned_on_its_stage_and_segment(trial, cheat):
    tasks = trial.tasks(STAGES)
    work = [(OffByOneBit if n == cheat else StageRound)(task) for n, task in enumerate(tasks)]
    deliveries = record_pipeline(work, [NUMERICS] * STAGES)
    found = [replay(t, d, range(SEGMENTS), "cpu") for t, d in zip(tasks, deliveries, strict=True)]
    assert {stage: each.segment for stage, each in enumerate(found) if each} == {cheat: 2}


def test_a_trace_is_anchored_at_both_ends(trial):
    assignment, honest = trial.tasks(STAGES)[1].assignment, trial.deliveries(STAGES)[1]
    first, *middle, last = honest.leaves
    other = digest_of(b"other")
    for leaves, flaw in [
        ((first, *middle[1:], last), "the job fixes 5"),
        ((replace(first, state=other), *middle, last), "does not start from the round's model"),
        ((first, *middle, replace(last, state=other)), "does not end in its update"),
        ((first, *reversed(middle), last), "out of order"),
    ]:
        assert flaw in replace(honest, leaves=leaves).flaw(assignment, SEGMENTS)


def test_every_segment_is_about_as_likely_to_be_audited():
    draws = [draw_segments(digest_of(b"%d" % n), "0xSeat", 10, 0.25) for n in range(1000)]
    assert {len(set(draw)) for draw in draws} == {3}
    assert all(250 < sum(segment in draw for draw in draws) < 350 for segment in range(10))


def test_each_stage_of_a_rerun_keeps_its_own_number_of_threads(trial):
    seen, before = set(), torch.get_num_threads()

    class Counting(StageRound):
        def run_step(self, step, channel):
            super().run_step(step, channel)
            seen.add((self.number, torch.get_num_threads()))

    work = [Counting(task) for task in trial.tasks(STAGES)]
    record_pipeline(work, [NUMERICS] * STAGES, threads=[2, 1, 3])
    assert seen == {(0, 2), (1, 1), (2, 3)} and torch.get_num_threads() == before
