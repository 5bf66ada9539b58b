"""A model on an accelerator is exported from copies, and left where it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.graph.export.program import export
from tdml.graph.export.sample import Sample


class Elsewhere(torch.Tensor):
    """Says that it is on a card, and gives its values only to whoever asks for a copy."""

    device = torch.device("cuda", 0)

    def to(self, device):
        assert device == "cpu"
        return self.as_subclass(torch.Tensor).clone()


def pretend(model):
    for module in model.modules():
        for name, value in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(value.detach().as_subclass(Elsewhere)))
        for name, value in module.named_buffers(recurse=False):
            setattr(module, name, value.as_subclass(Elsewhere))


NO_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a CUDA card.")


@pytest.mark.parametrize("move", [pretend, pytest.param(nn.Module.cuda, marks=NO_CARD)])
def test_a_model_on_a_card_gives_the_program_that_it_gives_on_the_cpu(move):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    sample = Sample.flat({"0": torch.randn(4, 4), "1": torch.arange(4)}, keywords=False)
    due, due_state = export(model, F.cross_entropy, sample)
    move(model)
    model[2].weight = model[0].weight
    held = [*model.parameters(), *model.buffers()]
    program, state = export(model, F.cross_entropy, sample)
    assert program == due
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    torch.testing.assert_close(state, due_state, rtol=0, atol=0)
    assert list(map(id, held)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert all(tensor.device.type == "cuda" for tensor in held)
