"""Runs a graph forwards and backwards as a chain of stages that share no memory."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from tdml.arithmetic import NATIVE
from tdml.core.tensors import TensorSpec
from tdml.graph.runtime.stage import Stage
from tdml.graph.shapes import shape_of


@dataclass
class Pass:
    outputs: dict
    gradients: dict
    buffers: dict


def stages_of(program, graph, cuts=(), arithmetic=NATIVE):
    spans = pairwise([0, *cuts, len(graph.nodes)])
    return [Stage(program, graph, *span, arithmetic=arithmetic) for span in spans]


def sent(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def specs(tensors):
    return {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}


def run(program, graph, state, batch, cuts=(), seed=0, arithmetic=NATIVE):
    roles = {tensor.name: tensor.role for tensor in program.tensors}
    shape, training = shape_of(program.columns, batch), graph is program.train
    outputs, passes = {}, []
    for stage in stages_of(program, graph, cuts, arithmetic):
        own = {name: stage.prepare(name, state[name]) for name in stage.tensors}
        for name, tensor in own.items():
            tensor.requires_grad_(training and roles[name] == "trainable")
        assert specs(outputs) == stage.inputs(shape)
        inputs = {name: sent(tensor) for name, tensor in outputs.items()}
        for name in stage.differentiable_inputs:
            inputs[name].requires_grad_()
        outputs = stage.forward(own, {c: batch[c] for c in stage.columns}, inputs, shape, seed)
        passes.append((stage, own, inputs, outputs))

    result = Pass(outputs, {}, {})
    owed = {"loss": torch.ones_like(outputs["loss"])} if training else {}
    for stage, own, inputs, outputs in reversed(passes):
        if owed := {name: owed[name] for name in owed if outputs[name].requires_grad}:
            torch.autograd.backward([outputs[name] for name in owed], list(owed.values()))
        reached = (name for name in stage.differentiable_inputs if inputs[name].grad is not None)
        owed = {name: sent(inputs[name].grad) for name in reached}
        for name, tensor in own.items():
            if tensor.grad is not None:
                result.gradients[name] = result.gradients.get(name, 0) + tensor.grad
            elif roles[name] == "buffer":
                result.buffers[name] = tensor
    return result


def assert_same_bits(one, other):
    for part in ("outputs", "gradients", "buffers"):
        torch.testing.assert_close(getattr(one, part), getattr(other, part), rtol=0, atol=0)
