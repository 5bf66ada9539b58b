"""The probe: a few steps of the job's own graph on made-up rows and weights.

Two machines that give one digest here are taken to give one result in training. It needs no key
to the data or the weights, so it runs before a trainer is trusted with either.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tdml.core import Digest, Record, digest_of
from tdml.core.blobs import DiscardedBlobs
from tdml.core.tensors import TensorSpec, pack
from tdml.training.data import Batch
from tdml.training.spec import Assignment, Cuts, JobSpec, Task
from tdml.training.stage_round import StageRound
from tdml.training.work import Tensors

_NOISE_VALUES = 65_521  # a prime, so that tiling it lines up with no tensor's rows


class Probe(Record, frozen=True):
    cuts: Cuts
    stage: int
    batch_rows: tuple[int, ...]
    """Every size of batch that the stage will meet."""


def run_probe(spec: JobSpec, probe: Probe, device: str) -> Digest:
    nowhere = DiscardedBlobs()
    task = Task(spec, Assignment(1, 0, probe.stage, probe.cuts, ""), nowhere, nowhere, nowhere)
    work = _SyntheticRound(task, device)
    work.begin()
    for rows in probe.batch_rows:
        work.step_on(rows)
    work.restore(work.checkpoint())  # as a restart would
    work.step_on(probe.batch_rows[0])
    work.send(probe.stage, work.checkpoint())
    return digest_of("".join(work.outputs).encode())


class _SyntheticRound(StageRound):
    """A stage that makes up its own weights, rows and neighbours."""

    def __init__(self, task: Task, device: str) -> None:
        super().__init__(task, device)
        self.outputs: list[Digest] = []
        self._rows = 0
        self._noise = torch.rand(_NOISE_VALUES, generator=torch.Generator().manual_seed(0))

    def step_on(self, rows: int) -> None:
        self._rows = rows
        if self.task.spec.program.train is None:
            self.send(self.number, self.infer(self.batch(0), rows, 0, self))
        else:
            self.run_step(0, self)

    def rows(self, step: int) -> int:
        return self._rows

    def batch(self, step: int) -> Batch:
        return {
            each.name: self._made_up(TensorSpec(each.spec.dtype, (self._rows, *each.spec.shape)))
            for each in self.task.spec.program.columns
        }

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
        self.outputs.append(digest_of(pack(tensors)))

    def receive(self, sender: int, specs: Mapping[str, TensorSpec]) -> Tensors:
        return {name: self._made_up(spec) for name, spec in specs.items()}

    def _made_up(self, spec: TensorSpec) -> Tensor:
        """Floats in [0, 1); zeros for integers, which are valid as any index or label."""
        dtype, count = spec.torch_dtype, math.prod(spec.shape)
        if not dtype.is_floating_point:
            return torch.full(spec.shape, dtype == torch.bool, dtype=dtype)
        tiled = self._noise.repeat(-(-count // _NOISE_VALUES))
        return tiled[:count].to(dtype).view(spec.shape)
