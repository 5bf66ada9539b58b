"""Members that run private rounds in this process, with draws that a test can repeat."""

import random

import torch

from tdml.core.blobs import MemoryBlobs
from tdml.modes.federated.private_round import PrivateRound
from tdml.privacy.noise import SecretRandom
from tdml.privacy.plan import PrivacyPlan
from tdml.proof.recording import StageTransport, record_round
from tdml.training.data import ShardWriter
from tdml.training.spec import Assignment, Task
from tdml.training.updates import decode_part
from tests.training.harness import NUMERICS


def seeded(seed):
    return SecretRandom(random.Random(seed).randbytes)


class Coupled(SecretRandom):
    """A row that is put first changes neither the noise nor the other rows' seeds."""

    def __init__(self):
        super().__init__(random.Random(0).randbytes)
        self._steps = 0

    def seeds(self, count):
        self._steps += 1
        return seeded(self._steps).seeds(count)[::-1]


class Noiseless(Coupled):
    def add_noise(self, values, deviation):
        pass


class Alone(StageTransport):
    """A lone stage sends nothing."""


def plan(rows=100, rate=1.0, noise=1.0):
    return PrivacyPlan(rows=rows, sampling_rate=rate, noise_multiplier=noise, epsilon=1.5)


def stored(spec, columns):
    """Rows as a member holds them: the `own_rows` and the `data` of a task."""
    writer = ShardWriter(blobs := MemoryBlobs())
    writer.add({each.name: c for each, c in zip(spec.program.columns, columns, strict=True)})
    return {"own_rows": writer.finish(), "data": blobs}


def first_task(spec, model, models, columns, privacy=None):
    place, work = Assignment(1, 0, 0, (len(spec.graph.nodes),), model), MemoryBlobs()
    own = stored(spec, columns) | {"artifacts": work, "carried": work}
    return Task(spec, place, models, privacy=privacy or plan(), **own)


def run(task, draws=None):
    return record_round(PrivateRound(task, random=draws), NUMERICS, Alone())


def tensors_of(task, delivery):
    """The change in each weight, and the value of each buffer."""
    spec, parts = task.spec, delivery.update.parts.items()
    decoded = (decode_part(spec.parts[n], d, task.artifacts, None) for n, d in parts)
    return {name: tensor for part in decoded for name, tensor in part.items()}


def update_of(task, draws=None):
    return tensors_of(task, run(task, draws))


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])
