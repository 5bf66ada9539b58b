"""One attempt at a streaming call, on the caller's side. Its timeout is on silence."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from tdml.rpc.errors import RefusedError, UnauthenticatedError, UnknownMethodError
from tdml.rpc.idle_timeout import IdleTimeout, Watchdog
from tdml.rpc.status import CALL_FAILURES, explain, too_slow

T = TypeVar("T")

EAGER_MESSAGES = 2
"""These go out before the listener has accepted the call, which saves a round trip."""


class OutgoingCall:
    """Leaving its context cancels whatever is left of the call."""

    def __init__(self, endpoint: str, watchdog: Watchdog, timeout: float) -> None:
        self._endpoint, self._watchdog = endpoint, watchdog
        self._silence = IdleTimeout(timeout)
        self._accepted: Future[bool] = Future()
        self._failure: Exception | None = None
        self.rpc: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._accepted.done():
            self._accepted.set_result(False)
        self._cancel()

    def start(self, begin: Callable[[], object]) -> None:
        try:
            self.rpc = begin()
        except CALL_FAILURES as error:
            raise self._explain(error) from None

    def accept(self) -> None:
        """The listener has taken the call up, which must now never be made again."""
        if not self._accepted.done():
            self._accepted.set_result(True)

    def upload(self, eager: Sequence[bytes], rest: Iterator[bytes]) -> Iterator[bytes]:
        """For gRPC's sending thread. `rest` is left for another attempt until `accept`."""
        for message in eager:
            yield message
            self._silence.reset()
        if not self._accepted.result():
            return
        try:
            while True:
                with self._silence.excused():
                    following = next(rest, None)
                if following is None:
                    return
                yield following
        except Exception as error:
            self._failure = error
            self._cancel()

    def wait(self, step: Callable[[], T]) -> T:
        try:
            with self._watchdog.waiting(self._silence, self._cancel):
                return step()
        except CALL_FAILURES as error:
            raise self._explain(error) from None

    def replies(self) -> Iterator[bytes]:
        while (message := self.wait(lambda: next(self.rpc, None))) is not None:
            self.accept()
            yield message

    def _cancel(self) -> None:
        if self.rpc is not None:
            self.rpc.cancel()

    def _explain(self, error: Exception) -> Exception:
        # gRPC raises the call itself, a cycle that would keep the caller's frames alive, and
        # with them a later attempt's reply, which is cancelled only when it is freed.
        error.__traceback__ = None
        if self._failure is not None:
            return self._failure
        if self._silence.expired:
            return too_slow(self._endpoint, self._silence.limit_seconds)
        explained = explain(error, self._endpoint, self._silence.limit_seconds)
        if self._accepted.done() and isinstance(
            explained, UnauthenticatedError | UnknownMethodError
        ):
            return RefusedError(f"{self._endpoint} disowned a call in progress.")
        return explained
