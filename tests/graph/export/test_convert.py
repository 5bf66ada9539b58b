import pytest
import torch
from torch import nn
from torch.export import Dim

from tdml.core import JobError
from tdml.core.torch_internals import expression_of
from tdml.graph.export.convert import convert
from tdml.graph.ir import Formula, Input


class Counts(nn.Module):
    def __init__(self, dimension):
        super().__init__()
        self.dimension = dimension

    def forward(self, x):
        return torch.ones(1) * x.shape[self.dimension]


def converted(dimension):
    """Both dimensions are symbols to the tracer, and only the first is the batch."""
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    traced = torch.export.export(Counts(dimension), (torch.ones(3, 5),), dynamic_shapes=shapes)
    (column,) = traced.graph.find_nodes(op="placeholder")
    sizes = {expression_of(column.meta["val"].shape[0]): Formula("rows")}
    return convert(traced.graph_module, [Input("x")], ["output"], sizes, [])


def test_the_batch_size_becomes_a_formula():
    nodes, *_ = converted(0)
    assert nodes[-1].args["other"] == Formula("rows")


def test_no_other_size_is_taken_for_the_batch_size():
    with pytest.raises(JobError, match="a size out of the data"):
        converted(1)
