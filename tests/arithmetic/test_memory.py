"""A plan allows for the definition's own temporaries, which are more than any backend's."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tdml.arithmetic.portable.kernel import only_backends
from tdml.graph.planning.costs import measure
from tdml.graph.planning.memory import needs_by_span
from tdml.graph.shapes import BatchShape
from tdml.training.stage_round import StageRound
from tdml_client import Job
from tests.training.harness import Trial


class _Peak(TorchDispatchMode):
    """The most bytes that tensors made within it hold at once."""

    def __init__(self):
        super().__init__()
        self.peak_bytes, self._held = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        result = overload(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not each.is_meta:
                self._held[each.untyped_storage()] = each.untyped_storage().nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self._held.values()))
        return result


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        x = self.project(x)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)


def convolutional():
    layers = nn.Conv2d(3, 32, 5, padding=2), nn.BatchNorm2d(32), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.Conv2d(32, 32, 3), nn.MaxPool2d(3, 2))


MODELS = {
    "wide weights": (lambda: nn.Sequential(nn.Linear(700, 700), nn.Linear(700, 700)), (4, 700)),
    "many rows": (lambda: nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.LayerNorm(256)), (999, 8)),
    "attention": (Attending, (4, 2, 256, 8)),
    "convolutions": (convolutional, (16, 3, 32, 32)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_a_portable_step_fits_in_what_is_planned_for_it(name):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, rows = build(), torch.randn(shape)
    data = rows, torch.randn_like(model(rows))
    settings = {"batch_size": len(rows), "rounds": 1, "steps_per_round": 2, "clip_norm": 1.0}
    settings |= {"optimizer": torch.optim.AdamW(model.parameters()), "arithmetic": "portable"}
    trial = Trial(Job(model, train=data, validation=data, loss=F.mse_loss, **settings))
    spec, work = trial.spec, StageRound(trial.tasks()[0])
    blocks = measure(spec.program, spec.graph, [BatchShape(len(rows))], True, spec.arithmetic)
    need = needs_by_span(blocks, spec.program.tensors, 2)[0, len(blocks)]
    with only_backends(()), _Peak() as seen:
        work.begin()
        work.run_step(0, None)
        work.run_step(1, None)
    planned_bytes = need.state_bytes + need.working_bytes + need.kept_bytes
    assert planned_bytes / 5 < seen.peak_bytes <= planned_bytes
