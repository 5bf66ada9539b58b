from itertools import combinations, product

import numpy as np
import pytest
import torch

from tdml.coding import biregular_bound, build, design, worst_case_lower_bound
from tdml.coding.encoders import diagonal_code, hadamard_code
from tests.coding.reference_tables import TABLES

DESIGNS = {
    "fano": design("bibd", 7),
    "pg13": design("bibd", 13),
    "coset7": design("coset", 14),
    "bireg7": design("biregular", 14),
}
ROWS = [(name, count) for name, rows in TABLES.items() for count in range(len(rows))]


def near(value):
    return pytest.approx(value, abs=1e-6)


def fixed_diagonals(workers):
    u, j = np.ogrid[:2, :workers]
    return (-1.0) ** (u * j) * (1 + ((3 * j + 5 * u) % 7 - 3) / 30)


def errors(code, count):
    return np.array([code.error(lost) for lost in combinations(range(code.workers), count)])


@pytest.mark.parametrize(
    ("name", "count"),
    [pytest.param(*row, marks=[pytest.mark.exhaustive] * (row[1] > 3)) for row in ROWS],
)
def test_errors_over_all_straggler_sets_match_the_tables(name, count):
    assignment, row = DESIGNS[name], TABLES[name][count]
    diagonals = fixed_diagonals(assignment.shape[1])
    assert errors(build(assignment, "stacked"), count).mean() == near(row.stacked_mean)
    fixed = errors(diagonal_code(assignment, diagonals), count)
    assert fixed.mean() == near(row.fixed_diagonals_mean)
    assert fixed.max() == near(row.fixed_diagonals_max)
    diagonals[1] = np.sin(np.arange(assignment.shape[1]) + 1)
    hadamard = hadamard_code(assignment, diagonals)
    if row.fixed_hadamard_mean is None:
        assert hadamard is None
    else:
        assert errors(hadamard, count).mean() == near(row.fixed_hadamard_mean)


def test_bounds_match_the_tables():
    for name, count in ROWS:
        assert biregular_bound(DESIGNS[name], count) == near(TABLES[name][count].upper_bound)
        assert worst_case_lower_bound(DESIGNS[name], count) == TABLES[name][count].lower_bound


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TABLES)
def test_means_over_all_sign_patterns_match_the_tables(name):
    # With m = 2 the workers of each sign decode apart, as two codes with m = 1.
    workers = DESIGNS[name].shape[1]
    alone = build(DESIGNS[name], "stacked", m=1)
    by_size = [errors(alone, workers - size).mean() for size in range(workers + 1)]
    for count, row in enumerate(TABLES[name]):
        splits = [sum(signs) for signs in product([0, 1], repeat=workers - count)]
        assert 2 * np.mean([by_size[size] for size in splits]) == near(row.random_signs_mean)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TABLES)
def test_random_diagonals_match_the_sampled_means(name):
    generator = np.random.default_rng(0)
    codes = [build(DESIGNS[name], seed=seed, spread=0.1) for seed in range(1500)]
    for count, row in enumerate(TABLES[name]):
        drawn = [code.error(generator.permutation(code.workers)[:count]) for code in codes]
        # Both means are sampled, and the table's is rounded to three places.
        allowed = 4 * np.sqrt(2) * row.sampled_standard_error + 0.0005
        assert np.mean(drawn) == pytest.approx(row.sampled_mean, abs=allowed)


@pytest.mark.parametrize(
    ("stragglers", "error", "estimate"),
    [
        ([], 0, [0, 7, 14, 21, 28]),
        ([0], 0.25, [-0.855676, 4.3417, 14.146035, 20.278023, 25.757059]),
        ([0, 3, 8], 0.820843, [-0.55797, 3.009, 13.238447, 17.547545, 24.042187]),
    ],
)
def test_a_padded_gradient_travels_end_to_end(stragglers, error, estimate):
    code, t = diagonal_code(DESIGNS["coset7"], fixed_diagonals(14)), torch.arange(5).double()
    gradients = {i: (i + 1) * (t + 2) % 7 - 3 + t for i in range(7)}
    assert code.encode(0, gradients).tolist() == near([13.133333, 25.333333, 3.6])
    messages = {j: code.encode(j, gradients) for j in range(14) if j not in stragglers}
    assert code.error(stragglers) == near(error)
    assert code.decode(messages, 5, unbiased=False).tolist() == near(estimate)
