"""What a pipeline is paid for the rows that it answered. Validator, replica and owner all agree.

`accepted_rows` is the owner's signed total for the pipeline since the service began. Usage is in
basis points of `rows_per_window`. It is rounded down from that total, so no remainder is lost.
Each function reads all the closed windows: call it once for a window, not for a batch.
"""

from collections.abc import Iterable

from tdml.protocol.state import AttemptState, JobState
from tdml.protocol.terms import BPS
from tdml.wallet import Address


def rows_paid(job: JobState, pipeline: int, rows_per_window: int) -> int:
    """Those that closed windows have paid for. An honest validator pays no more than was signed."""
    return -(-_paid_bps(job.history, pipeline) * rows_per_window // BPS)


def rows_payable(job: JobState, pipeline: int, rows_per_window: int) -> int:
    """The highest `accepted_rows` that the close of the open window can pay in full."""
    return (_paid_bps(job.history, pipeline) + BPS) * rows_per_window // BPS


def usage_due_bps(job: JobState, pipeline: int, accepted_rows: int, rows_per_window: int) -> int:
    """For each of the pipeline's seats, at the close of the open window. The rest carries over."""
    return _due_bps(job.history, pipeline, accepted_rows, rows_per_window)


def shortfall_bps(
    job: JobState, window: AttemptState, seat: Address, accepted_rows: int, rows_per_window: int
) -> int:
    """The usage that a closed window owed a seat of its own, and did not pay.

    The validator must have had `accepted_rows` before the close. That is sure of the total that
    went with the seat's commitment to the next window, if that window took the seat. Whatever
    the total, a seat is owed what the window counts as paid to its pipeline.
    """
    if window.outcome is None or (place := window.seat(seat)) is None:
        return 0
    earlier = (each for each in job.history if each.over_event < window.over_event)
    due = _due_bps(earlier, place.pipeline, accepted_rows, rows_per_window)
    paid = window.outcome.usage_bps.get(seat, BPS) if window.outcome.verdicts[seat].paid else 0
    return max(due, _paid_bps([window], place.pipeline)) - paid


def _due_bps(
    closed: Iterable[AttemptState], pipeline: int, accepted_rows: int, rows_per_window: int
) -> int:
    unpaid = accepted_rows * BPS // rows_per_window - _paid_bps(closed, pipeline)
    return min(max(unpaid, 0), BPS)


def _paid_bps(closed: Iterable[AttemptState], pipeline: int) -> int:
    """A window counts with its best paid seat, so that none is overpaid unseen."""
    return sum(
        max(window.outcome.usage_bps.get(seat.address, BPS) for seat in line_up.seats)
        for window in closed
        if window.outcome and (line_up := window.pipeline(pipeline))
    )
