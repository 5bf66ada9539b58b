import torch

from tdml_client.map_jobs import map_job


def test_a_job_of_a_plain_function_is_not_named_for_a_private_class():
    rows = torch.zeros(4, 2)
    assert map_job(torch.relu, rows, None, {}).name == "Transform"
    assert map_job(torch.relu, rows, None, {"name": "Clean"}).name == "Clean"
    assert map_job(torch.nn.ReLU(), rows, None, {}).name is None
