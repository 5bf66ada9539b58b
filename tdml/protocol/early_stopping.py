"""When a job's `patience` has run out. The losses are on the chain, so anyone can tell."""

from collections.abc import Sequence

from tdml.protocol.metadata import notice_of
from tdml.protocol.state import JobState


def out_of_patience(job: JobState, coming: Sequence[float | None] = ()) -> bool:
    """`coming` are the losses of rounds that the chain does not have yet."""
    if (notice := notice_of(job)) is None or notice.patience is None:
        return False
    outcomes = (each.outcome for each in job.history if not each.undone)
    closed = (outcome.loss for outcome in outcomes if outcome and outcome.advanced)
    losses = [loss for loss in (*closed, *coming) if loss is not None]
    return bool(losses) and len(losses) - 1 - losses.index(min(losses)) >= notice.patience
