import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.graph.export.program import export
from tdml.graph.export.sample import Sample
from tdml.graph.limits import MAX_CUTS
from tdml.graph.planning.costs import measure
from tdml.graph.planning.plan import Machine, plan_stages
from tdml.graph.shapes import BatchShape
from tests.graph import zoo
from tests.graph.chain import assert_same_bits, run


def test_costs_are_those_worked_out_by_hand():
    _, program, _ = zoo.exported("mlp")
    first, second, _, last = measure(program, program.train, [BatchShape(1000)])
    assert (second.layer, second.tensors) == ("2", ("2.bias", "2.weight"))
    assert second.flops == pytest.approx(3 * 2 * 1000 * 16 * 16, rel=0.1)
    assert first.crossing_bytes == second.activation_bytes == 1000 * 16 * 4
    assert (last.stop, last.crossing_bytes) == (len(program.train.nodes), 0)


def test_a_batch_that_no_machine_could_hold_is_measured_without_allocating():
    _, program, _ = zoo.exported("mlp")
    (whole,) = measure(program, program.train, [BatchShape(10**9)], cuttable=False)
    assert whole.activation_bytes > 190 * 10**9
    assert set(whole.tensors) == {tensor.name for tensor in program.tensors}


def test_evaluation_keeps_nothing_for_a_backward_pass():
    _, program, _ = zoo.exported("cnn")
    with torch.inference_mode():
        blocks = measure(program, program.eval, [BatchShape(8)])
    assert {block.activation_bytes for block in blocks} == {0}
    assert min(block.working_bytes for block in blocks) > 0


def test_a_recurrent_layer_costs_every_time_step():
    _, program, _ = zoo.exported("lstm")
    layer = next(
        block
        for block in measure(program, program.train, [BatchShape(10)])
        if block.layer == "lstm"
    )
    products = 2 * 10 * zoo.LENGTH * 2 * (4 * 8) * ((8 + 8) + (16 + 8))
    assert 3 * products < layer.flops < 2 * 3 * products


def test_a_transformer_is_cut_at_its_residual_stream():
    _, program, _ = zoo.exported("gpt2")
    stream_bytes = 4 * zoo.LENGTH * 16 * 4
    blocks = measure(program, program.train, [BatchShape(4)])
    assert max(block.crossing_bytes for block in blocks) < 1.5 * stream_bytes
    assert not any(block.exposes_rows for block in blocks[1:])


def test_a_late_input_is_flagged_and_planned_around():
    case, program, state = zoo.exported("regression")
    blocks = measure(program, program.train, [BatchShape(4)])
    assert [block.exposes_rows for block in blocks] == [True, False, False, False, False]
    machines = [Machine(2**30, 1.0)] * 3
    plan = plan_stages(
        blocks, program.tensors, machines, stages=3, micro_batches=1, optimizer_slots=0
    )
    cuts, batch = [stage.start for stage in plan.stages[1:]], case.batch(4)
    assert blocks[0].stop not in cuts
    assert_same_bits(
        run(program, program.train, state, batch), run(program, program.train, state, batch, cuts)
    )


def test_a_deep_model_has_a_bounded_number_of_even_blocks():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(80)))
    program, _ = export(
        model, F.cross_entropy, Sample.flat(zoo.classes(4)(2), keywords=False), train=False
    )
    blocks = measure(program, program.eval, [BatchShape(2)])
    assert len(blocks) == MAX_CUTS + 1
    assert max(len(block.tensors) for block in blocks) == 2


def test_measuring_leaves_nothing_behind():
    def meta_tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor and item.is_meta for item in gc.get_objects())

    _, program, _ = zoo.exported("cnn")
    before = meta_tensors()
    measure(program, program.train, [BatchShape(3)])
    assert meta_tensors() <= before
