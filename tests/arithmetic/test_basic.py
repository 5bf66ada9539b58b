import pytest

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.checks import awkward, check_bits, check_operator

SHAPES = [((3, 4), (3, 4)), ((5, 1, 7), (3, 1)), ((), (9,)), ((0, 3), (3,))]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_the_four_operations_broadcast(name, left, right):
    check_operator(f"{name}.Tensor", noise(*left), noise(*right, seed=1) + 2)
    check_operator(f"{name}_.Tensor", noise(*left), 0.3)
    check_bits(f"{name}.Tensor", awkward(*left), awkward(*right, seed=1))


@pytest.mark.parametrize("name", ["sum.dim_IntList", "mean.dim"])
@pytest.mark.parametrize("dims", [None, [0], [-1], [0, 2], [1, 2]])
def test_sums_and_means(name, dims):
    check_operator(name, noise(5, 13, 7) + 1, dims)
    check_bits(name, awkward(5, 13, 7), dims, True)


def test_linear():
    check_operator("linear.default", noise(2, 5, 33), noise(7, 33, seed=1), noise(7))
    check_bits("linear.default", awkward(20, 3), awkward(17, 3, seed=1), noise(17))
