"""What this process computes on a card, a validator's worker reproduces there to the bit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.judging.audit import SCREEN_TOLERANCE
from tdml.modes.placement import Placement
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import record_pipeline, rerun_pipeline
from tdml.proof.probe import run_probe
from tdml.proof.replay import replay, screen_sample
from tdml.proof.trace import Numerics
from tdml.protocol.state import Seat
from tdml.training.optimizers import StageOptimizer
from tdml_node.adversaries.rounds import FORGERIES, ForgedRound
from tdml_node.workers.pool import ProcessPool
from tests import cards
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import shared_fork_server
from tests.graph import zoo
from tests.proof.test_replay import OffByOneBit
from tests.training.harness import Trial, job_for

pytestmark = cards.needs_card

SEGMENTS = 4


@pytest.fixture(scope="module")
def trainer():
    return InlineExecutor("cuda")


@pytest.fixture(scope="module")
def validator():
    return ProcessPool(shared_fork_server(), cards.ON_CARD)


def trial_of(case, optimizer=torch.optim.AdamW, **settings):
    defaults = {"batch_size": 64, "rounds": 2, "steps_per_round": SEGMENTS}
    optimizer = optimizer(case.model.parameters(), lr=1e-3)
    return Trial(job_for(case, rows=256, optimizer=optimizer, **defaults | settings))


def train(trainer, tasks):
    return trainer.run(rerun_pipeline, tasks, Numerics(trainer.profile, ""), "cuda")


def drift(task, delivery, segment, device):
    return screen_sample(task, delivery, segment, device).drift


def assert_replays(trial, stages, trainer, validator):
    """The probe, and two rounds: whole, and each segment from its checkpoint."""
    for stage in range(stages):
        probe = Placement(trial.spec).probe(Seat("", 0, stage), trial.cuts(stages))
        numerics = Numerics(trainer.profile, trainer.run(run_probe, trial.spec, probe, "cuda"))
        assert validator.why_not_replayable(trial.spec, probe, numerics) is None
    deliveries = ()
    for round in (1, 2):
        tasks = trial.tasks(stages, round=round, before=deliveries)
        deliveries = train(trainer, tasks)
        assert deliveries[-1].update.train_loss is not None
        for task, delivery in zip(tasks, deliveries, strict=True):
            assert delivery.update.carried
            for segments in (range(SEGMENTS), *(range(n, n + 1) for n in range(SEGMENTS))):
                assert validator.run(replay, task, delivery, segments, "cuda") is None


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("name", cards.MODELS)
def test_rounds_with_dropout_and_kept_state_replay(name, stages, trainer, validator):
    trial = trial_of(cards.MODELS[name](), stages=stages, micro_batches=2, clip_norm=1.0)
    assert_replays(trial, stages, trainer, validator)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_kind_of_model_replays(name, trainer, validator):
    assert_replays(trial_of(zoo.ZOO[name](), stages=2), 2, trainer, validator)


@pytest.mark.parametrize("name", cards.MODELS)
def test_the_cuts_do_not_change_the_bits(name, trainer):
    trial = trial_of(cards.MODELS[name](), stages=2, micro_batches=2)
    one, two = (
        {n: d for each in train(trainer, trial.tasks(stages)) for n, d in each.update.parts.items()}
        for stages in (1, 2)
    )
    assert one == two


def test_a_change_in_the_last_bit_is_found(trainer, validator):
    (task,), numerics = trial_of(cards.cnn()).tasks(), Numerics(trainer.profile, "")
    (delivery,) = trainer.run(record_pipeline, [OffByOneBit(task, "cuda")], [numerics])
    assert validator.run(replay, task, delivery, range(SEGMENTS), "cuda").segment == 2


def test_an_optimizers_step_needs_no_copy_of_all_the_weights():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))
    recipe = trial_of(zoo.Case(model, F.cross_entropy, zoo.classes(512))).spec.recipe
    parameters = dict(model.cuda().named_parameters())
    optimizer = StageOptimizer(recipe, parameters, version=2)
    for step in range(2):
        model(torch.ones(512, device="cuda")).sum().backward()
        held_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        optimizer.step(step)
    assert 0 < torch.cuda.max_memory_allocated() - held_bytes < 4 * model[0].weight.nbytes


@pytest.mark.parametrize("name", cards.RACING)
def test_an_operator_without_a_deterministic_kernel_trains_and_replays(name, trainer, validator):
    trial = trial_of(cards.racing(name), torch.optim.Adam)
    assert_replays(trial, 1, trainer, validator)
    (task,) = trial.tasks()
    assert drift(task, *train(trainer, [task]), 1, "cpu") < 0.01


class Frozen(cards.Lstm):
    def train(self, mode=True):
        super().train(mode)
        self.lstm.eval()
        return self


def test_gradients_pass_through_a_recurrent_layer_in_eval_mode(trainer, validator):
    trial = trial_of(zoo.Case(Frozen(0.25), F.cross_entropy, cards.tokens))
    assert_replays(trial, 1, trainer, validator)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_round_on_the_card_is_close_to_the_cpus(stages, trainer):
    tasks = Trial(small_job(pipelines=1, stages=stages)).tasks(stages)
    for task, delivery in zip(tasks, train(trainer, tasks), strict=True):
        assert drift(task, delivery, 1, "cpu") < 0.01


@pytest.mark.parametrize("name", ["cnn", "transformer", "embeddings", "lstm"])
def test_screening_on_the_cpu_passes_honest_dropout_and_no_sign_flip(name, trainer):
    (task,) = trial_of(cards.MODELS[name](), batch_size=16).tasks()
    forged = ForgedRound(FORGERIES["sign-flip"], task, "cuda")
    (honest,) = train(trainer, [task])
    (cheat,) = trainer.run(record_pipeline, [forged], [honest.numerics])
    assert max(drift(task, honest, n, "cpu") for n in range(SEGMENTS)) < SCREEN_TOLERANCE
    assert drift(task, cheat, 0, "cpu") > SCREEN_TOLERANCE
