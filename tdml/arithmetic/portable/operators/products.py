"""Matrix products."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import products
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.operators.basic import add, broadcast, mul
from tdml.arithmetic.portable.operators.reductions import total
from tdml.arithmetic.portable.table import implements

_WIDE = 8192
"""With more columns than this, a product may be a language model's logits."""


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None, bits: int) -> Tensor:
        wanted = ctx.needs_input_grad
        ctx.save_for_backward(left if wanted[1] else None, right if wanted[0] else None)
        ctx.bits, ctx.transposed = bits, (left.stride(-1) > 1, right.stride(-1) > 1)
        return products.matmul(left, right, bias, bits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _left_gradient(gradient, right, ctx.transposed[0], ctx.bits) if wanted[0] else None,
            _laid_out(left.mT, gradient, ctx.transposed[1], ctx.bits) if wanted[1] else None,
            tree_sum(gradient, 0)[0] if wanted[2] else None,
            None,
        )


def _left_gradient(gradient: Tensor, right: Tensor, transposed: bool, bits: int) -> Tensor:
    result = _laid_out(gradient, right.mT, transposed, bits)
    if gradient.shape[-1] <= _WIDE:
        return result
    # Most of a vocabulary's probabilities round to zero. They have one sign, so the errors add up.
    return result.add_(_laid_out(products.remainder(gradient, bits), right.mT, transposed, bits))


def _laid_out(left: Tensor, right: Tensor, transposed: bool, bits: int) -> Tensor:
    """The same bits either way. A gradient that is laid out like its weight need not be copied."""
    if transposed:
        return products.matmul(right.mT, left.mT, None, bits).mT
    return products.matmul(left, right, None, bits)


def product(left: Tensor, right: Tensor, bits: int, bias: Tensor | None = None) -> Tensor:
    """Of two matrices, or of two stacks of one shape, plus a `bias` that broadcasts to it."""
    require_float32(left, right, bias)
    if right.ndim < 2 or left.shape[:-2] + left.shape[-1:] != right.shape[:-1] or left.ndim < 2:
        raise _mismatch(left, right)
    if bias is None or (left.ndim == 2 and bias.shape == right.shape[1:]):
        return _Product.of(left, right, bias, bits)
    return _plus(_Product.of(left, right, None, bits), bias)


def _mismatch(left: Tensor, right: Tensor) -> ValueError:
    return ValueError(f"It cannot multiply shapes {tuple(left.shape)} and {tuple(right.shape)}.")


def _require_dimensions(left: Tensor, right: Tensor, *counts: int) -> None:
    if (left.ndim, right.ndim) != counts:
        raise _mismatch(left, right)


def _plus(result: Tensor, addend: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    require_float32(addend)
    if beta == 0:  # which hides even a NaN
        addend = addend.masked_fill(torch.ones_like(addend, dtype=torch.bool), 0)
    elif beta != 1:
        addend = mul(addend, beta)
    return (result if alpha == 1 else mul(result, alpha)) + broadcast(addend, result.shape)


@implements("mm.default")
def mm(left: Tensor, mat2: Tensor, *, bits: int) -> Tensor:
    _require_dimensions(left, mat2, 2, 2)
    return product(left, mat2, bits)


@implements("bmm.default")
def bmm(left: Tensor, mat2: Tensor, *, bits: int) -> Tensor:
    _require_dimensions(left, mat2, 3, 3)
    return product(left, mat2, bits)


@implements("mv")
def mv(matrix: Tensor, vec: Tensor, *, bits: int) -> Tensor:
    _require_dimensions(matrix, vec, 2, 1)
    return product(matrix, vec[:, None], bits).squeeze(1)


@implements("dot vdot")
def dot(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim != 1 or left.shape != right.shape:
        raise _mismatch(left, right)
    terms = mul(left, right)
    return total(terms, dtype=terms.dtype)


@implements("linalg_vecdot")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return total(mul(x, y), dim)


@implements("outer")
def outer(left: Tensor, vec2: Tensor) -> Tensor:
    _require_dimensions(left, vec2, 1, 1)
    return mul(left[:, None], vec2)


@implements("kron")
def kron(left: Tensor, other: Tensor) -> Tensor:
    count = max(left.ndim, other.ndim)
    blocks, within = ((1,) * (count - each.ndim) + each.shape for each in (left, other))
    spread = mul(
        left.reshape([n for size in blocks for n in (size, 1)]),
        other.reshape([n for size in within for n in (1, size)]),
    )
    return spread.reshape([a * b for a, b in zip(blocks, within, strict=True)])


def _by_matrix(x: Tensor, matrix: Tensor, bits: int, bias: Tensor | None = None) -> Tensor:
    """Every row of `x` is a row of one product, so the matrix's gradient is one product too."""
    if x.ndim == 2:
        return product(x, matrix, bits, bias)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return product(rows, matrix, bits, bias).view(*x.shape[:-1], matrix.shape[1])


@implements("matmul linalg_matmul")
def matmul(left: Tensor, other: Tensor, *, bits: int) -> Tensor:
    if not left.ndim or not other.ndim:
        raise _mismatch(left, other)
    if other.ndim == 1:
        if left.ndim == 1:
            return dot(left, other)
        return _by_matrix(left, other[:, None], bits).squeeze(-1)
    if other.ndim == 2:
        return _by_matrix(left, other, bits)
    if left.ndim == 1:
        return matmul(other.mT, left, bits=bits)
    if left.ndim == 2:
        return _by_matrix(other.mT, left.T, bits).mT.contiguous()
    if left.shape[:-2] != other.shape[:-2]:
        corners = (each.detach()[..., :0, :0] for each in (left, other))
        stack = torch.broadcast_tensors(*corners)[0].shape[:-2]
        left, other = (broadcast(each, stack + each.shape[-2:]) for each in (left, other))
    return product(left, other, bits)


@implements("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, bits: int) -> Tensor:
    if not x.ndim or weight.ndim not in (1, 2):
        raise _mismatch(x, weight)
    if weight.ndim == 2 and (bias is None or bias.ndim == 1):
        return _by_matrix(x, weight.t(), bits, bias)
    result = matmul(x, weight.t(), bits=bits)
    return result if bias is None else _plus(result, bias)


@implements("bilinear")
def bilinear(
    input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None, *, bits: int
) -> Tensor:
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:-1] != input1.shape[-1:]:
        raise ValueError("Its inputs and its weight do not fit each other.")
    halves = linear(input2, weight.flatten(0, 1), bits=bits).unflatten(-1, weight.shape[:2])
    result = total(mul(halves, input1.unsqueeze(-2)), -1)
    return result if bias is None else add(result, bias)


@implements("addmm.default")
def addmm(
    addend: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1, bits: int
) -> Tensor:
    _require_dimensions(mat1, mat2, 2, 2)
    if beta == alpha == 1:
        return product(mat1, mat2, bits, addend)
    return _plus(product(mat1, mat2, bits), addend, beta, alpha)


@implements("addmv")
def addmv(
    addend: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1, bits: int
) -> Tensor:
    return _plus(mv(mat, vec, bits=bits), addend, beta, alpha)


@implements("baddbmm.default")
def baddbmm(
    addend: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, bits: int
) -> Tensor:
    return _plus(bmm(batch1, batch2, bits=bits), addend, beta, alpha)


@implements("addbmm")
def addbmm(
    addend: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, bits: int
) -> Tensor:
    if batch1.ndim != 3 or batch1.shape[::2] != batch2.shape[:-1]:
        raise _mismatch(batch1, batch2)
    joined = product(batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), bits)
    return _plus(joined, addend, beta, alpha)


@implements("grouped_mm")
def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor, *, bits: int) -> Tensor:
    """Each run of rows times its own matrix. Rows after the last of `ends` give zeros."""
    if (rows.ndim, matrices.ndim) != (2, 3) or ends.shape != matrices.shape[:1]:
        raise ValueError("It takes rows, a stack of matrices, and where each one's rows end.")
    stops = [len(rows)] * len(ends) if ends.is_meta else ends.tolist()
    *groups, rest = rows.split([stop - start for start, stop in pairwise([0, *stops, len(rows)])])
    results = [product(a, b, bits) for a, b in zip(groups, matrices.unbind(), strict=True)]
    return torch.cat([*results, rows.new_zeros(len(rest), matrices.shape[2])])
