"""Bounds on `Code.error`, in the same units: from 0 to m * parts."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from tdml.coding.algebra import RANK_TOLERANCE
from tdml.coding.assignments import as_assignment
from tdml.coding.code import Code, answering
from tdml.coding.encoders import check_settings
from tdml.core import JobError


def diagonal_bound(
    assignment: ArrayLike, stragglers: Iterable[int], m: int = 2, spread: float = 0.0
) -> float:
    """An upper bound on the mean over random diagonals, for these stragglers.

    A single draw can exceed it.
    """
    holdings = as_assignment(assignment)
    columns = holdings[:, answering(holdings.shape[1], stragglers)]
    loads = columns.sum(axis=0)
    gram = columns.T @ columns + np.diag(_leak(m, spread) * loads)
    return float(m * (len(holdings) - loads @ np.linalg.pinv(gram, RANK_TOLERANCE) @ loads))


def biregular_bound(
    assignment: ArrayLike, straggler_count: int, m: int = 2, spread: float = 0.0
) -> float:
    """An upper bound on the mean over random diagonals, whoever the stragglers are."""
    holdings = as_assignment(assignment)
    parts, workers = holdings.shape
    loads, holders = holdings.sum(axis=0), holdings.sum(axis=1)
    if np.ptp(loads) or np.ptp(holders):
        raise JobError("This bound needs equal row sums and equal column sums. Use diagonal_bound.")
    _check_count(straggler_count, workers)
    load, answers = loads[0], workers - straggler_count
    second = np.linalg.svd(holdings, compute_uv=False)[1:].max(initial=0.0)
    energy = (holders[0] * load * answers + second**2 * straggler_count) / workers
    energy += _leak(m, spread) * load
    return float(m * (parts - (load**2 * answers / energy if answers else 0)))


def code_bound(code: Code, stragglers: Iterable[int]) -> float:
    """An upper bound for one given code of any scheme, which needs no matrix inverse."""
    columns = code.matrix[:, answering(code.workers, stragglers)]
    gains = np.square(code.target.T @ columns).sum(axis=0)
    overlaps = np.abs(columns.T @ columns).sum(axis=1)
    return float(len(code.matrix) - (gains[overlaps > 0] / overlaps[overlaps > 0]).sum())


def worst_case_lower_bound(assignment: ArrayLike, straggler_count: int, m: int = 2) -> float:
    """The error that the worst stragglers can force on any code with this much replication."""
    holdings = as_assignment(assignment)
    parts, workers = holdings.shape
    _check_count(straggler_count, workers)
    check_settings(m, 0.0)
    # Stragglers can leave this many parts `lost` holders short of the m that they need.
    starved = {
        lost: min(parts, parts * (straggler_count + m - lost) // int(holdings.sum()))
        for lost in range(1, m + 1)
    }
    return float(max(lost * count for lost, count in starved.items()))


def _leak(m: int, spread: float) -> float:
    """The mean energy that the other blocks add to a decoded block, for each part held."""
    check_settings(m, spread)
    return (m - 1) * (1 + spread**2 / 3) / (1 - spread**2)


def _check_count(straggler_count: int, workers: int) -> None:
    if not 0 <= straggler_count <= workers:
        raise JobError(f"{workers} workers cannot have {straggler_count} stragglers.")
