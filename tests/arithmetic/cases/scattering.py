"""Writing by index or by mask, and bags of embeddings."""

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.cases.indexing import INDICES, MASK, X, places
from tests.arithmetic.checks import awkward, frozen

LIST, GRID, SENT = places(7, below=5), places(3, 8, 2, below=4), noise(4, 9, 3, seed=1)
TIES = (SENT * 2).round()
WORDS, OFFSETS = places(12, below=6), torch.tensor([0, 3, 3, 4, 12])


def _puts():
    for indices in INDICES:
        picked = torch.ops.aten.index(X, indices).shape
        yield Case("index_put.default", X, indices, noise(*picked, seed=2), True)
        yield Case("index_put_.default", X, indices, noise(*picked[-1:], seed=2))


def _bags():
    for mode in range(3):
        yield Case("embedding_bag.default", noise(6, 5), WORDS, OFFSETS, False, mode)
        settings = False, mode, False, None, True, int(WORDS[3])
        yield Case("embedding_bag.padding_idx", noise(6, 5), WORDS, OFFSETS, *settings)
    yield Case("embedding_bag.default", noise(6, 5), WORDS, OFFSETS, per_sample_weights=noise(12))


def _reductions():
    for how in ("sum", "mean", "amax", "amin"):
        name = "scatter_reduce.two"
        yield Case(name, X, 1, GRID, TIES[:3, :8, :2], how)
        yield Case(name, X, 1, GRID, SENT[:3, :8, :2], how, include_self=False)
        yield Case(name, (X * 9).long(), 1, GRID, (SENT * 9).long(), how)
        yield Case(name, awkward(4, 5, 3), 1, GRID, awkward(4, 9, 3), how, bits_only=True)


CASES = [
    *_puts(),
    *_bags(),
    *_reductions(),
    Case("index_put.default", X, [torch.tensor([3, 0])], noise(2, 5, 1)),
    Case("index_add.default", X, 1, LIST, SENT[:, :7], alpha=0.3),
    Case("index_add_.default", X[0, :, 0], 0, LIST, noise(7)),
    Case("index_add.default", awkward(5, 4), 0, LIST, awkward(7, 4, seed=1), bits_only=True),
    Case("index_copy.default", X, 1, LIST, SENT[:, :7]),
    Case("index_fill.int_Scalar", X, -1, torch.tensor([-1, 0, 0]), 2.5),
    Case("index_fill_.int_Tensor", X, 1, LIST, noise()),
    Case("scatter.src", X, 1, GRID, SENT[:3, :8, :2]),
    Case("scatter.src", frozen(X.clone()), 1, GRID, frozen(SENT.clone())),
    Case("scatter_.value", X, 1, GRID, 0.5),
    Case("scatter.value", MASK, 0, places(2, 5, below=4), True),
    Case("scatter.value", GRID, 1, GRID[:, :2], 2.0**63, bits_only=True),
    Case("scatter.reduce", frozen(X.clone()), 1, GRID, frozen(SENT.clone()), reduce="add"),
    Case("scatter.value_reduce", frozen(X.clone()), 1, GRID, 0.3, reduce="add"),
    Case("scatter_add.default", X, 1, GRID, SENT[:3, :8, :2]),
    Case("scatter_add_.default", X, 1, GRID[:0], SENT[:0, :8, :2]),
    Case("masked_scatter.default", X, MASK[..., None], SENT),
    Case("masked_scatter.default", X[0, :, 0], MASK, SENT),
    Case("max_unpool2d.default", X, places(4, 5, 3, below=20), [5, 4]),
    Case(
        "max_unpool3d.default", X[None], places(1, 4, 5, 3, below=60), [5, 4, 3], [1] * 3, [0] * 3
    ),
    Case("bincount.default", LIST, None, 6),
    Case("bincount.default", LIST, frozen(noise(7)), 6),
    Case("histc.default", frozen(GRID.float()), 4, 0, 3),
    Case("histc.default", frozen(X.clone()), 7),
    Case("histc.default", awkward(40), 5, -0.5, 1, bits_only=True),
]
