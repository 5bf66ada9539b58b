"""Calling a peer that may be busy, down or restarting, for as long as the answer matters."""

from collections.abc import Callable
from typing import TypeVar

from tdml.errors import AbandonedError
from tdml.retry import retry
from tdml.rpc.errors import PASSING_ERRORS

T = TypeVar("T")


def retry_while(call: Callable[[], T], wanted: Callable[[], bool]) -> T:
    """The call's result, or `AbandonedError` once that is no longer wanted."""
    if not wanted():
        raise AbandonedError("The time for it has passed.")
    try:
        return retry(call, on=PASSING_ERRORS, stop_if=lambda _: not wanted())
    except PASSING_ERRORS as error:
        raise AbandonedError(str(error)) from error
