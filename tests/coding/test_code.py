from itertools import combinations, product

import numpy as np
import pytest
import torch

from tdml import coding
from tdml.coding import build, design
from tdml.coding.encoders import diagonal_code
from tdml.core import FormatError, JobError


def gradients_for(code, length, dtype=torch.float32):
    rows = torch.randn(len(code.assignment), length, generator=torch.Generator().manual_seed(0))
    return dict(enumerate(rows.to(dtype)))


def estimate(code, gradients, stragglers=(), **options):
    messages = {
        worker: code.encode(worker, {part: gradients[part] for part in code.parts(worker)})
        for worker in range(code.workers)
        if worker not in stragglers
    }
    return code.decode(messages, len(gradients[0]), **options)


@pytest.mark.parametrize(
    ("family", "workers", "scheme", "m"),
    [
        ("coset", 10, "diagonal", 2),
        ("coset", 12, "diagonal", 3),
        ("coset", 14, "hadamard", 2),
        ("biregular", 14, "hadamard", 2),
        ("biregular", 21, "hadamard", 3),
        ("repetition", 6, "diagonal", 2),
        ("bibd", 7, "diagonal", 1),
    ],
)
def test_with_no_stragglers_the_sum_is_exact(family, workers, scheme, m):
    for seed, length in enumerate([1, 2, 101]):
        code = build(design(family, workers, m), scheme, m, seed)
        gradients = gradients_for(code, length)
        assert code.error([]) < 1e-12
        assert code.encode(0, gradients).shape == (-(-length // m),)
        assert not code.matrix[np.tile(code.assignment, (m, 1)) == 0].any()
        total = sum(gradients.values())
        torch.testing.assert_close(estimate(code, gradients), total, atol=1e-4, rtol=0)


def test_orthogonal_twins_are_conditioned_well_enough_for_half_precision():
    for seed in range(10):
        code = build(design("coset", 14), seed=seed)
        assert np.linalg.cond(code.matrix) == pytest.approx(3 / 2**0.5)
    gradients = gradients_for(code, 1000, torch.float16)
    total = sum(gradient.float() for gradient in gradients.values())
    assert (estimate(code, gradients) - total).norm() < 1e-3 * total.norm()


@pytest.mark.parametrize("m", [1, 2, 3, 4])
def test_any_m_members_of_a_repetition_group_recover_it(m):
    code = build(coding.repetition(1, 6), m=m)
    assert max(map(code.error, combinations(range(6), 6 - m))) < 1e-12
    assert code.error(range(7 - m)) == pytest.approx(1)


def test_the_rescaled_estimate_is_exactly_unbiased_over_all_signs_and_stragglers():
    assignment = coding.circulant(5, (1, 4))
    codes = [
        diagonal_code(assignment, np.array([[1.0] * 5, signs]))
        for signs in product([-1, 1], repeat=5)
    ]
    gradients = gradients_for(codes[0], 4, torch.float64)
    total, cases = sum(gradients.values()), list(product(codes, combinations(range(5), 2)))
    rescaled = sum(estimate(code, gradients, lost) for code, lost in cases)
    torch.testing.assert_close(rescaled / len(cases), total)
    shrunk = sum(estimate(code, gradients, lost, unbiased=False) for code, lost in cases)
    assert (shrunk / len(cases)).norm() < 0.7 * total.norm()


@pytest.mark.parametrize(("family", "workers"), [("bibd", 7), ("coset", 6), ("repetition", 6)])
def test_fresh_seeds_leave_no_bias(family, workers):
    assignment, generator, draws = design(family, workers), np.random.default_rng(0), 300
    gradients = {part: 1 + torch.tensor([part / 9, 2.0]) for part in range(len(assignment))}
    estimates = torch.stack(
        [
            estimate(build(assignment, seed=seed), gradients, generator.permutation(workers)[:2])
            for seed in range(draws)
        ]
    )
    bias = estimates.mean(0) - sum(gradients.values())
    assert (bias.abs() < 4 * estimates.std(0) / draws**0.5).all()


def test_the_seed_alone_fixes_the_code():
    first, again, other = (build(design("coset", 10), seed=seed).matrix for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_with_no_messages_the_estimate_is_zero():
    code = build(design("bibd", 7))
    assert code.error(range(7)) == 14
    assert code.decode({}, 3).tolist() == [0, 0, 0]


def test_bounds_hold():
    fano, graph = design("bibd", 7), design("biregular", 14)
    for count in range(8):
        bound = coding.diagonal_bound(fano, range(count), spread=0.1)
        assert bound == pytest.approx(coding.biregular_bound(fano, count, spread=0.1))
        exact = build(fano, "stacked", m=1).error(range(count))
        assert coding.diagonal_bound(fano, range(count), m=1) == pytest.approx(exact, abs=1e-9)
        assert (
            coding.diagonal_bound(graph, range(count)) < coding.biregular_bound(graph, count) + 1e-9
        )
        for scheme in coding.SCHEMES:
            code = build(graph, scheme)
            assert code.error(range(count)) <= coding.code_bound(code, range(count)) + 1e-9
    assert coding.code_bound(build(np.eye(4), "stacked", m=1), [0]) == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (([[1, 2]],), "zeros and ones"),
        (([[1, 1], [1]],), "zeros and ones"),
        (([[1, 1], [0, 0]],), "part 1"),
        (([[1, 0], [1, 0]],), "Worker 1"),
        (([[1]], "fourier"), "hadamard"),
        (([[1]], "diagonal", 0), "at least 1"),
        ((design("bibd", 7), "hadamard"), "over 7 workers"),
    ],
)
def test_impossible_codes_are_refused(arguments, complaint):
    with pytest.raises(JobError, match=complaint):
        build(*arguments)


def test_malformed_messages_and_gradients_are_refused():
    code = build(design("bibd", 7))
    for messages in ({-1: torch.ones(2)}, {7: torch.ones(2)}, {0: torch.ones(3)}):
        with pytest.raises(FormatError, match="worker"):
            code.decode(messages, 4)
    with pytest.raises(FormatError, match=r"\[1, 3\] have no gradient"):
        code.encode(0, {0: torch.ones(4)})
    with pytest.raises(FormatError, match="part 3"):
        code.encode(0, {0: torch.ones(4), 1: torch.ones(4), 3: torch.ones(5)})
