"""What the client and the daemons really write is enough for the API to describe each mode."""

import httpx
import pytest
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import QuickNetwork

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def network(tmp_path):
    rows, labels = blobs(1000, seed=5)
    save_file({"0": rows, "1": labels}, file := tmp_path / "visits")
    with QuickNetwork(2, 2, datasets={"visits": [file, file]}, max_epsilon=4) as network:
        yield network


def test_a_real_job_of_each_mode_is_described_as_what_it_is(network):
    client, rows = network.client(), blobs(64)
    (staged := client.submit(small_job(pipelines=1, stages=2))).wait()
    client.extend(staged.id, rounds=1).wait()
    client.submit(small_job(mode="gradient", consistency=2)).wait()
    client.submit(small_job(train="visits", batch_size=32, epsilon=3, delta=1e-5)).wait()
    client.evaluate(small_model(), rows, loss=F.cross_entropy, pipelines=2)
    with client.serve(small_model(), example=rows[0], batch_size=4, window=5) as service:
        service.predict(rows[0])

    def get(path):
        return httpx.get(network.api_url + path, trust_env=False).json()

    eventually(lambda: get("/v1/overview")["jobs"]["settled"] == 6, 60)
    jobs = [get(f"/v1/jobs/{number}") for number in range(1, 7)]
    assert [(job["mode"], job["mode_title"], job["extends"]) for job in jobs] == [
        ("local-steps", "local SGD in 2 stages", None),
        ("local-steps", "local SGD in 2 stages", 1),
        ("gradient", "asynchronous gradient mode", None),
        ("federated", "federated, with differential privacy", None),
        ("map", "map job (evaluate)", None),
        ("service", "service", None),
    ]
    assert [job["loss"] is not None for job in jobs] == [job["words"]["trains"] for job in jobs]
    # These two are all that tells a map job of execution version 1 from one that trains.
    assert (jobs[4]["loss"], jobs[4]["model"]) == (None, jobs[4]["terms"]["model"])
    assert jobs[5]["terms"]["round_interval_seconds"] > 0
