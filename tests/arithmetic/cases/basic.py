from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward

SHAPES = [((3, 4), (3, 4)), ((5, 1, 7), (3, 1)), ((), (9,)), ((0, 3), (3,))]

CASES = [
    Case("expand.default", awkward(5, 3), [1, 5, 3], bits_only=True),
    Case("expand.default", noise(5, 1), [3, -1, 7]),
    Case("broadcast_to.default", awkward(4), [9, 4], bits_only=True),
    Case("linear.default", noise(2, 5, 33), noise(7, 33, seed=1), noise(7)),
    Case("linear.default", awkward(20, 3), awkward(17, 3, seed=1), noise(17), bits_only=True),
]
for name in ("add", "sub", "mul", "div"):
    for left, right in SHAPES:
        CASES += [
            Case(f"{name}.Tensor", noise(*left), noise(*right, seed=1) + 2),
            Case(f"{name}_.Tensor", noise(*left), 0.3),
            Case(f"{name}.Tensor", awkward(*left), awkward(*right, seed=1), bits_only=True),
        ]
for name in ("sum.dim_IntList", "mean.dim"):
    for dims in (None, [0], [-1], [0, 2], [1, 2]):
        CASES += [
            Case(name, noise(5, 13, 7) + 1, dims),
            Case(name, awkward(5, 13, 7), dims, True, bits_only=True),
        ]
