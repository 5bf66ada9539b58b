"""A service's windows, which are its rounds on the chain: what seats sign, and when one may close.

Every window advances to the model that it began with, so each has one attempt.
"""

import math

from tdml.core import digest_of
from tdml.protocol.commitment import Commitment
from tdml.protocol.state import JobState, Seat

EARLY_WINDOWS = 4
"""How many windows early closes can use up at a stretch, as replicas come and go."""
_MOST_SPEED = 1.25
"""In the long run, windows may pass so much faster than on schedule."""
_NOTHING = digest_of(b"tdml serving window")


def windows_for(seconds: float, window_seconds: float) -> int:
    """So many last that long, however many are closed early."""
    return math.ceil(_MOST_SPEED * seconds / window_seconds) + EARLY_WINDOWS + 1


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


def earliest_close(job: JobState, window_seconds: float) -> float:
    """From when the open window may be closed ahead of schedule, by the chain's clock.

    Each close costs the owner a fee and a whole window's pay for standing by.
    """
    if job.current is None:
        raise ValueError(f"Job {job.id} has no open window.")
    excess = _seconds_ahead(job, window_seconds) + window_seconds * (1 - EARLY_WINDOWS)
    return job.current.opened.timestamp + max(0.0, excess) / _MOST_SPEED


def closes_too_fast(job: JobState, window_seconds: float) -> bool:
    """Whether the validator has broken that limit. The close that ends a service is free of it."""
    return _seconds_ahead(job, window_seconds) > (EARLY_WINDOWS + 1) * window_seconds


def _seconds_ahead(job: JobState, window_seconds: float) -> float:
    """A leaky bucket: what short windows have used up, less what time has made good."""
    ahead = 0.0
    for window in job.history:
        if window.outcome:
            lasted = window.outcome.at.timestamp - window.opened.timestamp
            ahead = max(0.0, ahead + window_seconds - _MOST_SPEED * lasted)
    return ahead
