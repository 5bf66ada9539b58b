"""Reading by index or by mask, and embeddings."""

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward


def places(*shape, below):
    """Indices, of which some repeat."""
    return (noise(*shape, seed=below).abs() * below).long().clamp(max=below - 1)


X, MASK = noise(4, 5, 3), noise(4, 5, seed=1) > 0
INDICES = [
    [places(9, below=4)],
    [None, places(2, 6, below=5) - 5],
    [places(2, 1, below=4), places(7, below=5).int()],
    [None, places(6, below=5), places(6, below=3)],
    [places(6, below=4), None, places(6, below=3)],
    [torch.tensor(1), None, torch.tensor(-1)],
    [None, places(0, below=5)],
    [MASK],
    [None, MASK[0], torch.tensor([2])],
]
CASES = [
    *(Case("index.Tensor", X, each) for each in INDICES),
    Case("index.Tensor", torch.arange(5) > 2, [places(9, below=5)]),
    Case("index.Tensor", awkward(9, 4), [places(30, below=9)], bits_only=True),
    *(Case("index_select.default", X, dim, places(11, below=3)) for dim in (0, 1, -1)),
    Case("index_select.default", X, 1, torch.tensor(2)),
    Case("index_select.default", noise(), 0, torch.tensor([0])),
    *(Case("gather.default", X, dim, places(3, 2, 3, below=3)) for dim in (0, 1, -1)),
    Case("gather.default", X, 1, places(4, 0, 3, below=5)),
    Case("gather.default", noise(), 0, torch.tensor(0)),
    Case("take_along_dim.default", X, places(1, 7, 3, below=5), 1),
    Case("take_along_dim.default", X[:1], places(4, 1, 2, below=3), -1),
    Case("take_along_dim.default", X, places(2, 4, below=60)),
    Case("masked_select.default", X, MASK[..., None]),
    Case("masked_select.default", X[0, :, 0], MASK),
    *(
        Case(f"{name}.default", awkward(4, 5))
        for name in ("argwhere", "nonzero", "nonzero_numpy", "where", "count_nonzero")
    ),
    Case("count_nonzero.dim_IntList", awkward(4, 5), [1]),
    Case("one_hot.default", places(2, 3, below=5), 5),
    Case("embedding.default", noise(9, 5), places(3, 40, below=9)),
    Case("embedding.default", noise(9, 5), places(40, below=9).int(), 2, True),
    Case("embedding.default", noise(9, 5), torch.tensor(3)),
    Case("embedding.default", noise(9, 5), places(0, 2, below=9)),
]
