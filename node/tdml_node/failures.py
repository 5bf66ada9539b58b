"""Errors that a job's own graph raises. A trainer reports one; the validator believes a rerun."""

from collections.abc import Callable

from tdml.errors import MissingBlobError, StorageError
from tdml.records import Record
from tdml.wire.calls import Done
from tdml.wire.channel import Method


class Failure(Record, frozen=True):
    """The caller's probe raised or, if it has passed that, its work on the open round."""

    job: int


REPORT_FAILURE = Method("seat.failed", Failure, Done)


def error_of(work: Callable[[], object]) -> str | None:
    """What `work` raises, unless that says more about this machine than about the job."""
    try:
        work()
    except (MemoryError, MissingBlobError, StorageError):
        return None
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        return None if "allocate memory" in text or "out of memory" in text else text
    return None
