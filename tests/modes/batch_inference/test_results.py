import pytest
from msgspec import structs

from tdml.core import digest_of
from tdml.core.blobs import MemoryBlobs
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.modes import mode_of
from tdml.proof.pipeline import rerun_pipeline
from tdml.training.spec import Assignment, Task
from tdml.training.updates import Update
from tdml_client import Job
from tdml_client.map_jobs import prepare_map
from tdml_client.preparation import Target
from tests.end_to_end.jobs import blobs, small_model
from tests.training.harness import NUMERICS


@pytest.mark.parametrize("version", EXECUTION_VERSIONS)
def test_a_map_trace_cannot_swap_earlier_results_in_its_last_segment(version):
    store, job = MemoryBlobs(), Job(small_model(), train=blobs(32)[0], loss=None, batch_size=8)
    prepared = prepare_map("predict", job, Target(1, execution_version=version), lambda _: store)
    place = Assignment(1, 0, 0, (prepared.spec.blocks[-1].stop,), prepared.model_digest, (0,))
    (honest,) = rerun_pipeline([Task(prepared.spec, place, store, store, store)], NUMERICS, "cpu")
    mode, results = mode_of(prepared.spec), honest.update.by_name(prepared.spec).results
    assert mode.trace_flaw(honest, 1) is None
    for segment in range(3):
        swapped = Update({}, results=results | {segment: digest_of(b"invented")})
        forged = structs.replace(honest, update=swapped.as_committed(prepared.spec))
        assert "results are not those" in mode.trace_flaw(forged, 1)
