"""Which segments are audited. Nobody can tell until the commitments are in; anybody can after."""

import math
from collections.abc import Iterable

from tdml.digests import Digest, derive_seed, digest_of
from tdml.wallet import Address


def draw_seed(secret: Digest, commitments: Iterable[tuple[Address, Digest, Digest]]) -> Digest:
    """Mix the validator's secret with each seat's (address, gradient hash, trace root)."""
    return digest_of(" ".join([secret, *map("/".join, sorted(commitments))]).encode())


def audit_count(audit_rate: float, segments: int) -> int:
    return math.ceil(round(audit_rate * segments, 9))


def draw_segments(seed: Digest, seat: Address, segments: int, audit_rate: float) -> tuple[int, ...]:
    ranked = sorted(range(segments), key=lambda segment: derive_seed(seed, seat, segment))
    return tuple(sorted(ranked[: audit_count(audit_rate, segments)]))
