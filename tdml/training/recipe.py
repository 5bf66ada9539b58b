"""How a job trains. The recipe fixes every choice, so that a trainer makes none."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from tdml.core import Record

MAX_SEGMENTS = 100

Count = Annotated[int, Meta(ge=1, le=2**31)]
Setting = bool | int | float | str | tuple[float | None, ...] | None
Schedule = Literal["constant", "cosine", "linear"]


class ParameterGroup(Record, frozen=True):
    names: tuple[str, ...]
    lr: float
    settings: dict[str, Setting]
    rates: tuple[float, ...] = ()
    """The rate at every step of the job, when a scheduler set them; it overrides the schedule."""


class Recipe(Record, frozen=True, kw_only=True):
    optimizer: str
    groups: tuple[ParameterGroup, ...]
    batch_size: Count
    rounds: Count
    steps_per_round: Count
    segments: Annotated[int, Meta(ge=1, le=MAX_SEGMENTS)]
    micro_batches: Count = 1
    lr_schedule: Schedule = "constant"
    warmup_steps: Annotated[int, Meta(ge=0)] = 0
    clip_norm: float | None = None
    compression: str | None = None
    seed: int = 0

    def steps_of(self, round: int, segment: int) -> range:
        """The job-wide numbers of a segment's steps. Rounds count from 1, the rest from 0."""
        first = (round - 1) * self.steps_per_round
        return range(
            first + segment * self.steps_per_round // self.segments,
            first + (segment + 1) * self.steps_per_round // self.segments,
        )

    def learning_rate(self, group: ParameterGroup, step: int) -> float:
        if group.rates:
            return group.rates[step]
        if step < self.warmup_steps:
            return group.lr * (step + 1) / self.warmup_steps
        span = self.rounds * self.steps_per_round - self.warmup_steps
        progress = (step - self.warmup_steps) / span
        match self.lr_schedule:
            case "constant":
                return group.lr
            case "linear":
                return group.lr * (1 - progress)
            case "cosine":
                # Rounded, because the last bit of a cosine differs from one C library to the next.
                return group.lr * round((1 + math.cos(math.pi * progress)) / 2, 10)

    def micro_sizes(self, rows: int) -> list[int]:
        """The rows in each micro-batch of a batch, as `torch.tensor_split` would cut it."""
        # A short batch takes fewer pieces rather than one-row ones, which BatchNorm refuses.
        smallest = 2 if self.batch_size >= 2 * self.micro_batches else 1
        pieces = max(1, min(self.micro_batches, rows // smallest))
        return [rows // pieces + (piece < rows % pieces) for piece in range(pieces)]


def segments_for(steps_per_round: int, audit_rate: float) -> int:
    """Enough segments that auditing one of them costs no more than the audit rate asks."""
    wanted = max(10, math.ceil(1 / audit_rate)) if audit_rate else 10
    return min(steps_per_round, wanted, MAX_SEGMENTS)
