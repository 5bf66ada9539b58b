import pytest
import torch

from tdml.modes.placement import Placement
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.probe import run_probe
from tdml.proof.replay import replay, screen_sample
from tdml.proof.trace import Numerics
from tdml.protocol.state import Seat
from tests.end_to_end.jobs import small_job
from tests.training.harness import Trial

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="This machine has no GPU.")


@pytest.mark.parametrize("stages", [1, 2])
def test_a_round_on_the_gpu_replays_to_the_bit_there_and_closely_on_the_cpu(stages):
    bench, trial = InlineExecutor("cuda"), Trial(small_job(pipelines=1, stages=stages))
    tasks, probe = (
        trial.tasks(stages),
        Placement(trial.spec).probe(Seat("", 0, 0), trial.cuts(stages)),
    )
    numerics = Numerics(bench.profile, bench.run(run_probe, trial.spec, probe, "cuda"))
    assert bench.obstacle(trial.spec, probe, numerics) is None
    for task, delivery in zip(
        tasks, bench.run(rerun_pipeline, tasks, numerics, "cuda"), strict=True
    ):
        assert bench.run(replay, task, delivery, range(1, 4), "cuda") is None
        assert screen_sample(task, delivery, 1, "cpu").drift < 0.01
