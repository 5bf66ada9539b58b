import pytest
import torch

from tdml.core import FormatError
from tdml.graph.flow import Flow
from tdml.graph.ir import Formula, Graph, Input, Node, Result
from tdml.graph.runtime.interpreter import bind, interpret
from tdml.graph.shapes import BatchShape

NODES = (
    Node("neg.default", {"self": Input("x")}),
    Node("mm.default", {"self": Result(0), "mat2": Result(0)}, layer="square"),
    Node("sum.default", {"self": Result(1)}),
)
CALLS = bind(Flow(Graph(NODES, {"loss": Result(2)})), BatchShape(2), torch.device("cpu"))


def test_only_the_outputs_outlive_a_run():
    values = {"column.x": torch.ones(2, 2)}
    interpret(CALLS, values)
    assert values == {"node.2": 8}


def test_a_wrapper_sees_each_node_and_decides_its_result():
    seen, values = [], {"column.x": torch.ones(2, 2)}

    def doubling(call, values):
        seen.append((call.node, list(values)))
        return 2 * call.run(values)

    interpret(CALLS, values, doubling)
    assert seen == list(zip(NODES, [["column.x"], ["node.0"], ["node.1"]], strict=True))
    assert values == {"node.2": 128}


def test_an_error_names_its_node():
    with pytest.raises(RuntimeError, match=r"Raised by mm\.default in layer 'square'"):
        interpret(CALLS, {"column.x": torch.ones(2, 3)})


def test_a_size_without_a_value_names_its_layer():
    size = Formula("floordiv", (Formula("rows"), 0))
    graph = Graph((Node("ones.default", {"size": (size,)}, "mask"),), {"output": Result(0)})
    with pytest.raises(FormatError, match=r"Layer 'mask'.*a batch of 2 rows"):
        bind(Flow(graph), BatchShape(2), torch.device("meta"))
