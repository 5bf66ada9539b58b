"""What a row measured: its figures, and the raw runs behind them."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks.speed.harness import Timeline
from tdml.core import Record


class Figure(Record, frozen=True):
    name: str
    value: float
    unit: str

    def __str__(self) -> str:
        value = f"{self.value:,.0f}" if abs(self.value) >= 1000 else f"{self.value:.2f}"
        return f"{self.name:<58}{value:>10} {self.unit}".rstrip()


class Point(Record, frozen=True):
    """A model's score on the test set."""

    epochs: float
    loss: float
    accuracy: float | None = None


class Curve(Record, frozen=True):
    arm: str
    seed: int
    points: tuple[Point, ...]


class Outcome(Record, frozen=True):
    figures: Sequence[Figure]
    timelines: Sequence[Timeline] = ()
    curves: Sequence[Curve] = ()


def take_turns(repeats: int, *contenders: Callable[[], Timeline]) -> list[list[Timeline]]:
    """Each contender's runs. They alternate, so that a machine that drifts favours none."""
    turns = [[run() for run in contenders] for _ in range(repeats)]
    return [list(runs) for runs in zip(*turns, strict=True)]


def median(runs: Sequence[Timeline], measure: Callable[[Timeline], float]) -> float:
    return statistics.median(map(measure, runs))
