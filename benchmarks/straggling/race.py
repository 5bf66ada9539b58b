"""The product's own gradient trainers and server, in one process, on a simulated clock."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tdml.core.blobs import MemoryBlobs
from tdml.modes import work_for
from tdml.modes.parameter_server.config import ParameterServerConfig
from tdml.training.spec import Assignment, Task
from tdml.training.work import strip_prefix
from tdml_client import Job
from tdml_client.preparation import Target, prepare

GRADIENT_SECONDS = 0.01
UPLOAD_SECONDS = 0.02
"""For a whole gradient. A coded one takes 1/m of it."""
STALL_SECONDS, STALL_CHANCE = 0.3, 0.1
"""For each trainer, at each step."""


class _Clock:
    """Peers take turns, and the server takes the earliest gradient once no trainer can move."""

    def __init__(self, trainers: int, step_seconds: float, seed: int) -> None:
        self.turn, self.server = threading.Condition(), trainers
        self.now = [0.0] * (trainers + 1)
        self.pushes: list[tuple[float, int, dict]] = []
        self.replies = [deque() for _ in range(trainers)]
        self.computing = set(range(trainers))
        self._step_seconds, self._dice = (
            step_seconds,
            [np.random.default_rng([seed, n]) for n in range(trainers)],
        )

    def push(self, trainer: int, message: dict) -> None:
        stall = STALL_SECONDS * (self._dice[trainer].random() < STALL_CHANCE)
        self.pushes.append((self.now[trainer] + self._step_seconds + stall, trainer, message))


class _Line:
    def __init__(self, clock: _Clock, peer: int) -> None:
        self._clock, self._peer = clock, peer

    def send(self, receiver: int, tensors: dict) -> None:
        clock, message = self._clock, {name: value.clone() for name, value in tensors.items()}
        if receiver == clock.server:
            clock.push(self._peer, message)
        else:
            clock.replies[receiver].append((clock.now[self._peer], message))
            clock.computing.add(receiver)

    def receive_any(self, senders: object) -> tuple[int, dict]:
        clock, peer = self._clock, self._peer
        if peer == clock.server:
            clock.turn.notify_all()
            clock.turn.wait_for(lambda: not clock.computing)
            clock.pushes.sort(key=lambda push: push[:2])
            clock.now[peer], trainer, message = clock.pushes.pop(0)
            return trainer, message
        if not clock.replies[peer]:
            clock.computing.discard(peer)
        clock.turn.notify_all()
        clock.turn.wait_for(lambda: clock.replies[peer])
        clock.now[peer], message = clock.replies[peer].popleft()
        return clock.server, message


def race(job: Job, rows: tuple[torch.Tensor, torch.Tensor]) -> list[tuple[float, float]]:
    """The simulated time and the loss on `rows` at the end of each segment of a one-round job."""
    blobs = MemoryBlobs()
    prepared = prepare(job, Target(job.pipelines), lambda _: blobs)
    spec, config = prepared.spec, prepared.spec.read_config(ParameterServerConfig)
    m = config.coding.m if config.coding else 1
    step_seconds = len(config.shards_of(0)) * GRADIENT_SECONDS + UPLOAD_SECONDS / m
    clock, curve = _Clock(config.trainers, step_seconds, job.seed), []
    peers = tuple(range(config.trainers + 1))

    def run(peer: int) -> None:
        shards = config.shards_of(peer) if peer != clock.server else ()
        place = Assignment(
            1, 0, peer, (spec.blocks[-1].stop,), prepared.model_digest, shards, peers
        )
        with clock.turn:
            torch.set_num_threads(1)
            work = work_for(Task(spec, place, blobs, blobs, blobs), "cpu")
            work.begin()
            for segment in range(spec.recipe.segments):
                work.run_segment(segment, _Line(clock, peer))
                if peer == clock.server:
                    weights = strip_prefix("w/", work.checkpoint())
                    scores = torch.func.functional_call(job.model, weights, rows[0])
                    curve.append((clock.now[peer], float(job.loss(scores, rows[1]))))
            clock.turn.notify_all()

    with ThreadPoolExecutor(len(peers)) as pool:
        list(pool.map(run, peers))
    return curve
