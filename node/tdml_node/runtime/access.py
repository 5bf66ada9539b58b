"""Deciding whether a caller has a seat, by a chain that it may have seen more of than this node."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from tdml.chain.connection import ChainError
from tdml.chain.watch import Watch
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services.messages import AttemptId
from tdml.wallet import Address

T = TypeVar("T")


def by_latest_block(watch: Watch, check: Callable[[], T]) -> T:
    """Run a check that raises `RefusedError`, and refuse only after catching up."""
    # Waiting for the head's confirmations takes blocks, and the caller is seldom so far ahead.
    for read_on in (watch.refresh, watch.catch_up):
        with contextlib.suppress(RefusedError):
            return check()
        try:
            read_on()
        except ChainError as error:
            raise NotYetError("This node cannot reach the chain.") from error
    return check()


def open_seat(
    watch: Watch, caller: Address, wanted: AttemptId
) -> tuple[JobState, AttemptState, Seat]:
    """The caller's seat in an attempt that is still open, or in its late work."""

    def check() -> tuple[JobState, AttemptState, Seat]:
        job = watch.ledger.jobs.get(wanted.job)
        attempt = (job.attempt_of(caller) or job.current) if job else None
        if not job or not attempt or AttemptId.of(job.id, attempt) != wanted:
            raise RefusedError(f"Round {wanted.round} of job {wanted.job} is not open.")
        if (seat := attempt.seat(caller)) is None:
            raise RefusedError(f"{caller} has no seat in this round of job {job.id}.")
        return job, attempt, seat

    return by_latest_block(watch, check)
