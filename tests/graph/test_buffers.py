"""How the buffers of several pipelines become one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml_client import Job
from tests.graph.export.test_export import around, assigns_to_a_buffer
from tests.training.harness import Trial


class HandWrittenNorm(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.register_buffer("u", F.normalize(torch.randn(1, width)))

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight)
            u = F.normalize(v @ self.weight.t()) if self.training else self.u
            if self.training:
                self.u.copy_(u)
        return F.linear(x, self.weight / (u @ self.weight @ v.t()), self.bias)


NORMS = {
    "parametrization": lambda n: nn.utils.parametrizations.spectral_norm(nn.Linear(n, n)),
    "hook": lambda n: nn.utils.spectral_norm(nn.Linear(n, n)),
    "by hand": HandWrittenNorm,
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_spectral_norm_holds_for_the_mean_of_several_pipelines(kind):
    inputs = torch.randn(256, 16)
    rows = inputs, (inputs[:, 0] * inputs[:, 1] > 0).long()
    layers = [NORMS[kind](16) for _ in range(4)]
    model = nn.Sequential(*(m for each in layers for m in (each, nn.ReLU())), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    settings = {"batch_size": 16, "pipelines": 2, "rounds": 1, "steps_per_round": 60}
    job = Job(model, train=rows, loss=F.cross_entropy, optimizer=optimizer, **settings)
    model.load_state_dict(Trial(job).train())
    for layer in layers:
        matrix = layer.eval()(torch.eye(16)) - layer.bias
        assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.05)


def queues(self, x):
    self.memory.copy_(torch.cat([self.memory[1:], x.detach().mean()[None]]))
    return x


def keeps_the_peak(self, x):
    self.memory = torch.maximum(self.memory, x.detach().amax(0))
    return x


def follows_a_weight(self, x):
    with torch.no_grad():
        self.memory.lerp_(self.inner.bias, 0.1)
    return self.inner(x)


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        (assigns_to_a_buffer, None),
        (follows_a_weight, None),
        (queues, "best"),
        (keeps_the_peak, "best"),
    ],
)
def test_only_running_averages_are_averaged(step, rule):
    program, _ = around(step, nn.Linear(8, 8)).export()
    (memory,) = (tensor for tensor in program.tensors if tensor.role == "buffer")
    assert memory.merge == rule


def test_batch_norms_statistics_are_averaged_even_if_it_runs_twice():
    program, _ = around(
        lambda self, x: self.inner(self.inner(x).relu()), nn.BatchNorm1d(8)
    ).export()
    assert [tensor.merge for tensor in program.tensors if tensor.role == "buffer"] == [None] * 3
