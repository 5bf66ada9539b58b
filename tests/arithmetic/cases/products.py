import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward


def given(*shapes, values=noise):
    return [values(*shape, seed=seed) for seed, shape in enumerate(shapes)]


MATMULS = [
    ((7,), (7,)),
    ((7,), (7, 3)),
    ((5, 7), (7,)),
    ((2, 5, 7), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7, 3)),
    ((5, 7), (2, 7, 3)),
    ((2, 1, 5, 7), (3, 7, 4)),
    ((2, 3, 2, 9, 33), (2, 3, 2, 33, 10)),
    ((2, 0, 3), (3, 4)),
    ((2, 3, 0), (0, 4)),
    ((0, 3, 2), (1, 2, 4)),
]
EINSUMS = [
    ("bhqd,bhkd->bhqk", (2, 3, 5, 8), (2, 3, 7, 8)),
    ("ij, jk", (5, 7), (7, 3)),
    ("Ba,aA", (5, 7), (7, 3)),
    ("i,j->ij", (5,), (3,)),
    ("ii", (5, 5)),
    ("iji->ji", (5, 2, 5)),
    ("...ij->...ji", (2, 3, 4)),
    ("...i,...i", (2, 1, 6), (3, 6)),
    ("i...j,j->i", (2, 3, 4), (4,)),
    ("ij,jk->ik", (5, 1), (7, 3)),
    ("abc,cd->d", (2, 3, 4), (4, 5)),
    ("bn,anm,bm->ba", (2, 5), (3, 5, 4), (2, 4)),
    (",i->i", (), (3,)),
    ("ij,jk->ik", (2, 0), (0, 3)),
]
SCALED = {
    "addmm": ((5, 3), (5, 7), (7, 3)),
    "addmv": ((5,), (5, 7), (7,)),
    "baddbmm": ((2, 5, 3), (2, 5, 7), (2, 7, 3)),
    "addbmm": ((5, 3), (2, 5, 7), (2, 7, 3)),
}

CASES = [
    Case("linear.default", *given((2, 17, 70), (33, 70), (33,))),
    Case("linear.default", *given((40, 70), (33, 70)), arithmetic="portable-fast", tolerance=1e-3),
    Case("linear.default", *given((7,), (3, 7), (1,))),
    Case("linear.default", *given((4, 7), (7,))),
    Case("linear.default", *given((2, 4, 7), (3, 7), (4, 3))),
    Case("linear.default", *given((0, 7), (3, 7), (3,))),
    Case("linear.default", *given((20, 3), (17, 3), (17,), values=awkward), bits_only=True),
    Case("mm.default", *given((1, 1), (1, 1))),
    Case("mm.default", *given((3, 40_000), (40_000, 2))),
    Case("mm.default", noise(9, 20, scale=1e-25), noise(20, 9, scale=1e-17), bits_only=True),
    Case("mm.default", noise(9, 20, scale=1e25), noise(20, 9, scale=1e14), bits_only=True),
    Case("bmm.default", *given((3, 9, 33), (3, 33, 10))),
    Case("bmm.default", *given((3, 9, 2), (3, 2, 10), values=awkward), bits_only=True),
    *(Case("matmul.default", *given(*shapes)) for shapes in MATMULS),
    Case("linalg_matmul.default", *given((2, 5, 7), (7, 3))),
    Case("mv.default", *given((5, 7), (7,))),
    Case("dot.default", *given((33,), (33,))),
    Case("dot.default", torch.arange(33).to(torch.int8), torch.arange(33).to(torch.int8)),
    Case("vdot.default", *given((1,), (1,))),
    Case("linalg_vecdot.default", *given((4, 5, 3), (5, 1)), dim=1),
    Case("outer.default", *given((5,), (7,))),
    Case("kron.default", *given((2, 3), (2, 4, 5))),
    Case("inner.default", *given((2, 3, 7), (4, 7))),
    Case("inner.default", *given((), (4, 7))),
    Case("bilinear.default", *given((2, 3, 5), (2, 3, 7), (4, 5, 7), (4,))),
    Case("tensordot.default", *given((3, 4, 5), (4, 3, 2)), [1, 0], [0, -2]),
    Case("tensordot.default", *given((3, 1), (4, 2)), [1], [0]),
    Case("tensordot.default", *given((3,), (4, 2)), [], []),
    *(Case("einsum.default", equation, given(*shapes)) for equation, *shapes in EINSUMS),
    Case("einsum.default", "ab,bc,cd->ad", given((2, 3), (3, 4), (4, 5)), path=[1, 2, 0, 1]),
    Case("addmm.default", *given((3,), (5, 7), (7, 3))),
    Case("addmm.default", *given((5, 1), (5, 7), (7, 3))),
    Case("addmm.default", torch.full((3,), torch.nan), *given((5, 7), (7, 3)), beta=0),
    *(Case(f"{name}.default", *given(*s), beta=0.3, alpha=-1.7) for name, s in SCALED.items()),
    *(Case(f"{name}_.default", *given(*shapes)) for name, shapes in SCALED.items()),
    Case("grouped_mm", *given((20, 7), (3, 7, 5)), torch.tensor([6, 6, 17])),
    Case("mm.default", *given((2, 3), (3, 8193))),
    Case(
        "bmm.default", *given((2, 2, 3), (2, 3, 8193)), arithmetic="portable-fast", tolerance=2e-3
    ),
]
