"""What the owner checks of its validator, from the chain alone."""

from tdml.protocol.metadata import ServiceNotice, cuts_of
from tdml.protocol.state import JobState
from tdml.serving.answers import Replica
from tdml.serving.metering import rows_paid

OVERSTAFFED_WINDOWS = 3
"""An honest validator needs a window or two to let a replica go."""


def is_bonded(job: JobState, replica: Replica) -> bool:
    """Whether each of its seats has committed to the open window, and so can be convicted."""
    window = job.current
    if window is None or (line_up := window.pipeline(replica.pipeline)) is None:
        return False
    listed = line_up.server, line_up.trainers, cuts_of(line_up), len(line_up.trainers)
    if listed != (replica.server, replica.trainers, replica.cuts, len(replica.numerics)):
        return False
    seats = {seat.address for seat in line_up.seats}
    return seats.issubset(window.commitments) and seats.isdisjoint(job.convicted)


def why_cheated(
    job: JobState, service: ServiceNotice, accepted_rows: list[int], wanted: int, since_round: int
) -> str | None:
    """The validator has known since `since_round` that `wanted` replicas are enough."""
    for pipeline, accepted in enumerate(accepted_rows):
        if (paid := rows_paid(job, pipeline, service.rows_per_window)) > accepted:
            return f"it paid replica {pipeline} for {paid:,} rows, and it answered {accepted:,}"
    # In a row or not, and whatever their verdicts, since the validator chooses both.
    excess = [w for w in job.history if w.round > since_round and len(w.pipelines) > wanted]
    if len(excess) >= OVERSTAFFED_WINDOWS:
        return f"it keeps paying {len(excess[-1].pipelines)} replicas, of {wanted} wanted"
    return None
