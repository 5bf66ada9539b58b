"""Broadcasting, and the four operations. Each rounds once, and none is fused with another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable import in_place
from tdml.arithmetic.portable.definition.sums import sum_to
from tdml.arithmetic.portable.dtypes import as_number, common_dtype, constant
from tdml.arithmetic.portable.operators.base import Function, pointwise
from tdml.arithmetic.portable.table import implements

Operand = Tensor | float


class _Broadcast(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_to(gradient, ctx.shape), None


@implements("expand broadcast_to")
def broadcast(x: Tensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    """PyTorch sums the gradient of a broadcast in an order of its own."""
    view = x.expand(size)
    if view.numel() == x.numel():
        return x.view(view.shape)
    # Even with no gradient now, x may get one later, by being changed in place. A view that a
    # Function made then raises, where PyTorch's own would sum.
    return _Broadcast.of(x, size) if x.is_floating_point() else view


def together(*tensors: Tensor) -> Sequence[Tensor]:
    """Operands, such that PyTorch's own gradient of an elementwise operation sums nothing."""
    if not any(x.requires_grad for x in tensors):
        return tensors
    shape = _common_shape([x.shape for x in tensors])
    return [_Broadcast.of(x, shape) if x.requires_grad and x.shape != shape else x for x in tensors]


def _common_shape(shapes: list[torch.Size]) -> tuple[int, ...]:
    """If they do not fit each other, the operation says so."""
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(sizes) - len(shape)):
            if size != 1:
                sizes[dim] = size
    return tuple(sizes)


def promoted(*operands: Operand, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Tensors of one dtype. At least one of them must be a tensor already."""
    dtype = dtype or common_dtype(*operands)
    device = next(x.device for x in operands if isinstance(x, Tensor))
    return [x.to(dtype) if isinstance(x, Tensor) else constant(x, dtype, device) for x in operands]


def as_floats(*operands: Operand) -> Sequence[Tensor]:
    """`promoted` and `together`, with whole numbers as float32."""
    ready = [x for x in operands if isinstance(x, Tensor) and x.dtype is torch.float32]
    if len(ready) < len(operands):
        ready = promoted(*operands, dtype=common_dtype(*operands, 0.0))
    return together(*ready)


def aligned(a: Operand, b: Operand) -> tuple[Tensor, Operand]:
    """`promoted` and `together`, except that a second operand that is a number stays one."""
    if isinstance(a, Tensor):
        if not isinstance(b, Tensor):
            if type(b) is float and a.dtype is torch.float32:
                return a, b
            dtype = common_dtype(a, b)
            return a.to(dtype), as_number(b, dtype)
        if a.dtype is b.dtype is torch.float32:
            if a.shape != b.shape:
                a, b = together(a, b)
            return a, b
    a, b = together(*promoted(a, b))
    return a, b


def _scaled(a: Operand, b: Operand, alpha: float) -> Operand:
    """Some machines would fuse this product with the sum."""
    if alpha == 1:
        return b
    return mul(b.to(common_dtype(a, b)), alpha) if isinstance(b, Tensor) else b * alpha


@implements("add")
def add(a: Operand, other: Operand, alpha: float = 1) -> Tensor:
    return torch.add(*aligned(a, _scaled(a, other, alpha)))


@implements("sub subtract")
def sub(a: Operand, other: Operand, alpha: float = 1) -> Tensor:
    return torch.sub(*aligned(a, _scaled(a, other, alpha)))


@implements("rsub")
def rsub(a: Tensor, other: Operand, alpha: float = 1) -> Tensor:
    return sub(other, a, alpha)


@implements("mul multiply")
def mul(a: Operand, other: Operand) -> Tensor:
    return torch.mul(*aligned(a, other))


@implements("add_")
def add_(a: Tensor, other: Operand, alpha: float = 1) -> Tensor:
    return _update(Tensor.add_, add, a, _scaled(a, other, alpha))


@implements("sub_ subtract_")
def sub_(a: Tensor, other: Operand, alpha: float = 1) -> Tensor:
    return _update(Tensor.sub_, sub, a, _scaled(a, other, alpha))


@implements("mul_ multiply_")
def mul_(a: Tensor, other: Operand) -> Tensor:
    return _update(Tensor.mul_, mul, a, other)


def _update(
    direct: Callable[..., Tensor], pure: Callable[..., Tensor], target: Tensor, other: Operand
) -> Tensor:
    same, operand = aligned(target, other)
    return direct(target, operand) if same is target else in_place.through(pure, target, other)


@implements("neg negative")
def neg(x: Tensor) -> Tensor:
    return -x


@implements("positive")
def positive(x: Tensor) -> Tensor:
    return x


class _Divide(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b)
        return a / b

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        a, b = ctx.saved_tensors  # not the quotient, which a model may go on to change in place
        share = gradient / b
        return share, None if a is None else (a / b).mul_(share).neg_()


@implements("div.Tensor div.Scalar divide.Tensor divide.Scalar true_divide")
def div(a: Operand, other: Operand) -> Tensor:
    """Division by a plain number is multiplication by its reciprocal, as on a GPU."""
    if isinstance(other, Tensor):
        return _Divide.of(*as_floats(a, other))
    return mul(a, inverse(other))


def inverse(number: float) -> float:
    return 1 / number if number else math.copysign(math.inf, number)


@implements("reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    (x,) = as_floats(x)
    return pointwise(x, torch.reciprocal, lambda g, y: (y * y).mul_(g).neg_(), from_result=True)


@implements("addcmul")
def addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    x, tensor1, tensor2 = promoted(x, tensor1, tensor2)
    return add(x, mul(tensor1, tensor2), value)


@implements("addcdiv")
def addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    x, tensor1, tensor2 = promoted(x, tensor1, tensor2)
    return add(x, div(tensor1, tensor2), value)


@implements("lerp")
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """From the nearer of the two, so that weights of 0 and 1 give them exactly."""
    start, end, weight = as_floats(start, end, weight)
    near = weight.abs() < 0.5
    step = mul(sub(end, start), torch.where(near, weight, weight - 1))
    return add(torch.where(near, start, end), step)
