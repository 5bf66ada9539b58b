import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.core import FormatError
from tdml.graph.runtime.stage import Stage
from tdml.graph.shapes import BatchShape
from tests.graph import zoo
from tests.graph.chain import assert_same_bits, run, specs, stages_of


def even_cuts(graph, stages):
    return [graph.cuts[len(graph.cuts) * part // stages] for part in range(1, stages)]


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("name", ["resnet", "gpt2", "vit"])
def test_two_and_four_stages_give_the_bits_of_one(name, stages):
    case, program, state = zoo.exported(name)
    graph, batch = program.train, case.batch(3)
    assert_same_bits(
        run(program, graph, state, batch),
        run(program, graph, state, batch, even_cuts(graph, stages)),
    )


@pytest.mark.parametrize("name", zoo.marked(zoo.ZOO))
def test_taking_every_cut_changes_no_bit(name):
    case, program, state = zoo.exported(name)
    for graph, rows in ((program.train, 3), (program.eval, 1)):
        batch = case.batch(rows)
        assert len(graph.cuts) >= 2
        assert_same_bits(
            run(program, graph, state, batch), run(program, graph, state, batch, graph.cuts)
        )


@pytest.mark.exhaustive
def test_resnet50_gives_the_same_bits_in_one_two_and_four_stages():
    case = zoo.resnet50()
    program, state = case.export(rows=2)
    graph, batch = program.train, case.batch(3)
    whole = run(program, graph, state, batch)
    assert len(whole.gradients) == len(list(case.model.parameters())) == 161
    for stages in (2, 4):
        assert_same_bits(whole, run(program, graph, state, batch, even_cuts(graph, stages)))


class Awkward(nn.Module):
    """Transposed values, transposed gradients and in-place residuals, all at cuts."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(5))

    def forward(self, x):
        x = self.layers[0](x).mT
        x = F.dropout(self.layers[1](x) + x, 0.5, self.training)
        x = self.layers[2](x.mT.softmax(1))
        x += self.layers[3](x.tanh())
        return self.layers[4](x.mT).sum(1)


def test_layouts_and_in_place_changes_survive_a_cut():
    case = zoo.Case(Awkward(), F.cross_entropy, zoo.classes(24, 24))
    program, state = case.export()
    batch = case.batch(5)
    whole = run(program, program.train, state, batch)
    assert len(program.train.cuts) == 4
    for cut in program.train.cuts:
        assert_same_bits(whole, run(program, program.train, state, batch, [cut]))


def test_dropout_depends_on_the_seed_and_on_nothing_else():
    case, program, state = zoo.exported("gpt2")
    batch, seeds = case.batch(2), [1, 2, 1 + 2**40, 1]
    losses = [
        run(program, program.train, state, batch, seed=s).outputs["loss"].item() for s in seeds
    ]
    assert losses[0] == losses[3]
    assert len(set(losses)) == 3


@pytest.mark.parametrize("name", ["gpt2", "regression", "encoder"])
def test_middle_stages_read_no_column(name):
    _, program, _ = zoo.exported(name)
    first, *middle, _ = stages_of(program, program.train, program.train.cuts)
    assert first.columns
    assert not any(stage.columns for stage in middle)


def test_a_tied_weight_is_in_both_of_its_stages_and_no_other_weight_is():
    _, program, _ = zoo.exported("gpt2")
    first, last = stages_of(program, program.train, even_cuts(program.train, 2))
    assert set(first.tensors) & set(last.tensors) == {"transformer.wte.weight"}
    assert not any(name.startswith("column.") for name in first.outputs(BatchShape(2)))
    assert first.inputs(BatchShape(2)) == last.outputs(BatchShape(2)) == {}


def test_no_gradient_is_owed_upstream_of_the_trainable_weights():
    _, program, _ = zoo.exported("lora")
    stages = stages_of(program, program.train, program.train.cuts)
    assert stages[0].differentiable_outputs == stages[1].differentiable_inputs == ()
    assert stages[-1].differentiable_inputs == stages[-2].differentiable_outputs != ()


def test_convolutions_run_channels_last_on_a_fresh_copy():
    case, program, state = zoo.exported("cnn")
    first = stages_of(program, program.train, program.train.cuts)[0]
    own = {name: first.prepare(name, state[name]) for name in first.tensors}
    sent = first.forward(own, case.batch(3), {}, BatchShape(3), 0)
    assert specs(sent) == first.outputs(BatchShape(3))
    assert [tensor.stride(1) for tensor in sent.values()] == [1]
    assert all(own[name].data_ptr() != state[name].data_ptr() for name in own)


def test_a_stage_starts_and_stops_only_at_cuts():
    _, program, _ = zoo.exported("mlp")
    for span in [(0, 1), (2, 2), (4, 2), (0, 99), (-1, 2)]:
        with pytest.raises(FormatError, match=r"cut only at \[2, 4, 6\]"):
            Stage(program, program.train, *span)


def test_an_error_on_real_rows_names_the_layer():
    case, program, state = zoo.exported("lstm")
    batch = case.batch(2) | {"0": torch.full((2, zoo.LENGTH), zoo.VOCABULARY)}
    with pytest.raises(IndexError, match="in layer 'embedding'"):
        run(program, program.train, state, batch)
