"""Graphs that try to make a portable result depend on the strides that kernels leave."""

import pytest
import torch

from tdml.arithmetic import NATIVE, arithmetic_named
from tdml.arithmetic.portable.arithmetic import Portable
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import only_backends
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Formula, Graph, Node, Result, State
from tdml.graph.runtime.interpreter import Call, interpret
from tdml.graph.shapes import BatchShape
from tests.arithmetic.checks import assert_same_bits

PORTABLE, W = arithmetic_named("portable"), State("w")


class _Transposing(Portable):
    """Its `neg` leaves a result column by column, as some backend might."""

    def operator(self, name, native):
        call = super().operator(name, native)
        return (lambda x: call(x).T.contiguous().T) if name == "neg.default" else call


def node(op, source, **args):
    """A whole number in `source` or `other` names an earlier node."""
    args = {"self": source} | args
    named = {k: Result(v) for k, v in args.items() if k in ("self", "other") and type(v) is int}
    return Node(op, args | named)


def graph_of(nodes):
    return Graph((node("neg.default", W), *nodes), {"output": Result(len(nodes))})


def run(nodes, arithmetic):
    flow, weight = Flow(graph_of(nodes)), noise(6, 6).requires_grad_()
    place = BatchShape(2), torch.device("cpu"), arithmetic
    values = {name_of(W): weight}
    interpret([Call(flow, index, *place) for index in range(len(nodes) + 1)], values)
    (output,) = values.values()
    return output.detach(), *torch.autograd.grad(output, weight, noise(*output.shape, seed=1))


GRAPHS = {
    "a write through a reshape": [
        node("reshape.default", 0, shape=(36,)),
        node("mul_.Tensor", 1, other=3.0),
        node("add.Tensor", 0, other=1.0),
    ],
    "a write behind a flatten": [
        node("flatten.using_ints", 0),
        node("relu_.default", 0),
        node("mul.Tensor", 1, other=3.0),
    ],
    "a write through contiguous": [
        node("contiguous.default", 0),
        node("mul_.Tensor", 1, other=3.0),
        node("sub.Tensor", 2, other=0),
    ],
    "a write that nothing else sees": [
        node("reshape.default", 0, shape=(36,)),
        node("mul_.Tensor", 1, other=0.3),
        node("relu_.default", 2),
    ],
    "a source that overlaps its target": [
        node("t.default", 0),
        node("add_.Tensor", 0, other=1),
        node("mul.Tensor", 1, other=3.0),
    ],
    "gradients that meet at contiguous": [
        node("contiguous.default", 0),
        node("mul.Tensor", 1, other=0.3),
        node("mul.Tensor", 0, other=0.7),
        node("mul.Tensor", 1, other=1.9),
        node("add.Tensor", 2, other=3),
        node("add.Tensor", 5, other=4),
    ],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_no_result_depends_on_the_strides_that_a_kernel_leaves(name):
    found = run(GRAPHS[name], PORTABLE)
    assert_same_bits(run(GRAPHS[name], _Transposing("portable", 20)), found)
    if "overlaps" not in name:  # which PyTorch leaves undefined
        torch.testing.assert_close(found, run(GRAPHS[name], NATIVE))


@pytest.mark.parametrize("op", ["flatten.using_ints", "contiguous.default"])
def test_no_layout_makes_a_result_of_no_grad_ask_for_a_gradient(op):
    flow = Flow(graph_of([Node(op, {"self": Result(0)}, no_grad=True)]))
    for arithmetic in PORTABLE, _Transposing("portable", 20):
        place = BatchShape(2), torch.device("cpu"), arithmetic
        values = {name_of(W): noise(6, 6).requires_grad_()}
        interpret([Call(flow, index, *place) for index in (0, 1)], values)
        assert not values[name_of(Result(1))].requires_grad


def test_only_a_write_that_another_value_can_see_is_made_in_place():
    seen = {name: Flow(graph_of(nodes)).visible_writes(Result(0)) for name, nodes in GRAPHS.items()}
    assert not seen["a write that nothing else sees"]
    assert seen["a write through a reshape"] == seen["a write behind a flatten"] == [2]


@pytest.mark.parametrize("target", [0, 1])
def test_memory_that_a_view_repeats_cannot_be_written(target):
    nodes = [
        node("expand.default", 0, size=(3, 6, 6)),
        node("mul_.Tensor", target, other=3.0),
        node("mul.Tensor", 1, other=3.0),
    ]
    with pytest.raises(NotPortableError, match=r"repeats values.*clone"):
        run(nodes, PORTABLE)


@pytest.mark.parametrize("formula", [False, True])
def test_a_number_has_the_type_of_its_parameter(formula):
    """A backend would round this eps twice and the definition once, and bindings vary on a bool."""
    eps = 2**60 + 2**36 + 1

    def nodes(eps, dim):
        norm = {"input": Result(0), "normalized_shape": (6,), "eps": eps}
        return [Node("layer_norm.default", norm), node("softmax.int", 1, dim=dim)]

    odd = (Formula("add", (eps, 0)), Formula("lt", (0, 1))) if formula else (eps, True)
    with only_backends(()):
        found = run(nodes(*odd), PORTABLE)
    assert_same_bits(found, run(nodes(float(eps), 1), PORTABLE))


def test_a_power_in_a_formula_is_the_arithmetics_own():
    class Marked(Portable):
        def power(self, base, exponent):
            return 0.0

    nodes = [node("mul.Tensor", 0, other=Formula("pow", (Formula("rows", ()), -0.5)))]
    torch.testing.assert_close(run(nodes, PORTABLE), run(nodes, NATIVE))
    assert not run(nodes, Marked("portable", 20))[0].any()
