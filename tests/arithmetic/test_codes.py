import numpy as np
import pytest
import torch

from tdml.arithmetic import NATIVE, arithmetic_named
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import only_backends
from tdml.coding import Code, build, design
from tdml.coding.algebra import algebra_for
from tests.arithmetic.checks import assert_same_bits
from tests.arithmetic.other_machine import OtherMachine

PORTABLE = arithmetic_named("portable")


@pytest.mark.parametrize(("rows", "rank", "columns"), [(9, 4, 4), (9, 3, 6), (4, 4, 7), (0, 0, 3)])
def test_the_portable_pseudoinverse_is_lapacks(rows, rank, columns):
    matrix = noise(rows, rank).double() @ noise(rank, columns, seed=1).double()
    found, expected = (algebra_for(each).pseudoinverse(matrix) for each in (PORTABLE, NATIVE))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("family", "workers", "scheme", "m"),
    [
        ("repetition", 8, "diagonal", 3),
        ("coset", 8, "diagonal", 2),
        ("biregular", 12, "hadamard", 2),
        ("bibd", 7, "diagonal", 2),
        ("paley", 5, "stacked", 2),
    ],
)
def test_a_portable_code_is_as_good_and_is_the_same_on_another_machine(family, workers, scheme, m):
    holdings = design(family, workers, m)
    gradients = {part: noise(11, seed=part) for part in range(len(holdings))}

    def decoded():
        code = build(holdings, scheme, m, seed=5, arithmetic=PORTABLE)
        messages = {worker: code.encode(worker, gradients) for worker in range(1, workers)}
        return code, [torch.from_numpy(code.matrix), code.decode(messages, 11)]

    with only_backends(()), OtherMachine():
        _, expected = decoded()
    code, found = decoded()
    assert_same_bits(found, expected)
    for stragglers in ([], [0], [0, 1, 4]):
        by_lapack = Code(holdings, code.matrix).error(stragglers)
        assert code.error(stragglers) == pytest.approx(by_lapack, abs=1e-9)
    assert (code.error() < 1e-9) == (build(holdings, scheme, m, seed=5).error() < 1e-9)


def test_portable_draws_have_their_distributions():
    draws = algebra_for(PORTABLE).draws(0)
    normal, signs = draws.standard_normal((2000,)), draws.choice([-1.0, 1.0], (2000,))
    assert abs(normal.mean()) < 0.1 and abs(normal.std() - 1) < 0.1
    assert abs(signs.mean()) < 0.1 and set(signs) == {-1, 1}
    assert np.ptp(draws.uniform(0.5, 1.5, (2000,))) == pytest.approx(1, abs=0.01)
