import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from tdml.core import FormatError, encode
from tdml.core.tensors import TensorSpec
from tdml.graph import limits
from tdml.graph.allowed import ALLOWED
from tdml.graph.ir import (
    Column,
    Formula,
    Graph,
    Input,
    Node,
    Program,
    Result,
    State,
    StateTensor,
    Symbol,
)
from tdml.graph.runtime.stage import Stage
from tdml.graph.shapes import BatchShape
from tests.graph import zoo
from tests.graph.mutations import load, mutate, operator_names

X, W, FIRST, SECOND = Input("x"), State("w"), Result(0), Result(1)
VECTOR = TensorSpec("float32", (4,))


def program(*nodes, cuts=(), spec=VECTOR):
    graph = Graph(nodes, {"output": Result(len(nodes) - 1)}, cuts)
    return Program(None, graph, (StateTensor("w", spec, "frozen", ("w",)),), (Column("x", VECTOR),))


def call(op, *self, **args):
    return Node(op, {"self": self[0], **args} if self else args)


def nested(depth):
    formula = Formula("rows")
    for _ in range(depth):
        formula = Formula("add", (formula, 1))
    return formula


RELU = call("relu.default", X)
SPLIT = [call("unbind.int", X), call("getitem", FIRST, index=0)]
VIEW = call("select.int", FIRST, dim=0, index=0)
SKIPPING = [call("any.default", X), replace(RELU, when=FIRST)]
CHOICE = call("choose", SECOND, condition=FIRST, other=X)
FOUND, SIZE = call("nonzero.default", X), Formula("size", (FIRST, 0))
LONG = call("expand.default", W, size=(10**8, 4))


@pytest.mark.parametrize(
    "op",
    [
        *("from_file.default", "save.default", "_print.default", "os.system", "__class__.default"),
        *("as_strided.default", "set_.source_Storage", "resize_.default", "empty_strided.default"),
        *(
            "_unsafe_index.Tensor",
            "view.dtype",
            "add.out",
            "add.int",
            "sort.int",
            "_unique2.default",
        ),
        *("c10d.allreduce_.default", "relu", "relu.__call__", "relu.default.x", ""),
    ],
)
def test_an_unlisted_operator_is_refused(op):
    with pytest.raises(FormatError, match="not one that TDML allows"):
        load(encode(program(call(op, X))))


HOSTILE = {
    "terabyte": (program(call("zeros.default", size=(10**12,))), "4,000,000,000,000 bytes"),
    "terabyte by rows": (
        program(call("new_ones.default", X, size=(Formula("mul", (Formula("rows"), 10**12)),))),
        "limits are",
    ),
    "terabyte inside a kernel": (
        program(
            call("ones.default", size=(1, 10**6, 1)),
            call("scaled_dot_product_attention.default", query=FIRST, key=FIRST, value=FIRST),
        ),
        "limits are",
    ),
    "terabyte of weights": (program(RELU, spec=TensorSpec("uint8", (10**12,))), "bytes in 'w'"),
    "many pieces": (program(LONG, call("unbind.int", FIRST), RELU), "100,000,000 pieces"),
    "many nodes": (program(*[call("x")] * (limits.MAX_NODES + 1)), "100,001 nodes"),
    "deep formula": (program(call("add.Tensor", X, other=nested(40))), "levels in a formula"),
    "huge power": (
        program(call("add.Tensor", X, other=Formula("pow", (9, 9**9)))),
        "no usable value",
    ),
    "numbers for tensors": (program(call("add.Tensor", 1, other=2)), "no tensor"),
    "later node": (program(call("relu.default", FIRST)), "does not exist yet"),
    "negative node": (program(RELU, call("relu.default", Result(-1))), "does not exist yet"),
    "unknown weight": (program(call("relu.default", State("v"))), "does not exist yet"),
    "device": (program(call("_to_copy.default", X, device="cuda")), "takes"),
    "dtype by number": (program(call("_to_copy.default", X, dtype=13)), "ScalarType"),
    "unknown symbol": (program(call("_to_copy.default", X, dtype=Symbol("load"))), "ScalarType"),
    "missing argument": (program(call("mul.Tensor", X)), "needs"),
    "wrong shapes": (program(call("mm.default", X, mat2=X)), "cannot run mm.default"),
    "reads out of bounds": (
        program(call("sum.default", W), call("_weight_norm.default", v=X, g=FIRST)),
        "1 gains do not fit",
    ),
    "writes rows": (program(call("relu_.default", X)), "may only read"),
    "writes a weight through a view": (
        program(call("type_as.default", W, other=X), call("zero_.default", FIRST)),
        "may only read",
    ),
    "writes a weight through a no-op": (
        program(call("einsum.default", equation="i", tensors=(W,)), call("zero_.default", FIRST)),
        "may only read",
    ),
    "returns a tuple": (program(SPLIT[0]), "not one of its tensors"),
    "cuts a tuple": (program(*SPLIT, cuts=(1,)), "belong together"),
    "cuts a view from its base": (
        program(RELU, VIEW, call("zero_.default", SECOND), call("neg.default", FIRST), cuts=(2,)),
        "belong together",
    ),
    "cuts out of order": (program(RELU, RELU, RELU, cuts=(2, 1)), "out of order"),
    "reads a skipped value": (program(*SKIPPING, call("neg.default", SECOND)), "may skip"),
    "returns a skipped value": (program(*SKIPPING), "may skip"),
    "chooses the skipped value": (
        program(*SKIPPING, call("choose", X, condition=FIRST, other=SECOND)),
        "may skip",
    ),
    "cuts a branch": (program(*SKIPPING, CHOICE, cuts=(2,)), "belong together"),
    "many conditions": (
        program(call("gt.Scalar", X, other=0), SKIPPING[1], CHOICE),
        "not one bool",
    ),
    "later condition": (program(replace(RELU, when=SECOND), RELU), "does not exist yet"),
    "cuts a selection": (program(FOUND, call("sum.default", FIRST), cuts=(1,)), "belong together"),
    "terabyte selected": (
        program(
            call("expand.default", W, size=(4 * 10**9, 4)),
            call("nonzero.default", FIRST),
            call("sum.default", SECOND),
        ),
        "limits are",
    ),
    "grows as its selection shrinks": (
        program(
            FOUND,
            call("zeros.default", size=(Formula("mul", (Formula("sub", (8, SIZE)), 10**12)),)),
            call("sum.default", SECOND),
        ),
        "could not bound",
    ),
    "size from an item": (
        program(
            call("sum.default", X),
            call("arange.default", end=Formula("item", (FIRST,))),
            call("sum.default", SECOND),
        ),
        "could not bound",
    ),
    "escape in a name": (program(replace(RELU, layer="\x1b[2J")), "cannot be printed"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_graph_is_refused_before_it_runs(name):
    hostile, message = HOSTILE[name]
    with pytest.raises(FormatError, match=message):
        load(encode(hostile))


def test_a_cut_cannot_part_the_uses_of_a_buffer():
    _, regions, _ = zoo.exported("regions")
    update = next(i for i, node in enumerate(regions.train.nodes) if node.op == "lerp_.Scalar")
    with pytest.raises(FormatError, match="belong together"):
        load(encode(replace(regions, train=replace(regions.train, cuts=(update + 1,)))))


def test_a_recurrent_layer_must_have_weights_of_the_size_that_its_kernel_reads():
    _, lstm, _ = zoo.exported("lstm")
    short = TensorSpec("float32", (1,))
    tensors = [replace(t, spec=short) if t.name == "lstm.bias_hh_l1" else t for t in lstm.tensors]
    with pytest.raises(FormatError, match="do not fit each other"):
        load(encode(replace(lstm, tensors=tuple(tensors))))


def test_uninitialised_tensors_are_zeros():
    empty, _ = load(encode(program(call("new_empty.default", X, size=(4096,)))))
    stage = Stage(empty, empty.eval, 0, 1)
    for _ in range(5):
        output = stage.forward({}, {"x": torch.ones(1, 4)}, {}, BatchShape(1), 0)["output"]
        assert not output.any()
        output.fill_(7)


def test_every_listed_operator_exists():
    families = {name.partition(".")[0] for name in operator_names()}
    assert [name for name in ALLOWED if not families & {name, f"{name}_"}] == []


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_program_is_refused_or_sound():
    seeds = [encode(zoo.exported(name)[1]) for name in ("mlp", "cnn", "lstm", "regions")]
    draw, outcomes = random.Random(0), Counter()
    for _ in range(250):
        try:
            loaded, measured = load(mutate(draw.choice(seeds), draw))
        except FormatError:
            outcomes["refused"] += 1
            continue
        outcomes["accepted"] += 1
        assert measured[-1][-1].stop == len(loaded.eval.nodes)
        assert load(encode(loaded)) == (loaded, measured)
    assert min(outcomes["refused"], outcomes["accepted"]) > 10
