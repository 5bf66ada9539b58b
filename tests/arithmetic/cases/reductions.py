"""Reductions, norms, running sums, sorting and searching."""

import math

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward, frozen

X, ROUGH = noise(4, 9, 3), awkward(12, 5)
TIES = (noise(4, 9, seed=1) * 2).round()
WHOLE = (noise(4, 9) * 100).long()
HOLES = TIES.masked_fill(noise(4, 9) > 0.8, math.nan)
OFF_ZERO = X.masked_fill(X > 0.7, 0).index_fill(0, torch.tensor([1]), 0)


def both(name, *args, **kwargs):
    """On ordinary values, and on awkward ones."""
    return Case(name, X, *args, **kwargs), Case(name, ROUGH, *args, bits_only=True, **kwargs)


CASES = [
    *both("sum.default"),
    *both("mean.default"),
    Case("sum.default", WHOLE > 0),
    Case("sum.default", noise()),
    Case("sum.dim_IntList", noise(0, 3), [0]),
    Case("sum.dim_IntList", ROUGH, [1], dtype=torch.int32, bits_only=True),
    Case("sum.dim_IntList", X, [1], dtype=torch.float64),
    Case("nansum.default", HOLES, [1]),
    Case("nanmean.default", HOLES, [0], True),
    Case("trace.default", TIES),
    Case("prod.default", X[0, :5] + 1),
    *both("prod.dim_int", 1, True),
    Case("prod.dim_int", TIES, 0),
    Case("prod.dim_int", noise(0, 3), 0),
    Case("prod.default", WHOLE[0, :3].int()),
    *both("logsumexp.default", [0, 1]),
    Case("logsumexp.default", X * 200, [-1], True),
    Case("logsumexp.default", noise(0, 3), [0]),
    *both("diff.default", 2, 1),
    Case("diff.default", WHOLE > 0, 1, 0, WHOLE[:1] > 9),
    Case("median.default", TIES),
    Case("median.dim", X, 1),
    Case("median.dim", ROUGH, 0, True, bits_only=True),
    *both("kthvalue.default", 3, 1),
    *both("topk.default", 2, 1),
    *both("topk.default", 3, 0, False),
    Case("topk.default", noise(2, 70), 5),
    Case("topk.default", awkward(70, 2), 9, 0, False, bits_only=True),
    Case("topk.default", X, 0),
    *both("sort.default", 1, True),
    Case("sort.default", noise()),
    *(Case("sort.stable", x, stable=True, descending=True) for x in (HOLES, WHOLE, WHOLE > 0)),
    *both("argsort.default", 0),
    Case("argsort.stable", ROUGH, stable=True, dim=0),
    Case("aminmax.default", frozen(TIES.clone()), dim=1),
    Case("bucketize.Tensor", TIES, frozen(torch.tensor([-1.0, 0.0, 0.5])), right=True),
    Case("bucketize.Tensor", ROUGH, awkward(9), out_int32=True, bits_only=True),
    Case("bucketize.Scalar", 2.5, torch.arange(6)),
    Case("searchsorted.Tensor", WHOLE.sort().values, WHOLE[:, :4].contiguous(), side="right"),
    Case("searchsorted.Tensor", WHOLE[0], WHOLE, sorter=WHOLE[0].argsort(stable=True)),
    Case("searchsorted.Scalar", torch.arange(0), 3),
]
for name in ("all", "any"):
    CASES += [Case(f"{name}.default", ROUGH), Case(f"{name}.dim", TIES, 0, True)]
    CASES += [Case(f"{name}.dims", WHOLE > 0, [0, 1])]
for name in ("max", "min"):
    CASES += [*both(f"a{name}.default", [0, 1], True), *both(f"{name}.dim", 1)]
    CASES += [Case(f"a{name}.default", x, [1]) for x in (TIES, WHOLE)]
    CASES += [Case(f"{name}.default", x) for x in (TIES, HOLES, WHOLE, noise())]
    CASES += [Case(f"{name}.dim", x, 0, True) for x in (TIES, HOLES, WHOLE > 0)]
    CASES += [Case(f"arg{name}.default", ROUGH, *rest) for rest in ([], [0], [None, True])]
    CASES += [Case(f"cum{name}.default", frozen(x.clone()), 1) for x in (TIES, HOLES, WHOLE)]
    CASES += [Case(f"cum{name}.default", X, 0), Case(f"{name}.other", TIES, TIES[0])]
for name in ("cumsum", "cumprod", "logcumsumexp"):
    CASES += [*both(f"{name}.default", 1), Case(f"{name}.default", noise(), 0)]
    CASES += [Case(f"{name}.default", noise(2, 0), -1)]
for name in ("cumsum", "cumprod"):
    CASES += [Case(f"{name}.default", WHOLE[:, :4].int(), 1), Case(f"{name}_.default", TIES, 0)]
for name in ("var", "std", "var_mean", "std_mean"):
    CASES += [
        Case(f"{name}.default", X + 30, False),
        Case(f"{name}.dim", OFF_ZERO, [1], True, True),
    ]
    CASES += both(f"{name}.correction", [0, -1], correction=2)
for order in (2, 1, 0, 3, 0.5, math.inf, -math.inf):
    CASES += both("linalg_vector_norm.default", order, [1])
CASES += [
    *(Case("linalg_vector_norm.default", OFF_ZERO, order, [1], True) for order in (1, 2, 3)),
    Case("linalg_vector_norm.default", X, -2),
    Case("norm.Scalar", X),
    Case("norm.ScalarOpt_dim", X, None, [0]),
    Case("linalg_norm.default", X),
    Case("linalg_norm.default", X, 1, [2, 0]),
    Case("linalg_norm.ord_str", X[0], "fro"),
    Case("linalg_matrix_norm.default", X, -math.inf),
    Case("linalg_matrix_norm.str_ord", X, keepdim=True),
    Case("_weight_norm.default", X, noise(4, 1, 1, seed=1)),
    Case("_weight_norm.default", X, noise(1, 1, 3, seed=1), 2),
    Case("_weight_norm.default", X, noise(), -1),
    Case("cosine_similarity.default", X, noise(9, 1, seed=1)),
    Case("cosine_similarity.default", ROUGH, awkward(5, seed=1), bits_only=True),
    Case("pairwise_distance.default", X, noise(9, 3, seed=1)),
    Case("pairwise_distance.default", X, noise(3, seed=1), 1.5, 0.1, True),
    *(Case("cdist.default", X, noise(5, 3, seed=1), p) for p in (2.0, 1.0, 3.0, math.inf)),
    Case("cdist.default", X, X),
]
