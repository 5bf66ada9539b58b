"""Draws from distributions. Floats are drawn as float32, whatever dtype they are then given."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import functions, random, wide_functions
from tdml.arithmetic.portable.operators.base import as_float32
from tdml.arithmetic.portable.operators.basic import Operand, add, mul
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.operators.factories import Device, Dtype
from tdml.arithmetic.portable.operators.selecting import stepwise
from tdml.arithmetic.portable.random_stream import next_key
from tdml.arithmetic.portable.table import implements

_EXACT_BITS = {torch.bool: 1, torch.float32: 24, torch.float64: 53}


def _words(shape: Sequence[int], device: Device) -> Tensor:
    return random.words(shape, next_key(), device)


def _word_pairs(shape: Sequence[int], device: Device) -> tuple[Tensor, Tensor]:
    first, second = _words([2, *shape], device)
    return first, second


def _as_float(values: Tensor, dtype: Dtype) -> Tensor:
    if dtype and not dtype.is_floating_point:
        raise ValueError(f"It draws floats, and is asked for {dtype}.")
    return values.to(dtype or torch.float32)


def _require(holds: bool | Tensor, what: str) -> None:
    if not (holds.is_meta or bool(holds.all()) if isinstance(holds, Tensor) else holds):
        raise ValueError(f"It cannot draw unless {what}.")


@implements("rand")
def rand(size: Sequence[int], *, dtype: Dtype = None, device: Device = None, **_: Any) -> Tensor:
    return _as_float(random.unit(_words(size, device)), dtype)


@implements("rand_like")
def rand_like(x: Tensor, *, dtype: Dtype = None, **_: Any) -> Tensor:
    return rand(x.shape, dtype=dtype or x.dtype, device=x.device)


@implements("uniform")
def uniform(x: Tensor, low: float = 0.0, to: float = 1.0) -> Tensor:
    _require(low <= to and math.isfinite(to - low), "its bounds are finite and in order")
    values = add(mul(rand_like(x), float(to - low)), float(low))
    return values.masked_fill_(values >= float(to), float(low))  # where rounding reached the top


@implements("randn")
def randn(size: Sequence[int], *, dtype: Dtype = None, device: Device = None, **_: Any) -> Tensor:
    return _as_float(random.normal(*_word_pairs(size, device)), dtype)


@implements("randn_like")
def randn_like(x: Tensor, *, dtype: Dtype = None, **_: Any) -> Tensor:
    return randn(x.shape, dtype=dtype or x.dtype, device=x.device)


def _shifted(standard: Tensor, mean: Operand, std: Operand) -> Tensor:
    _require(std >= 0, "its standard deviation is at least 0")
    return add(mul(standard, std), mean)


@implements("normal.float_float")
def normal_of_size(mean: float, std: float, size: Sequence[int], **options: Any) -> Tensor:
    return _shifted(randn(size, **options), mean, std)


@implements("normal")
def normal(mean: Operand, std: Operand = 1.0) -> Tensor:
    given = [x for x in (mean, std) if isinstance(x, Tensor)]
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    return stepwise(_shifted(randn_like(torch.broadcast_tensors(*given)[0]), mean, std), *given)


@implements("normal_")
def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return x.copy_(_shifted(randn_like(x), mean, std))


@implements("log_normal")
def log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return _as_float(functions.exp(_shifted(randn(x.shape, device=x.device), mean, std)), x.dtype)


def _exponential(x: Tensor) -> Tensor:
    """Of rate 1, in float64. It is never zero."""
    logarithms = wide_functions.wide_log2(random.open_unit(_words(x.shape, x.device)))
    return logarithms.mul_(-wide_functions.LN2)


@implements("exponential")
def exponential(x: Tensor, lambd: float = 1.0) -> Tensor:
    _require(lambd > 0, "its rate is positive")
    return _as_float(_exponential(x).mul_(1 / lambd).float(), x.dtype)


@implements("geometric")
def geometric(x: Tensor, p: float) -> Tensor:
    _require(0 < p < 1, "its probability is above 0 and below 1")
    rate = functions.log1p(x.new_full((), -p, dtype=torch.float32)).double().neg_()
    return cast((_exponential(x) / rate).ceil_(), x.dtype)


@implements("cauchy")
def cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    turns = random.open_unit(_words(x.shape, x.device))
    slopes = (functions.sin_pi(turns - 0.5) / functions.sin_pi(turns)).float()
    return _as_float(_shifted(slopes, median, sigma), x.dtype)


def _trials(x: Tensor, p: Operand) -> Tensor:
    _require((p >= 0) & (p <= 1), "its probabilities are between 0 and 1")
    if not isinstance(p, Tensor):
        return random.chosen(x.shape, p, next_key(), x.device).to(x.dtype)
    drawn = random.open_unit(_words(x.shape, x.device))
    return (drawn < p.detach().double().expand(x.shape)).to(x.dtype)


@implements("bernoulli")
def bernoulli(x: Tensor, p: Operand | None = None) -> Tensor:
    return stepwise(_trials(x, x if p is None else p), x)


@implements("bernoulli_")
def bernoulli_(x: Tensor, p: Operand = 0.5) -> Tensor:
    return x.copy_(_trials(x, p))


@implements("randint.low randint.low_generator")
def randint(
    low: int,
    high: int,
    size: Sequence[int],
    *,
    dtype: Dtype = None,
    device: Device = None,
    **_: Any,
) -> Tensor:
    _require(0 < high - low <= 2**63, "its range holds between 1 and 2**63 numbers")
    drawn = random.long_words(*_word_pairs(size, device)).bitwise_and_(2**63 - 1)
    if high - low < 2**63:
        drawn = drawn % (high - low)
    return drawn.add_(low).to(dtype or torch.int64)


@implements("randint")
def randint_below(high: int, size: Sequence[int], **options: Any) -> Tensor:
    return randint(0, high, size, **options)


@implements("randint_like.low_dtype randint_like.low_generator_dtype")
def randint_like(x: Tensor, low: int, high: int, *, dtype: Dtype = None, **_: Any) -> Tensor:
    return randint(low, high, x.shape, dtype=dtype or x.dtype, device=x.device)


@implements("randint_like.default randint_like.generator")
def randint_like_below(x: Tensor, high: int, **options: Any) -> Tensor:
    return randint_like(x, 0, high, **options)


@implements("random.from random.default")
def random_from(x: Tensor, low: int = 0, to: int | None = None) -> Tensor:
    """With no upper bound, it goes as far as the dtype holds every whole number."""
    if to is None:
        bits = _EXACT_BITS.get(x.dtype)
        to = 2**bits if bits else torch.iinfo(x.dtype).max + 1
    return randint_like(x, low, to)


@implements("random.to")
def random_below(x: Tensor, to: int) -> Tensor:
    return randint_like(x, 0, to)


@implements("randperm")
def randperm(n: int, *, dtype: Dtype = None, device: Device = None, **_: Any) -> Tensor:
    order = random.long_words(*_word_pairs([n], device)).sort(stable=True).indices
    return order.to(dtype or torch.int64)


@implements("multinomial")
def multinomial(x: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    weights = as_float32(x.detach()).double()
    _require(x.ndim in (1, 2) and x.shape[-1] > 0, "it has one or two dimensions of weights")
    _require((weights >= 0) & (weights < math.inf), "its weights are finite and not negative")
    _require((weights > 0).any(-1), "each row has a positive weight")
    _require(num_samples > 0, "it is asked for at least one sample")
    if not replacement:
        _require(num_samples <= x.shape[-1], "it has as many weights as samples")
        times = _exponential(x) / weights.abs()
        return times.sort(stable=True).indices[..., :num_samples].contiguous()
    # As whole numbers, the weights add up to the same bounds in any order.
    shares = weights.abs() / weights.abs().amax(-1, keepdim=True)
    bounds = shares.mul_(float(2 ** (52 - x.shape[-1].bit_length()))).long().cumsum(-1)
    drawn = randint(0, 2**63, [*x.shape[:-1], num_samples], device=x.device) % bounds[..., -1:]
    return torch.searchsorted(bounds.contiguous(), drawn, right=True)
