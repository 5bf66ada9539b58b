from msgspec.structs import replace

from tdml.modes.placement import Placement
from tdml.proof.executor import InlineExecutor
from tdml.proof.probe import run_probe
from tdml.proof.trace import Numerics
from tdml.protocol.state import Seat
from tests.end_to_end.jobs import small_job
from tests.graph.jobs import as_on_a_node
from tests.training.harness import Trial


def test_a_machine_with_a_card_replays_a_cpus_work_on_its_cpu_and_no_other_cards():
    trial, executor = Trial(small_job()), InlineExecutor()
    spec, probe = trial.spec, Placement(trial.spec).probe(Seat("", 0, 0), trial.cuts(1))
    with as_on_a_node():
        on_cpu = Numerics(executor.profile, executor.run(run_probe, spec, probe, "cpu"))
        executor.device, executor.profile = "cuda:99", replace(on_cpu.profile, device="cuda A")
        assert executor.why_not_replayable(spec, probe, on_cpu) is None
    on_another = replace(on_cpu, profile=replace(on_cpu.profile, device="cuda B"))
    assert "cannot be reproduced" in executor.why_not_replayable(spec, probe, on_another)
