"""Whether a member's listing admits a job on its rows. The member has the last word."""

import math

from tdml.protocol.metadata import Listing, Notice


def why_privacy_refused(listing: Listing, notice: Notice) -> str | None:
    offer, epsilon, delta = listing.privacy, notice.epsilon, notice.delta
    if notice.dataset is None:
        return None
    if offer is None:
        lacks = "it cannot train with differential privacy, which needs tdml[privacy] and one rank"
        return None if epsilon is None else lacks
    if offer.max_epsilon is None or offer.delta is None:
        return None
    left = offer.left.get(notice.dataset, 0.0)
    budget = (
        f"of its --max-epsilon of {offer.max_epsilon:g} at delta {offer.delta:g}, "
        f"{notice.dataset!r} has {left:g} left"
    )
    if epsilon is None or delta is None:
        return f"it takes only jobs with an epsilon: {budget}"
    if _noise_scale(epsilon, delta) > _noise_scale(left, offer.delta):
        return f"the job has epsilon {epsilon:g} at delta {delta:g}, and {budget}"
    return None


def _noise_scale(epsilon: float, delta: float) -> float:
    """Compares guarantees that differ in delta. Gaussian noise goes by the inverse of this.

    It is the root of the rho at which zero-concentrated privacy gives (epsilon, delta).
    """
    return math.sqrt(epsilon - math.log(delta)) - math.sqrt(-math.log(delta))
