"""The ways in which a call to a peer can fail, and waiting out those that pass."""

from collections.abc import Callable
from typing import TypeVar

from tdml.core import AbandonedError, TdmlError
from tdml.core.retry import retry

T = TypeVar("T")


class RefusedError(TdmlError):
    """The peer will not do this, and asking again will not help."""


class UnknownMethodError(RefusedError):
    """The peer has no such method, because of its role or its release."""


class UnauthenticatedError(RefusedError):
    """The call was not run, and may be made again with a new proof of the caller's address."""


class NotYetError(TdmlError):
    """The peer is busy or not ready. Try again."""


class BusyError(NotYetError):
    """The peer has no slot free for this call."""


class PeerUnreachableError(TdmlError):
    """The network failed, or the peer fell silent. The call may or may not have taken effect."""


class StreamClosedError(PeerUnreachableError):
    """A stream has ended, and nothing more will come."""


PASSING_ERRORS = (NotYetError, PeerUnreachableError)
"""Those after which a call is worth making again."""


def retry_while(call: Callable[[], T], wanted: Callable[[], bool]) -> T:
    """The call's result, or `AbandonedError` once that is no longer wanted."""
    if not wanted():
        raise AbandonedError("The time for it has passed.")
    try:
        return retry(call, on=PASSING_ERRORS, stop_if=lambda _: not wanted())
    except PASSING_ERRORS as error:
        raise AbandonedError(str(error)) from error
