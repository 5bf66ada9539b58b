from functools import partial

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward

X, WHOLE = noise(3, 5, 7), torch.zeros(4, 9, dtype=torch.int32)
Draw = partial(Case, bits_only=True)

CASES = [
    Draw("dropout.default", awkward(9, 33), 0.3, True),
    Draw("dropout.default", noise(0, 3), 0.3, True),
    Draw("dropout.default", noise(), 0.3, True),
    Draw("dropout.default", X.double(), 0.3, True),
    Draw("dropout.default", X, 1e-20, True),
    Draw("dropout_.default", X, 0.3, True),
    Draw("rrelu.default", X, 0.1, 0.4, True),
    Draw("rand.default", [3, 5]),
    Draw("rand_like.default", X),
    Draw("randn.default", [3, 5]),
    Draw("randn.default", []),
    Draw("randn_like.default", X, dtype=torch.float64),
    Draw("uniform.default", X, -2.0, 3.0),
    Draw("uniform_.default", X),
    Draw("normal.Tensor_float", X, 2.0),
    Draw("normal.float_Tensor", 1.0, X.abs()),
    Draw("normal.Tensor_Tensor", X[0], X.abs()),
    Draw("normal.float_float", 1.0, 2.0, [4]),
    Draw("normal_.default", X, 1.0, 2.0),
    Draw("log_normal_.default", X),
    Draw("exponential_.default", X, 2.0),
    Draw("geometric_.default", WHOLE, 0.2),
    Draw("cauchy_.default", X),
    Draw("bernoulli.default", X.abs()),
    Draw("bernoulli.p", X, 0.3),
    Draw("bernoulli_.float", WHOLE),
    Draw("bernoulli_.Tensor", X, X[0].abs()),
    Draw("randint.default", 7, [3, 5]),
    Draw("randint.low", -(2**62), 2**62, [5]),
    Draw("randint_like.default", X, 5),
    Draw("randint_like.low_dtype", WHOLE, -3, 5),
    Draw("random_.default", WHOLE),
    Draw("random_.from", X, -3, None),
    Draw("random_.to", WHOLE, 3),
    Draw("randperm.default", 33),
    Draw("multinomial.default", X[0].abs(), 4),
    Draw("multinomial.default", X[0].abs(), 9, True),
]
for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    CASES += [
        Draw(f"{name}.default", X, 0.4, True),
        Case(f"{name}.default", X, 0.4, False),
        Case(f"{name}.default", X, 1.0, True),
    ]
