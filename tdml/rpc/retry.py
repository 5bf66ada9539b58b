"""Calling a peer that may be busy, down or restarting, for as long as the answer matters."""

import time
from collections.abc import Callable
from typing import TypeVar

from tdml.errors import AbandonedError
from tdml.rpc.errors import NotYetError, PeerUnreachableError

T = TypeVar("T")

_RETRY_SECONDS = 0.1


def retry_while(call: Callable[[], T], wanted: Callable[[], bool]) -> T:
    """The call's result, or `AbandonedError` once that is no longer wanted."""
    last: Exception | None = None
    while wanted():
        began = time.monotonic()
        try:
            return call()
        except (NotYetError, PeerUnreachableError) as error:
            last = error
            # A long poll that ran its course is renewed at once.
            time.sleep(max(0.0, began + _RETRY_SECONDS - time.monotonic()))
    raise AbandonedError(str(last or "The time for it has passed.")) from last


def retry_for(call: Callable[[], T], seconds: float) -> T:
    give_up = time.monotonic() + seconds
    return retry_while(call, lambda: time.monotonic() < give_up)
