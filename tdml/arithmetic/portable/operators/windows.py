"""What convolution, pooling, padding and resampling share: their axes, and tables of terms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tdml.arithmetic.portable.definition.windows import Axis, Terms, beside, sum_terms
from tdml.arithmetic.portable.operators.base import Function

Sizes = int | Sequence[int]


def per_axis(name: str, sizes: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    given = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    if len(given) not in (1, rank) or min(given) < least or max(given) >= 2**31:
        raise ValueError(f"Its {name} is {sizes}, and must be {rank} sizes of at least {least}.")
    return given * (rank // len(given))


def batched(x: Tensor, rank: int) -> Tensor:
    """As (sample, channel, *place), with `rank` axes of places."""
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank - 1 :]:
        raise ValueError(
            f"Its input has the shape {tuple(x.shape)}, and must have channels and {rank} more "
            "dimensions, none of them empty, after any for the batch."
        )
    return x if x.ndim == rank + 2 else x[None]


def sliding_axes(
    sizes: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool = False,
) -> tuple[Axis, ...]:
    """With `ceil_mode`, a last window may overhang, unless it would start in the padding."""
    rank, axes = len(sizes), []
    for size, taps, step, pad, spacing in zip(
        sizes,
        per_axis("kernel size", kernel_size, rank),
        per_axis("stride", stride, rank),
        per_axis("padding", padding, rank, least=0),
        per_axis("dilation", dilation, rank),
        strict=True,
    ):
        span = (taps - 1) * spacing + 1
        windows = (size + 2 * pad - span + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (windows - 1) * step >= size + pad:
            windows -= 1
        if windows < 1:
            raise ValueError(f"A window of {span} does not fit in {size + 2 * pad} padded values.")
        axes.append(Axis(size, windows, taps, step, pad, spacing))
    return tuple(axes)


class _Terms(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, terms: Terms, copies: bool) -> Tensor:
        ctx.dim, ctx.terms = dim, terms
        return x.index_select(dim, beside(x, terms.sources)) if copies else sum_terms(x, dim, terms)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return sum_terms(gradient, ctx.dim, ctx.terms.transposed), None, None, None


def through(x: Tensor, tables: Sequence[Terms], copies: bool = False) -> Tensor:
    """A table for each of the last dimensions, applied from the last back.

    With `copies`, each output has one term and no weight, and is that term as it is.
    """
    first = x.ndim - len(tables)
    channels_last = first == 2 and x.stride(1) == 1
    if channels_last:
        x, first = x.movedim(1, -1), 1
    for dim, terms in reversed(list(enumerate(tables, first))):
        x = _Terms.of(x, dim, terms, copies)
    return x.movedim(-1, 1) if channels_last else x
