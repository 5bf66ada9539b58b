"""The outer optimizer, and the rule that leaves an update out. The client chooses both."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Annotated

from msgspec import Meta

from tdml.aggregation.divergence import MAD_TO_DEVIATION
from tdml.core import Record
from tdml.protocol.metadata import Notice

PEAK_MOMENTUM, RISE, FALL = 0.6, 0.25, 0.3
"""The default outer momentum, and the shares of the job over which it comes and goes."""
WORSE_SHARE, WORSE_DEVIATIONS = 0.1, 4.0
_MAX_SCHEDULED_ROUNDS = 100_000


class LocalSgdConfig(Record, frozen=True, kw_only=True):
    outer_lr: Annotated[float, Meta(gt=0, le=100)] | None = None
    outer_momenta: tuple[Annotated[float, Meta(ge=0, lt=1)], ...] = ()
    """By round, in place of the notice's one momentum."""
    drop_worse: bool = False
    """Whether to leave out the updates that are measurably worse than the rest."""
    max_update_norm: Annotated[float, Meta(gt=0)] | None = None
    """In place of the bound that follows from the last round's median."""

    def momentum(self, notice: Notice, round: int) -> float:
        return self.outer_momenta[round - 1] if self.outer_momenta else notice.outer_momentum

    def candidates(self, losses: Mapping[int, float]) -> Mapping[int, float]:
        """The pipelines among which the aggregator chooses. Of two, neither is the outlier."""
        if not self.drop_worse or len(losses) < 3:
            return losses
        middle = median(losses.values())
        spread = MAD_TO_DEVIATION * median(abs(loss - middle) for loss in losses.values())
        limit = middle + max(WORSE_SHARE * abs(middle), WORSE_DEVIATIONS * spread)
        return {pipeline: loss for pipeline, loss in losses.items() if loss <= limit}


def default_momenta(rounds: int) -> tuple[float, ...]:
    """It is off in the first round and in the last.

    Early updates are large and soon out of date, and a last step with momentum overshoots.
    """
    if rounds > _MAX_SCHEDULED_ROUNDS:
        return ()
    shares = (min(1, n / rounds / RISE, (rounds - 1 - n) / rounds / FALL) for n in range(rounds))
    return tuple(round(PEAK_MOMENTUM * share, 4) for share in shares)


def gain_of(momenta: Sequence[float]) -> float:
    """How many times as far the model goes with them as without, if every update is the same."""
    velocity = total = 0.0
    for momentum in momenta:
        velocity = momentum * velocity + 1 if momentum else 0
        total += 1 + momentum * velocity
    return total / len(momenta) if momenta else 1
