"""`replay="screen"`: honest trainers compute under arithmetic that the validator cannot repeat."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from unittest.mock import patch

from benchmarks.byzantine.arena import Attempt, Work
from benchmarks.byzantine.league import PARTIAL, WHOLE, Tally, Tdml, tally
from benchmarks.byzantine.scenario import ROUNDS, Scenario, Setting
from tdml.core import Digest, Record
from tdml.proof.replay import screen_sample
from tdml.proof.trace import Numerics
from tdml.protocol.terms import Verdict
from tdml.training.parts import Snapshot

OTHER_ARITHMETIC = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}
ATTACKED_ROUNDS = (1, 8)


class Screened(Record, frozen=True, tag=True):
    """The honest seats of one whole job."""

    split: str
    seed: int
    honest: Tally
    drifts: tuple[float, ...]
    """Of one segment in each seat-round."""
    accuracy: float


class Screening(Record, frozen=True, tag=True):
    """Three hostile seats in one round of such a job."""

    split: str
    round: int
    attack: str
    verdicts: tuple[Verdict, ...]


@contextmanager
def other_machine() -> Iterator[Executor]:
    """One child process, which reads these variables as it loads PyTorch."""
    spawn = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, OTHER_ARITHMETIC), ProcessPoolExecutor(1, spawn) as child:
        yield child


@lru_cache(maxsize=1)
def _scenario(setting: Setting) -> Scenario:
    return Scenario(setting, replay="screen")


def _train_elsewhere(
    setting: Setting, number: int, model: Digest, blobs: list[bytearray], pipeline: int
) -> Work:
    scenario = _scenario(setting)
    for blob in blobs:
        scenario.models.put(blob)
    return Attempt(scenario, number, model).train(pipeline)


class _Screen(Tdml):
    def __init__(self, scenario: Scenario, child: Executor) -> None:
        super().__init__(scenario)
        self.drifts: list[float] = []
        self._child = child

    def work_honestly(self, attempt: Attempt, pipeline: int) -> Work:
        scenario, state = self.scenario, attempt.context.attempt
        model, models = state.start_model, scenario.models
        blobs = [models.get(each) for each in (model, *Snapshot.read(model, models).digests)]
        work = self._child.submit(
            _train_elsewhere, scenario.setting, state.round, model, blobs, pipeline
        ).result()
        [delivery] = work.deliveries
        self._foreign = delivery.numerics
        if not scenario.executor.why_not_replayable(
            scenario.spec, attempt.context.probe(attempt.seat(pipeline)), delivery.numerics
        ):
            raise RuntimeError(f"{OTHER_ARITHMETIC} does not change this machine's arithmetic.")
        task = scenario.task(state.round, model, pipeline, 0, work.blobs)
        segment = (state.round + pipeline) % scenario.spec.recipe.segments
        self.drifts.append(screen_sample(task, delivery, segment, "cpu").drift)
        return work

    def declared(self, pipeline: int) -> Numerics:
        """A cheat claims the other arithmetic too, since that puts its bond out of reach."""
        return self._foreign


def screen(setting: Setting, child: Executor) -> Iterator[Screened | Screening]:
    """Run an honest job, and judge some of its rounds again with cheats in them."""
    scenario = _scenario(setting)
    defence, model, honest = _Screen(scenario, child), scenario.start, []
    for number in range(1, ROUNDS + 1):
        outcome = defence.round(number, model, defence.line_up(None, 0))
        honest += [(verdict, p in outcome.suspects) for p, verdict in enumerate(outcome.verdicts)]
        for attack in (*WHOLE, *PARTIAL) if number in ATTACKED_ROUNDS else ():
            tenants = defence.line_up(attack, 3)
            verdicts = defence.round(number, model, tenants).verdicts
            cheats = tuple(v for v, t in zip(verdicts, tenants, strict=True) if t.attack)
            yield Screening(setting.split, number, attack, cheats)
        model = outcome.model
    accuracy = scenario.accuracy(model)
    yield Screened(setting.split, setting.seed, tally(honest), tuple(defence.drifts), accuracy)
