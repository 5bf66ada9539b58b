"""Whole exported models, with their losses, run portably and stay close to PyTorch's own."""

from functools import partial

import pytest
import torch
from msgspec import structs

from benchmarks.model_sweep.architectures import ARCHITECTURES
from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.kernel import only_backends
from tdml.training.parts import Snapshot, read_parts
from tdml_client import Job
from tests.arithmetic.checks import assert_same_bits
from tests.arithmetic.other_machine import OtherMachine
from tests.graph import chain, routers, zoo
from tests.training.harness import Trial

PORTABLE = arithmetic_named("portable")
FLOAT32 = [name for name in zoo.ZOO if name not in ("bf16", "regions")]
QUICK = ("mlp", "cnn", "gpt2", "lstm", "regression")


def without_dropout(graph):
    def calmed(node):
        rate = {"dropout.default": "p", "scaled_dot_product_attention.default": "dropout_p"}
        if node.op not in rate:
            return node
        return structs.replace(node, args=node.args | {rate[node.op]: 0.0})

    return structs.replace(graph, nodes=tuple(map(calmed, graph.nodes)))


def tensors_of(result):
    return [*result.outputs.values(), *result.gradients.values(), *result.buffers.values()]


def assert_runs_portably(program, state, batch):
    calm = structs.replace(program, train=without_dropout(program.train))
    for graph in (calm.train, calm.eval):
        run = partial(chain.run, calm, graph, state, batch)
        ours, native = run(arithmetic=PORTABLE), run()
        torch.testing.assert_close(ours.outputs, native.outputs, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(ours.buffers, native.buffers, rtol=1e-4, atol=1e-4)
        largest = max((float(each.abs().max()) for each in native.gradients.values()), default=0)
        torch.testing.assert_close(ours.gradients, native.gradients, rtol=0, atol=1e-3 * largest)

    step = partial(chain.run, program, program.train, state, batch, arithmetic=PORTABLE)
    here = step()
    with only_backends(()), OtherMachine():
        there = step()
    assert_same_bits(tensors_of(there), tensors_of(here))


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.exhaustive) for n in FLOAT32]
)
def test_a_model_of_each_kind_runs_portably(name):
    case, program, state = zoo.exported(name)
    torch.manual_seed(0)
    assert_runs_portably(program, state, case.batch(4))


@pytest.mark.parametrize(
    "route",
    [
        routers.STYLES[0],
        *(pytest.param(each, marks=pytest.mark.exhaustive) for each in routers.STYLES[1:]),
    ],
)
def test_a_mixture_of_experts_runs_portably(route):
    torch.manual_seed(0)
    case = routers.mixture(route)
    assert_runs_portably(*case.export(), case.batch(4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["bert", "t5", "mixtral+router_loss"])
def test_padded_batches_of_several_lengths_run_portably(name):
    torch.manual_seed(0)
    workload = ARCHITECTURES[name]()
    loader = torch.utils.data.DataLoader(workload.batches, batch_size=None)
    optimizer = torch.optim.SGD(workload.model.parameters(), lr=0.01)
    settings = {"epochs": 1, "pipelines": 1, "loss": None, "arithmetic": "portable"}
    job = Job(workload.model, train=loader, validation=loader, optimizer=optimizer, **settings)
    trial = Trial(job)
    snapshot = Snapshot.read(trial.prepared.model_digest, trial.blobs)
    state = read_parts(trial.spec.parts, snapshot, trial.blobs)
    for batch in workload.batches[1:]:
        assert_runs_portably(trial.spec.program, state, batch)
