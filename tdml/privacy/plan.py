"""What a job asks for, and what a member makes of it."""

from typing import Annotated

from msgspec import Meta

from tdml.core import Record

MAX_EPSILON = 1000.0
MIN_GRAD_NORM, MAX_GRAD_NORM = 1e-9, 1e9
"""Between these, clipped gradients and their noise neither overflow nor underflow in float32."""

Epsilon = Annotated[float, Meta(gt=0, le=MAX_EPSILON)]
Delta = Annotated[float, Meta(gt=0, lt=1)]


class Privacy(Record, frozen=True):
    """A job's request: no row's presence shows by more than (epsilon, delta) in the whole job."""

    epsilon: Epsilon
    delta: Delta
    max_grad_norm: Annotated[float, Meta(ge=MIN_GRAD_NORM, le=MAX_GRAD_NORM)]
    """What each row's gradient is clipped to."""


class PrivacyPlan(Record, frozen=True, kw_only=True):
    """How one member runs one round. Nothing in it may follow from the exact row count."""

    rows: Annotated[int, Meta(ge=1)]
    """The noised count, which is all that the member ever says of its size."""
    sampling_rate: Annotated[float, Meta(gt=0, le=1)]
    """Each row's chance of being in a step."""
    noise_multiplier: Annotated[float, Meta(gt=0)]
    """The noise's standard deviation, as a multiple of the clipping norm."""
    epsilon: Annotated[float, Meta(ge=0)]
    """What the job will have spent at its own delta when this round is done."""
