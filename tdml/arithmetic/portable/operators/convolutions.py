"""Convolutions in one to three dimensions, and their transposes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tdml.arithmetic.portable.definition.convolutions import (
    Geometry,
    convolve,
    convolve_transposed,
    weight_gradient,
)
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.definition.windows import Axis
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.operators.windows import Sizes, batched, per_axis, sliding_axes
from tdml.arithmetic.portable.table import implements


class _Convolution(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        transposed: bool,
        bits: int,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = geometry, transposed, bits
        run = convolve_transposed if transposed else convolve
        return run(x, weight, bias, geometry, bits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        geometry, transposed, bits = ctx.settings
        back = convolve if transposed else convolve_transposed
        image, map_ = (gradient, x) if transposed else (x, gradient)
        return (
            back(gradient, weight, None, geometry, bits) if wanted[0] else None,
            weight_gradient(image, map_, geometry, bits) if wanted[1] else None,
            tree_sum(gradient.movedim(1, -1).flatten(0, -2), 0)[0] if wanted[2] else None,
            *[None] * 3,
        )


def _conv(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    bits: int,
) -> Tensor:
    _check_weight(weight, rank, groups)
    sizes, taps = batched(x, rank).shape[2:], weight.shape[2:]
    if padding == "same":
        if set(per_axis("stride", stride, rank)) != {1}:
            raise ValueError('padding="same" needs a stride of 1.')
        spacings = per_axis("dilation", dilation, rank)
        axes = tuple(
            Axis(size, size, count, 1, (count - 1) * spacing // 2, spacing)
            for size, count, spacing in zip(sizes, taps, spacings, strict=True)
        )
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(f'Its padding is {padding!r}, and must be "same", "valid" or sizes.')
    else:
        pads = 0 if isinstance(padding, str) else padding
        axes = sliding_axes(sizes, taps, stride, pads, dilation)
    geometry = Geometry(axes, weight.shape[1] * groups, len(weight), groups)
    return _run(x, weight, bias, geometry, False, bits)


def _conv_transpose(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    bits: int,
) -> Tensor:
    _check_weight(weight, rank, groups)
    axes = []
    for windows, taps, step, pad, spacing, extra in zip(
        batched(x, rank).shape[2:],
        weight.shape[2:],
        per_axis("stride", stride, rank),
        per_axis("padding", padding, rank, least=0),
        per_axis("dilation", dilation, rank),
        per_axis("output padding", output_padding, rank, least=0),
        strict=True,
    ):
        axis = Axis(0, windows, taps, step, pad, spacing)
        if extra >= max(step, spacing):
            raise ValueError("Its output padding must be less than its stride or its dilation.")
        if (size := axis.extent - 2 * pad + extra) < 1:
            raise ValueError(f"A padding of {pad} leaves nothing of {axis.extent + extra} values.")
        axes.append(axis._replace(size=size))
    geometry = Geometry(tuple(axes), weight.shape[1] * groups, len(weight), groups)
    return _run(x, weight, bias, geometry, True, bits)


for _rank in (1, 2, 3):
    implements(f"conv{_rank}d")(partial(_conv, _rank))
    implements(f"conv_transpose{_rank}d")(partial(_conv_transpose, _rank))


@implements("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *,
    bits: int,
) -> Tensor:
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"Its input has {x.ndim} dimensions, and must have three to five.")
    run: Callable[..., Tensor] = (
        partial(_conv_transpose, output_padding=output_padding) if transposed else _conv
    )
    rank = x.ndim - 2
    return run(rank, x, weight, bias, stride, padding, dilation=dilation, groups=groups, bits=bits)


def _check_weight(weight: Tensor, rank: int, groups: int) -> None:
    if weight.ndim != rank + 2 or not weight.numel() or groups < 1 or len(weight) % groups:
        raise ValueError(
            f"Weights of shape {tuple(weight.shape)} are not those of a convolution in "
            f"{rank} dimensions and {groups} groups."
        )


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, transposed: bool, bits: int
) -> Tensor:
    require_float32(x, weight, bias)
    batch = batched(x, len(geometry.axes))
    inputs, outputs = geometry.channels, geometry.filters
    if transposed:
        inputs, outputs = outputs, inputs
    if batch.shape[1] != inputs:
        raise ValueError(f"Its input has {batch.shape[1]} channels, and its weights take {inputs}.")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"A bias of shape {tuple(bias.shape)} does not fit {outputs} channels.")
    result = _Convolution.of(batch, weight, bias, geometry, transposed, bits)
    return result if batch is x else result[0]
