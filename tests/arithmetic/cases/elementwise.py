import math

import torch

from tdml.arithmetic.portable.examples import edge_values, noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward, frozen

X, Y, ROW = noise(5, 7, scale=4), noise(5, 7, seed=1, scale=4), noise(7, seed=2, scale=4)
POSITIVE, UNIT = X.abs() + 0.1, noise(5, 7, scale=0.95)
TIED = (X * 2).round() * 0.5
WHOLE, DIVISORS = (X * 20).long(), (ROW * 2).long() * 2 + 1
MASK = Y > 0
EDGES = edge_values()
ODD = torch.cat([EDGES, awkward(50), noise(50, scale=100)])
LEAST = torch.tensor([-(2**63), 2**63 - 1, 0, -1, 7])
RELATIONS = "eq ne not_equal lt less le less_equal gt greater ge greater_equal"

CASES = []


def unary(names, x, *settings, **options):
    for name in names.split():
        name = name if "." in name else f"{name}.default"
        CASES.append(Case(name, x, *settings, **options))
        CASES.append(Case(name, ODD, *settings, bits_only=True, **options))


def binary(names, a, b, **options):
    for name in names.split():
        CASES.append(Case(name, a, b, **options))
        CASES.append(Case(name, EDGES[:, None], EDGES, bits_only=True, **options))


def each(names, *args, **options):
    CASES.extend(Case(name, *args, **options) for name in names.split())


unary("exp exp2 expm1 special_expm1 sigmoid special_expit tanh erf special_erf special_ndtr", X)
unary("sin cos sinc atan arctan sinh cosh asinh deg2rad rad2deg square neg negative positive", X)
unary("log log2 log10 log1p special_log1p sqrt rsqrt reciprocal special_entr", POSITIVE)
unary("tan asin arcsin acos arccos atanh", UNIT)
unary("acosh", POSITIVE + 1)
unary("logit special_logit", UNIT.abs() + 0.01)
unary("logit", UNIT, 0.1)
unary("abs absolute sign sgn floor ceil trunc round frac signbit", TIED)
each("round.decimals", X, decimals=2)
each("round.decimals", X * 100, decimals=-1)
each("exp.default reciprocal.default abs.default sign.default floor.default", DIVISORS)
each("exp.default tanh.default gelu.default relu.default silu.default", noise(0, 3))
each("exp.default tanh.default gelu.default relu.default silu.default", noise())
each("exp_.default sigmoid_.default tanh_.default neg_.default abs_.default floor_.default", X)
each("isfinite.default isinf.default isnan.default isneginf.default isposinf.default", ODD)
each("nan_to_num.default", ODD.clamp(-9, 9) / ODD.abs().clamp(max=9).floor(), 2.0, 3.0, -4.0)
each("nan_to_num.default", ODD, bits_only=True)

unary("relu relu_ relu6 hardtanh hardtanh_ hardshrink softshrink leaky_relu leaky_relu_", X * 2)
unary("relu hardtanh hardshrink softshrink leaky_relu", TIED)
unary("gelu silu silu_ mish elu selu celu softplus log_sigmoid hardsigmoid hardswish rrelu", X)
unary("gelu", X, approximate="tanh")
unary("elu", X, 0.5, 2.0, 1.5)
unary("celu", X, 0.5)
unary("softplus", X, 2.0, 3.0)
unary("threshold", TIED, 0.5, -2.0)
each("glu.default", noise(3, 8, scale=4))
each("glu.default", awkward(4, 5), 0, bits_only=True)
each("prelu.default", noise(3, 7, 5), ROW)
each("prelu.default", ROW, noise(1))
each("hardtanh.default", WHOLE, -3, 9)

for exponent in (-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 3.0, 5, 9, 1.7, -0.3):
    unary("pow.Tensor_Scalar", POSITIVE, exponent)
each("pow.Tensor_Scalar pow_.Scalar", X, 11)
each("pow.Tensor_Scalar", WHOLE, 3)
each("pow.Tensor_Scalar", WHOLE.abs(), 1.5)
each("pow.Scalar", 10_000.0, UNIT)
each("pow.Scalar", 2, DIVISORS)
each("pow.Tensor_Tensor", WHOLE, DIVISORS.abs() + 60, bits_only=True)
binary("pow.Tensor_Tensor", POSITIVE, ROW)

binary("atan2.default arctan2.default hypot.default logaddexp.default logaddexp2.default", X, ROW)
binary("xlogy.Tensor special_xlogy.default special_xlog1py.default", TIED, ROW.abs())
each("xlogy.Scalar_Self", 2.0, POSITIVE)
binary("maximum.default minimum.default fmax.default fmin.default", TIED, TIED[0])
binary("copysign.Tensor", X, ROW)
binary("heaviside.default", frozen(TIED.clone()), frozen(ROW.clone()))
binary("remainder.Tensor fmod.Tensor", X * 9, ROW)
binary("floor_divide.default", frozen(X * 9), frozen(ROW.clone()))
each("remainder.Scalar fmod.Scalar", X, -1.5)
each("remainder.Tensor fmod.Tensor floor_divide.default", WHOLE, DIVISORS)
each("remainder.Scalar_Tensor", 17, DIVISORS)
each("remainder.Scalar fmod.Scalar floor_divide.Scalar", LEAST, -1, bits_only=True)
for mode in ("floor", "trunc", None):
    binary("div.Tensor_mode divide.Tensor_mode", X * 9, ROW, rounding_mode=mode)
    each("div.Scalar_mode", WHOLE, 7, rounding_mode=mode)

binary("subtract.Tensor multiply.Tensor divide.Tensor true_divide.Tensor rsub.Tensor", X, ROW)
binary("add.Tensor sub.Tensor rsub.Tensor", X, ROW, alpha=0.3)
each("add_.Tensor sub_.Tensor subtract_.Tensor mul_.Tensor multiply_.Tensor div_.Tensor", X, ROW)
each("add_.Tensor mul_.Tensor add.Tensor div.Tensor", X, ROW.double())
each("add.Tensor mul.Tensor div.Tensor", X, noise().double())
each("add.Tensor mul.Tensor div.Tensor", WHOLE, ROW)
each("add.Tensor mul.Tensor div.Tensor", WHOLE.to(torch.int8), DIVISORS.to(torch.uint8))
each("add.Scalar rsub.Scalar", X, 2, 0.5)
each("rsub.Scalar mul.Scalar div.Scalar", WHOLE, 3.0)
for number in (1e39, -1e-46, 0.0, -0.0, 2**40 + 1, math.nan):
    each("add.Tensor mul.Tensor div.Tensor lt.Scalar clamp.default", ODD, number, bits_only=True)
each("addcmul.default addcdiv.default", X, Y, ROW, value=0.3)
each("lerp.Scalar", X, ROW, 0.7)
each("lerp.Tensor", X, ROW, UNIT)
each("addcmul.default lerp.Tensor", ODD, ODD.flip(0), ODD.roll(5), bits_only=True)

each("where.self", MASK, ROW, noise(5, 1))
each("where.self", MASK[0], X, DIVISORS)
each("where.ScalarOther", MASK, ROW, -math.inf)
each("where.ScalarSelf", MASK, 2, ROW)
each("where.Scalar", MASK, 1, 0.5)
each("masked_fill.Scalar masked_fill_.Scalar", X, MASK[0], -math.inf)
each("masked_fill.Scalar", ROW, MASK, 2)
each("masked_fill.Tensor masked_fill_.Tensor", X, MASK, noise())
each("masked_fill.Scalar", WHOLE, MASK, math.nan, bits_only=True)
unary("clamp clip clamp_", X, -1.0, 2)
unary("clamp clamp_min clamp_max", X, 0)
unary("clamp", X, 1.0, -1.0)
each("clamp.default", WHOLE, None, 3)
each("clamp.default", WHOLE, 0.5)
each("clamp.Tensor", X, ROW - 1, Y)
binary("clamp_min.Tensor clamp_max.Tensor", X, ROW)

for name in RELATIONS.split():
    each(f"{name}.Tensor", EDGES[:, None], EDGES)
    each(f"{name}.Scalar", WHOLE, 3)
each("lt_.Scalar", frozen(X.clone()), 0.5)
each("lt.Scalar eq.Scalar", WHOLE.to(torch.uint8), 300, bits_only=True)
each("isclose.default", EDGES[:, None], EDGES, 0.6, 1e-3, True)
each("isin.Tensor_Tensor", WHOLE, DIVISORS)
each("isin.Tensor_Tensor", EDGES, ODD[2:], invert=True)
each("isin.Tensor_Scalar", WHOLE, 3)
each("logical_and.default logical_or.default logical_xor.default", EDGES[:, None], EDGES)
each("logical_not.default bitwise_not.default", MASK)
each("bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", WHOLE, DIVISORS)
each("__and__.Tensor __or__.Tensor __xor__.Tensor", MASK, MASK[0])
each("__iand__.Tensor __ior__.Tensor __ixor__.Tensor", WHOLE, MASK)
each("bitwise_and.Scalar_Tensor bitwise_left_shift.Scalar_Tensor", 5, DIVISORS)
each("__lshift__.Scalar __rshift__.Scalar", WHOLE, 3)
each("bitwise_left_shift.Tensor bitwise_right_shift.Tensor", WHOLE.int(), WHOLE.flip(0).int())
