"""The one way in which anything is tried again."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")


def retry(
    call: Callable[[], T],
    *,
    on: type[Exception] | tuple[type[Exception], ...],
    stop_if: Callable[[Exception], bool] = lambda _: False,
    attempts: float = math.inf,
    seconds: float = math.inf,
    pause_seconds: float = 0.1,
    max_pause_seconds: float = 0.0,
    sleep: Callable[[float], object] = time.sleep,
    warn: Callable[[Exception], object] = lambda _: None,
) -> T:
    """Call until no error of the kinds `on` comes. At a limit, the last error is raised.

    `seconds` count from the first failure. The pause doubles up to `max_pause_seconds`, and counts
    from the start of the failed call, so a long poll that ran its course is renewed at once. `warn`
    hears of the 1st, 2nd, 4th, 8th... failure, so that an outage cannot fill a log.
    """
    backoff = tenacity.wait_exponential(pause_seconds, max(pause_seconds, max_pause_seconds))
    began, give_up, last = 0.0, math.inf, Exception()

    def attempt() -> T:
        nonlocal began, give_up, last
        began = time.monotonic()
        try:
            return call()
        except on as error:
            give_up, last = min(give_up, time.monotonic() + seconds), error
            raise

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(on),
        stop=lambda state: (
            state.attempt_number >= attempts or time.monotonic() >= give_up or stop_if(last)
        ),
        wait=lambda state: max(0.0, began + backoff(state) - time.monotonic()),
        before_sleep=lambda state: state.attempt_number.bit_count() == 1 and warn(last),  # type: ignore[arg-type]
        sleep=sleep,  # type: ignore[arg-type]
        reraise=True,
    )(attempt)
