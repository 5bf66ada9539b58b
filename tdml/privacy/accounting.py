"""How much privacy a history of noised releases has spent, and how much noise a job needs.

Two datasets are neighbours if one has a row more. The sums are Opacus's, in Rényi differential
privacy: its cost does not grow with the steps, and it still holds when each job is chosen after
the last one's results. Opacus's PRV accountant is a little tighter, and has neither property.
"""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tdml.core import JobError, Record, TdmlError

MIN_NOISE, MAX_NOISE = 0.1, 10_000.0
MAX_STEPS = 10**9
"""Beyond these, the accountant's rounding errors could add up."""

_FRACTIONAL = np.array([n / 4 for n in range(6, 32) if n % 4])
_WHOLE = np.array([*range(2, 65), 80, 96, 128, 192, 256, 512], dtype=float)
_ORDERS = np.concatenate([_FRACTIONAL, _WHOLE])
_SLOW_SERIES_NOISE = 4.0
_SOME_STEPS = 100


class Mechanism(Record, frozen=True):
    """Releases of a sum over a Poisson sample, with Gaussian noise in units of one row's bound."""

    sampling_rate: Annotated[float, Meta(gt=0, le=1)]
    noise_multiplier: Annotated[float, Meta(ge=MIN_NOISE, le=MAX_NOISE)]
    steps: Annotated[int, Meta(ge=0, le=MAX_STEPS)]


ROW_COUNT = Mechanism(1.0, 32.0, 1)
"""The release of a dataset's row count. Its `noise_multiplier` is a standard deviation in rows."""


def has_accountant() -> bool:
    """Whether Opacus is installed. This does not import it."""
    return find_spec("opacus") is not None


def require_accountant() -> None:
    if not has_accountant():
        raise TdmlError(
            "Differential privacy needs Opacus. Install it with: pip install 'tdml[privacy]'"
        )


def epsilon_of(history: Iterable[Mechanism], delta: float) -> float:
    """An upper bound on the epsilon of all of `history` together."""
    _check(0 < delta < 1, f"a delta of {delta}: it must be between 0 and 1")
    costs = [_step_cost(*_checked(each)) * each.steps for each in history if each.steps]
    if not costs:
        return 0.0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # the bound holds, if less tightly
        epsilon, _ = _opacus().get_privacy_spent(orders=_ORDERS, rdp=sum(costs), delta=delta)
    return max(0.0, float(epsilon))


def job_epsilon(sampling_rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """What `steps` of one job spend, together with the row count that its plan came from."""
    return epsilon_of([ROW_COUNT, Mechanism(sampling_rate, noise_multiplier, steps)], delta)


@lru_cache(maxsize=256)
def calibrate_noise(epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """The least noise multiplier, to a thousandth of itself, whose `job_epsilon` is in bounds."""
    _check(0 < epsilon < math.inf, f"an epsilon of {epsilon}: it must be positive and finite")
    if (least := job_epsilon(sampling_rate, MAX_NOISE, steps, delta)) > epsilon:
        raise JobError(
            f"No amount of noise keeps {steps:,} steps within epsilon {epsilon:g} at delta "
            f"{delta:g}: the least is {least:.3g}. Raise epsilon or delta, or take fewer steps."
        )
    return _least_noise(lambda noise: job_epsilon(sampling_rate, noise, steps, delta) <= epsilon)


def epsilon_left(history: Sequence[Mechanism], limit: float, delta: float) -> float:
    """About the largest epsilon that one more job can have, for all to stay within `limit`.

    That is more than the difference, since epsilons add up roughly as squares. It is worked out
    for a job that takes every row in every step.
    """

    def fits(noise: float) -> bool:
        return epsilon_of([*history, ROW_COUNT, Mechanism(1.0, noise, _SOME_STEPS)], delta) <= limit

    if not fits(MAX_NOISE):
        return 0.0
    if not any(each.steps for each in history):
        return limit
    return job_epsilon(1.0, _least_noise(fits), _SOME_STEPS, delta)


def _least_noise(suffices: Callable[[float], bool]) -> float:
    """`MAX_NOISE` must suffice."""
    low, high = MIN_NOISE, MAX_NOISE
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def _check(holds: bool, what: str) -> None:
    if not holds:
        raise JobError(f"Privacy cannot be accounted for with {what}.")


def _checked(mechanism: Mechanism) -> tuple[float, float]:
    rate, noise, steps = mechanism.sampling_rate, mechanism.noise_multiplier, mechanism.steps
    _check(0 < rate <= 1, f"a sampling rate of {rate}: it must be above 0 and at most 1")
    _check(
        MIN_NOISE <= noise <= MAX_NOISE,
        f"a noise multiplier of {noise}: it must be from {MIN_NOISE:g} to {MAX_NOISE:g}",
    )
    _check(0 <= steps <= MAX_STEPS, f"{steps:,} steps: the most is {MAX_STEPS:,}")
    return rate, noise


@lru_cache(maxsize=4096)
def _step_cost(rate: float, noise: float) -> NDArray[np.float64]:
    """One step's Rényi divergence at each of `_ORDERS`."""

    def at(orders: NDArray[np.float64]) -> Any:
        return _opacus().compute_rdp(
            q=rate, noise_multiplier=noise, steps=1, orders=orders.tolist()
        )

    whole = at(_WHOLE)
    if noise <= _SLOW_SERIES_NOISE:
        fractional = at(_FRACTIONAL)
    else:
        # With much noise, the series for a fractional order can take minutes. The divergence
        # times (order - 1) is convex, so a line between whole orders lies above it.
        moments = np.interp(_FRACTIONAL, [1, *_WHOLE], [0, *(whole * (_WHOLE - 1))])
        fractional = moments / (_FRACTIONAL - 1)
    costs: NDArray[np.float64] = np.maximum(np.concatenate([fractional, whole]), 0.0)
    return costs


@cache
def _opacus() -> Any:
    require_accountant()
    # Importing Opacus calls logging.basicConfig, which leaves a root logger with a handler alone.
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        from opacus.accountants.analysis import rdp
    finally:
        root.removeHandler(placeholder)
    return rdp
