"""Maximum and average pooling, over sliding or adaptive windows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tdml.arithmetic.portable.definition.pooling import MOST_PLACES, max_pool, max_pool_gradient
from tdml.arithmetic.portable.definition.windows import Axis, Terms, adaptive, beside, sliding
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.operators.basic import div
from tdml.arithmetic.portable.operators.reductions import mean
from tdml.arithmetic.portable.operators.windows import (
    Sizes,
    batched,
    per_axis,
    sliding_axes,
    through,
)
from tdml.arithmetic.portable.table import implements


class _MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, windows: Sequence[Terms]) -> tuple[Tensor, Tensor]:
        values, indices = max_pool(x.movedim(1, -1), windows)
        ctx.save_for_backward(indices)
        ctx.set_materialize_grads(False)
        ctx.windows = windows
        return values.movedim(-1, 1), indices.movedim(-1, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        total = max_pool_gradient(gradient.movedim(1, -1), ctx.saved_tensors[0], ctx.windows)
        return total.movedim(-1, 1), None


def _largest(x: Tensor, windows: Sequence[Terms], with_indices: bool) -> Any:
    require_float32(x)
    if math.prod(terms.inputs for terms in windows) > MOST_PLACES:
        raise NotPortableError(f"It pools more than {MOST_PLACES} places. Split the input.")
    if not all(terms.counts.all() for terms in windows):
        raise ValueError("One of its windows holds nothing but padding.")
    batch = batched(x, len(windows))
    values, indices = _MaxPool.of(batch, windows)
    if batch is not x:
        values, indices = values[0], indices[0]
    return (values, indices.long()) if with_indices else values


def _max_pool(
    rank: int,
    with_indices: bool,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Any:
    axes = _axes(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(x, tuple(map(sliding, axes)), with_indices)


def _adaptive_max_pool(rank: int, x: Tensor, output_size: Sizes) -> Any:
    return _largest(x, _adaptive_windows(x, rank, output_size), True)


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    require_float32(x)
    axes = _axes(x, rank, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise ValueError("Its divisor is zero.")
    sums = through(x, [sliding(axis) for axis in axes])
    if divisor_override is not None:
        return div(sums, divisor_override)
    if count_include_pad:
        axes = tuple(axis._replace(size=axis.size + 2 * axis.padding, padding=0) for axis in axes)
    return _divided(sums, [sliding(axis) for axis in axes])


def _adaptive_avg_pool(rank: int, x: Tensor, output_size: Sizes) -> Tensor:
    require_float32(x)
    windows = _adaptive_windows(x, rank, output_size)
    if all(terms.outputs == 1 for terms in windows):
        return mean(x, list(range(-rank, 0)), True)
    return _divided(through(x, windows), windows)


for _rank in (1, 2, 3):
    implements(f"max_pool{_rank}d")(partial(_max_pool, _rank, False))
    implements(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank, True))
    implements(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    implements(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    implements(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))


def _axes(
    x: Tensor,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Axis, ...]:
    stride = stride if isinstance(stride, int) else stride or kernel_size
    sizes = batched(x, rank).shape[2:]
    axes = sliding_axes(sizes, kernel_size, stride, padding, dilation, ceil_mode)
    if any(2 * axis.padding > axis.span for axis in axes):
        raise ValueError(f"Its padding is {padding}, and must be at most half of its window.")
    return axes


def _adaptive_windows(x: Tensor, rank: int, output_size: Sizes) -> tuple[Terms, ...]:
    counts = per_axis("output size", output_size, rank)
    return tuple(map(adaptive, batched(x, rank).shape[2:], counts))


def _divided(sums: Tensor, windows: Sequence[Terms]) -> Tensor:
    counts = beside(sums, windows[0].counts)
    for terms in windows[1:]:
        counts = counts[..., None] * beside(sums, terms.counts)
    return sums * counts.double().reciprocal_().float()
