"""What a call may hold of a listener: a slot, and its thread for as long as it is not silent."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import grpc

from tdml.rpc import limits
from tdml.rpc.errors import BusyError, PeerUnreachableError
from tdml.rpc.idle_timeout import IdleTimeout, Watchdog


class Slots:
    def __init__(self, total: int, per_caller: int) -> None:
        self._total, self._per_caller = total, per_caller
        self._lock = threading.Lock()
        self._held: Counter[str] = Counter()

    @contextmanager
    def hold(self, caller: str) -> Iterator[None]:
        with self._lock:
            if self._held.total() >= self._total:
                raise BusyError("It has all the calls that it can take. Try again shortly.")
            if self._held[caller] >= self._per_caller:
                raise BusyError(
                    f"{caller} already has {self._held[caller]} calls in progress there, which is "
                    "the limit. Try again when one has ended."
                )
            self._held[caller] += 1
        try:
            yield
        finally:
            with self._lock:
                self._held[caller] -= 1
                if not self._held[caller]:
                    del self._held[caller]


class IncomingCall:
    """An iterator of the caller's messages, which cancels the call if the caller falls silent."""

    def __init__(
        self, messages: Iterator[bytes], context: grpc.ServicerContext, watchdog: Watchdog
    ) -> None:
        self.context = context
        self._messages, self._watchdog = messages, watchdog
        self._limit_seconds = limits.OPENING_SECONDS

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        with self.waiting():
            self._limit_seconds = limits.SILENCE_SECONDS
            try:
                return next(self._messages)
            except (StopIteration, grpc.RpcError):
                raise PeerUnreachableError("The caller went away in mid-call.") from None

    def send(self, messages: Iterable[bytes]) -> Iterator[bytes]:
        for message in messages:
            with self.waiting():
                yield message

    def waiting(self) -> AbstractContextManager[None]:
        return self._watchdog.waiting(IdleTimeout(self._limit_seconds), self.context.cancel)
