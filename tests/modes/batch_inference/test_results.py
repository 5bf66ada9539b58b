from msgspec import structs

from tdml.blobs import MemoryBlobs
from tdml.digests import digest_of
from tdml.modes.batch_inference.results import results_follow_trace
from tdml.proof.pipeline import rerun_pipeline
from tdml.training.spec import Assignment, Task
from tdml.training.updates import Update
from tdml_client import Job
from tdml_client.preparation import prepare_map
from tests.end_to_end.jobs import blobs, small_model
from tests.training.harness import NUMERICS


def test_a_map_trace_cannot_swap_earlier_results_in_its_last_segment():
    store, job = MemoryBlobs(), Job(small_model(), train=blobs(32)[0], loss=None, batch_size=8)
    prepared = prepare_map(job, "predict", 1, lambda _: store)
    place = Assignment(1, 0, 0, (prepared.spec.blocks[-1].stop,), prepared.model_digest, (0,))
    (honest,) = rerun_pipeline([Task(prepared.spec, place, store, store, store)], NUMERICS, "cpu")
    assert results_follow_trace(honest)
    for segment in range(3):
        swapped = Update(honest.update.parts | {segment: digest_of(b"invented")})
        assert not results_follow_trace(structs.replace(honest, update=swapped))
