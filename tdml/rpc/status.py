"""Errors as gRPC's status codes, and back."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from tdml.core import MissingBlobError, TdmlError
from tdml.core.text import printable
from tdml.rpc import limits
from tdml.rpc.errors import (
    BusyError,
    NotYetError,
    PeerUnreachableError,
    RefusedError,
    UnauthenticatedError,
    UnknownMethodError,
)

logger = logging.getLogger(__name__)

CALL_FAILURES = (grpc.RpcError, grpc.FutureCancelledError, ValueError)
"""What gRPC raises for a call. A closed channel gives the last."""

_CODES: dict[type[TdmlError], grpc.StatusCode] = {
    UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    MissingBlobError: grpc.StatusCode.NOT_FOUND,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotYetError: grpc.StatusCode.FAILED_PRECONDITION,
}
_ERRORS = {code: error for error, code in _CODES.items()} | {
    grpc.StatusCode.PERMISSION_DENIED: RefusedError,
    grpc.StatusCode.UNIMPLEMENTED: UnknownMethodError,
}


@contextmanager
def reporting(context: grpc.ServicerContext) -> Iterator[None]:
    """Ends a call with the status of whatever is raised. A bug's text stays in the log."""
    try:
        yield
    except Exception as error:
        text = str(error)
        if not isinstance(error, TdmlError):
            logger.error("A handler failed.", exc_info=error)
            text = "The node failed on this call. Its log has the cause."
        codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
        context.set_code(next(codes, grpc.StatusCode.PERMISSION_DENIED))
        context.set_details(
            text.encode(errors="replace")[: limits.MAX_REFUSAL_BYTES].decode(errors="ignore")
        )


def explain(error: BaseException, endpoint: str, timeout: float) -> TdmlError:
    """What a caller raises for one of `CALL_FAILURES`."""
    if not isinstance(error, grpc.RpcError):
        return PeerUnreachableError(f"The channel to {endpoint} has been closed.")
    code, text = error.code(), printable((error.details() or "")[: limits.MAX_REFUSAL_BYTES])
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in text:
        return RefusedError(f"A message to or from {endpoint} is over the limit: {text}")
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return BusyError(f"{endpoint} is busy. {text}")
    if code in _ERRORS:
        return _ERRORS[code](text)
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return too_slow(endpoint, timeout)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return PeerUnreachableError(
            f"Whatever answers at {endpoint} does not hold the expected certificate. "
            "Check the endpoint that the node registered."
        )
    return PeerUnreachableError(f"Cannot reach {endpoint}: {text.rpartition('last error: ')[2]}")


def too_slow(endpoint: str, timeout: float) -> PeerUnreachableError:
    return PeerUnreachableError(f"{endpoint} did not answer within {timeout:g} s.")
