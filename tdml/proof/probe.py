"""The probe: a few steps of the job's own graph on made-up rows and weights.

Two machines that give one digest here are taken to give one result in training. It needs no key
to the data or the weights, so it runs before a trainer is trusted with either.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tdml.core import Digest, Record, digest_of
from tdml.core.blobs import DiscardedBlobs
from tdml.core.tensors import TensorSpec
from tdml.graph.flow import name_of
from tdml.graph.ir import Input
from tdml.graph.shapes import BatchShape, spec_of
from tdml.proof.kernel_probe import kernel_results
from tdml.training.batching import split
from tdml.training.data import Batch
from tdml.training.spec import Assignment, Cuts, JobSpec, Task, span_of
from tdml.training.stage_round import StageRound
from tdml.training.work import Tensors

_NOISE_VALUES = 65_521  # a prime, so that tiling it lines up with no tensor's rows


class Probe(Record, frozen=True):
    cuts: Cuts
    stage: int
    steps: tuple[tuple[BatchShape, ...], ...]
    """The micro-batches of each step to take."""
    shapes: tuple[BatchShape, ...] = ()
    """Every other shape that the stage will meet."""


def run_probe(spec: JobSpec, probe: Probe, device: str) -> Digest:
    nowhere = DiscardedBlobs()
    task = Task(spec, Assignment(1, 0, probe.stage, probe.cuts, ""), nowhere, nowhere, nowhere)
    work = _SyntheticRound(task, device)
    work.begin()
    if spec.arithmetic.portable:  # whose kernels are the same at every shape, and test themselves
        work.step_on(probe.steps[0])
        return work.finish()
    for shape in probe.shapes:
        work.differentiate_on(shape)
    for shapes in probe.steps:
        work.step_on(shapes)
    work.restore(work.checkpoint())  # as a restart would
    work.step_on(probe.steps[0])
    every = sorted({*probe.shapes, *(shape for step in probe.steps for shape in step)})
    nodes = range(*span_of(probe.cuts, probe.stage))
    return work.finish(kernel_results(spec.program, spec.graph, nodes, every, device))


class _SyntheticRound(StageRound):
    """A stage that makes up its own weights, rows and neighbours."""

    def __init__(self, task: Task, device: str) -> None:
        super().__init__(task, device)
        self._fillers = {name_of(Input(c.name)): c.filler for c in task.spec.program.columns}
        self.outputs: list[Digest] = []
        self._shapes: list[BatchShape] = []
        self._noise = self.arithmetic.noise(_NOISE_VALUES)

    def step_on(self, shapes: Sequence[BatchShape]) -> None:
        self._shapes = list(shapes)
        if self.task.spec.program.train is None:
            self.send(self.number, self.infer(self.micro_batches(0)[0], shapes[0], 0, self))
        else:
            self.run_step(0, self)

    def differentiate_on(self, shape: BatchShape) -> None:
        """The gradients themselves are taken down: many steps would round a difference away."""
        self._shapes = [shape]
        self.compute_gradients(0, self)
        found = {}
        for name, parameter in self._parameters.items():
            if (gradient := parameter.grad) is not None:
                found[name] = gradient.values() if gradient.is_sparse else gradient
            parameter.grad = None
        self.send(self.number, found)

    def finish(self, further: Iterable[Tensors] = ()) -> Digest:
        """The digest of all that it has sent, of its state, and of some further results."""
        self.send(self.number, self.checkpoint())
        self.outputs += filter(None, [self.checksums.take()])
        for results in further:
            self.send(self.number, results)
        return digest_of("".join(self.outputs).encode())

    def shapes(self, step: int) -> list[BatchShape]:
        return self._shapes

    def micro_batches(self, step: int) -> list[Batch]:
        """The micro-batches of one step have the same lengths here."""
        sizes = [shape.rows for shape in self._shapes]
        whole, columns = self._shapes[0]._replace(rows=sum(sizes)), self.task.spec.program.columns
        batch = {each.name: self._made_up(spec_of(each, whole), each.filler) for each in columns}
        return split(batch, sizes)

    def starting_tensors(self, skip: Tensors) -> Iterator[tuple[str, Tensor]]:
        wanted = set(self.stage.tensors) - set(skip)
        for tensor in self.task.spec.program.tensors:
            if tensor.name in wanted:
                value = self._made_up(tensor.spec)
                if value.is_floating_point() and value.dim() > 1:
                    # Scaled as a fresh layer is, so that deep models stay finite.
                    value.sub_(0.5).mul_(2 / math.sqrt(max(1, math.prod(value.shape[1:]))))
                yield tensor.name, value

    def starting_state(self) -> Tensors:
        return {}

    def send(self, receiver: int, tensors: Tensors) -> None:
        self.outputs.append(digest_of(self.arithmetic.pack(tensors)))

    def receive(self, sender: int, specs: Mapping[str, TensorSpec]) -> Tensors:
        return {
            name: self._made_up(spec, self._fillers.get(name, 0)) for name, spec in specs.items()
        }

    def _made_up(self, spec: TensorSpec, filler: int = 0) -> Tensor:
        """Floats in [0, 1), and `filler` for integers."""
        dtype, count = spec.torch_dtype, math.prod(spec.shape)
        if not dtype.is_floating_point:
            return torch.full(spec.shape, dtype == torch.bool or filler, dtype=dtype)
        tiled = self._noise.repeat(-(-count // _NOISE_VALUES))
        return tiled[:count].to(dtype).view(spec.shape)
