"""A service's windows, which are its rounds on the chain: what seats sign, and when one may close.

Every window advances to the model that it began with, so each has one attempt.
"""

import math

from tdml.core import digest_of
from tdml.protocol.commitment import Commitment
from tdml.protocol.state import JobState, Seat
from tdml.protocol.terms import MAX_EARLY_CLOSES

_MOST_SPEED = 1.25
"""In the long run, windows may pass so much faster than on schedule, as replicas come and go."""
_NOTHING = digest_of(b"tdml serving window")


def round_interval_for(window_seconds: int) -> int:
    """Each close costs the owner a fee and a whole window's pay for standing by."""
    return math.ceil(window_seconds / _MOST_SPEED)


def windows_for(seconds: float, window_seconds: float) -> int:
    """So many last that long, however many are closed early."""
    return math.ceil(_MOST_SPEED * seconds / window_seconds) + MAX_EARLY_CLOSES + 1


def next_window(job: JobState) -> tuple[int, int]:
    """The round and attempt of the window that follows the open one, or else that opens next."""
    return (job.current.round + 1, 1) if job.current else job.next_attempt


def commitment_to(job: JobState, seat: Seat, round: int, attempt: int) -> Commitment:
    """What a seat signs to be bonded in a window, before it opens.

    It holds no choice of the seat's, so signing it again, as after a restart, is never
    equivocation.
    """
    place = job.id, round, attempt, seat.pipeline, seat.stage
    return Commitment(*place, job.terms.model, update=_NOTHING, trace=_NOTHING)


def earliest_close(job: JobState) -> int:
    """The contracts refuse a close until this has passed, but for the one that stops the job."""
    interval, paced_until = job.terms.round_interval, 0
    for window in job.history:
        if window.outcome:
            paced_until = max(paced_until, window.outcome.at.timestamp) + interval
    return paced_until - (MAX_EARLY_CLOSES - 1) * interval
