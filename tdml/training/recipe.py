"""How a job trains. The recipe fixes every choice, so that a trainer makes none."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from tdml.core import Record
from tdml.core.versions import AuditName, PortableName
from tdml.privacy.plan import Privacy
from tdml.training.partition import Partition

if TYPE_CHECKING:
    from tdml.arithmetic import Arithmetic

MAX_SEGMENTS = 100
MAX_LISTED_STEPS = 3_000_000
"""The most for which a job can list a rate or a batch each."""
LATER_OPTIMIZERS = {"Muon": 1, "SparseAdam": 2}
"""Those that execution version 1 lacks, as in `optimizers.STATE_SLOTS`."""

Count = Annotated[int, Meta(ge=1, le=2**31)]
Setting = bool | int | float | str | tuple[float | None, ...] | None
Schedule = Literal["constant", "cosine", "linear"]
MicroWeights = Literal["equal", "fixed"]


class ParameterGroup(Record, frozen=True):
    names: tuple[str, ...]
    lr: float
    settings: dict[str, Setting]
    rates: tuple[float, ...] = ()
    """The rate at every step of the job, when a scheduler set them; it overrides the schedule."""
    optimizer: str | None = None
    """From execution version 2 on, its own, if that is not the recipe's."""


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

    # From execution version 2 on.
    carry_state: bool = False
    """Whether a pipeline's optimizer, and in a sparse job its residual, go on between rounds."""
    reset_optimizer: bool = False
    """Whether only the residual does."""
    state_interval: Count | None = None
    """Within so many rounds the validator gets that state, so that no audit has more to rebuild."""
    steps: Count | None = None
    """Those of the whole job, if some rounds have fewer than `steps_per_round`."""
    full_rounds: bool = False
    """Whether only the last round has fewer, so that rounds end at fixed steps."""
    steps_per_epoch: Count | None = None
    """The same for every shard, so that the pipelines end an epoch together."""
    single_row_batches: bool = False
    """Whether such an epoch may end in a batch of one row."""
    batch_shares: Count = 1
    """Among how many pipelines one batch of the user's loop is dealt."""
    micro_weights: MicroWeights | None = None
    """How micro-batches count, if not by the loss's own denominator: each by one over how many
    the step has ("equal"), or by one over `micro_batches` even if it has fewer ("fixed")."""
    first_step: Annotated[int, Meta(ge=0, le=2**40)] = 0
    """The steps of the jobs that this one extends. Batches and random numbers go on from there."""
    scores_all: bool = False
    """Whether every round's model is scored on the whole validation set."""
    arithmetic: PortableName | None = None
    """None is native."""
    audit: AuditName | None = None
    """None audits segments. See `tdml.proof.schemes`."""
    privacy: Privacy | None = None
    """With it, members train by DP-SGD, and `batch_size` is a batch's expected size."""

    @property
    def least_version(self) -> int:
        later: tuple[object, ...]
        later = self.carry_state, self.steps, self.steps_per_epoch, self.single_row_batches
        later += self.state_interval, self.micro_weights, self.first_step, self.scores_all
        later += self.full_rounds, self.arithmetic, self.audit, self.reset_optimizer, self.privacy
        later += any(group.optimizer for group in self.groups), self.optimizer in LATER_OPTIMIZERS
        return 2 if any(later) or self.batch_shares > 1 else 1

    @property
    def sparse(self) -> bool:
        return (self.compression or "").partition(":")[0] == "sparse"

    @property
    def error_feedback(self) -> bool:
        """Whether what an update leaves out is carried to the next round."""
        return self.carry_state and self.sparse

    @property
    def keeps_optimizer(self) -> bool:
        return self.carry_state and not self.reset_optimizer

    def reads_state(self, segments: Collection[int]) -> bool:
        """Whether they need the state that the round began with. The update reads the residual."""
        return 0 in segments or (self.error_feedback and self.segments - 1 in segments)

    @property
    def computes_in(self) -> "Arithmetic":
        from tdml.arithmetic import arithmetic_named  # which imports PyTorch

        return arithmetic_named(self.arithmetic or "native")

    @property
    def optimizers(self) -> set[str]:
        return {self.optimizer, *map(self.optimizer_of, self.groups)}

    def optimizer_of(self, group: ParameterGroup) -> str:
        return group.optimizer or self.optimizer

    @property
    def total_steps(self) -> int:
        return self.steps or self.rounds * self.steps_per_round

    def hands_in_state(self, round: int) -> bool:
        """The last round does, so that another job can go on from it.

        Where whole rounds are audited no other does: the audits fetch states often enough.
        """
        if self.state_interval is None or round < 1:
            return False
        return round == self.rounds or (self.audit is None and round % self.state_interval == 0)

    def steps_in(self, round: int) -> range:
        """The job-wide numbers of a round's steps. Rounds count from 1, the rest from 0."""
        total, longest = self.total_steps, self.steps_per_round
        if not self.full_rounds and -(-total // self.rounds) == longest:
            return Partition.even(total, self.rounds)[round - 1]
        return Partition(total, self.rounds, longest)[round - 1]

    def steps_of(self, round: int, segment: int) -> range:
        steps = self.steps_in(round)
        within = Partition.even(len(steps), self.segments)[segment]
        return steps[within.start : within.stop]

    def epoch(self, rows: int) -> Partition:
        """How one pass over a shard of so many rows is cut into batches."""
        size, count = self.batch_size, self.steps_per_epoch
        if count is None:
            # One leftover row sits the epoch out: BatchNorm cannot train on it alone.
            rows -= rows > size and rows % size == 1
            return Partition(rows, -(-rows // size), size)
        if (1 if self.single_row_batches else 2) <= rows - (count - 1) * size <= size:
            return Partition(rows, count, size)
        return Partition.even(rows, count)

    def learning_rate(self, group: ParameterGroup, step: int) -> float:
        if group.rates:
            return group.rates[step]
        if step < self.warmup_steps:
            return group.lr * (step + 1) / self.warmup_steps
        span = self.total_steps - self.warmup_steps
        progress = (step - self.warmup_steps) / span
        match self.lr_schedule:
            case "constant":
                return group.lr
            case "linear":
                return group.lr * (1 - progress)
            case "cosine":
                # Rounded, because the last bit of a cosine differs from one C library to the next.
                return group.lr * round((1 + self.computes_in.cos_pi(progress)) / 2, 10)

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
