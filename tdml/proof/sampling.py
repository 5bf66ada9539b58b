"""What is audited. Nobody can tell until the commitments are in; anybody can after."""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate

from tdml.core import Digest, derive_seed, digest_of
from tdml.wallet import Address


def draw_seed(secret: Digest, commitments: Iterable[tuple[Address, Digest, Digest]]) -> Digest:
    """Mix the validator's secret with each seat's (address, gradient hash, trace root)."""
    return digest_of(" ".join([secret, *map("/".join, sorted(commitments))]).encode())


def audit_count(audit_rate: float, segments: int) -> int:
    return math.ceil(round(audit_rate * segments, 9))


def draw_segments(seed: Digest, seat: Address, segments: int, audit_rate: float) -> tuple[int, ...]:
    ranked = sorted(range(segments), key=lambda segment: derive_seed(seed, seat, segment))
    return tuple(sorted(ranked[: audit_count(audit_rate, segments)]))


def draw_round(seed: Digest, pipeline: int, audit_rate: float) -> bool:
    """A pipeline's stages are drawn together, since one replay then gives all their inputs."""
    return derive_seed(seed, "round", pipeline) < audit_rate * 2**63


def draw_by_weight(
    seed: Digest, seat: Address, drawn: Iterable[int], weights: Sequence[int]
) -> set[int]:
    """A second draw, in which a segment's chance follows its weight.

    It is tied to the first, so that with equal weights it names the same segments.
    """
    ends = list(accumulate(weights))
    if not any(weights):
        return set()
    points = (
        each * ends[-1] + derive_seed(seed, seat, each, "within") % ends[-1] for each in drawn
    )
    return {bisect(ends, point // len(weights)) for point in points}
