"""Elementary functions, activations and their gradients, each in one pass.

Each has a loop of its own, since numba cannot cache a loop that takes a function.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused import scalar
from tdml.arithmetic.portable.backends.fused.scalar import F32, HALF, ONE, TWO
from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    are_float32,
    array,
    compiled,
    in_parallel,
    inlined,
)
from tdml.arithmetic.portable.definition import activations, functions
from tdml.arithmetic.portable.kernel import Kernel

_ROOT_HALF, _NORMAL_PEAK = F32(activations.ROOT_HALF), F32(activations.NORMAL_PEAK)
_LINEAR, _CUBIC = F32(activations.GELU_LINEAR), F32(activations.GELU_CUBIC)
_CUBIC_SLOPE = F32(activations.GELU_CUBIC_SLOPE)


def _backend_of(kernel: Kernel[..., Tensor]) -> Callable[[Callable[..., None]], None]:
    """For a loop that takes the kernel's arguments, and then the result, as flat arrays."""

    def register(function: Callable[..., None]) -> None:
        loop = compiled(function)

        def part(arrays: list[Array], start: int, stop: int) -> None:
            loop(*[each[start:stop] for each in arrays])

        @kernel.backend("fused")
        def run(*tensors: Tensor) -> Any:
            x = tensors[-1]
            if not are_float32(*tensors) or any(each.shape != x.shape for each in tensors):
                return NotImplemented
            result = torch.empty_like(x)
            views: list[Tensor] = [*tensors, result]
            if not result.is_contiguous():  # such as channels last, which then needs no copy
                order = sorted(range(x.ndim), key=result.stride, reverse=True)
                views = [each.permute(order) for each in views]
            count = x.numel()
            in_parallel(part, count, count, [array(each, count) for each in views])
            return result

    return register


@_backend_of(functions.sqrt)
def _sqrt(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = np.sqrt(x[i])


@_backend_of(functions.exp)
def _exp(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = scalar.exp(x[i])


@_backend_of(functions.log)
def _log(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = scalar.log(x[i])


@_backend_of(functions.erf)
def _erf(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = scalar.erf(x[i])


@_backend_of(functions.sigmoid)
def _sigmoid(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = scalar.sigmoid(x[i])


@_backend_of(activations.sigmoid_backward)
def _sigmoid_backward(g: Array, y: Array, out: Array) -> None:
    for i in range(len(y)):
        out[i] = (ONE - y[i]) * y[i] * g[i]


@_backend_of(functions.tanh)
def _tanh(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = scalar.tanh(x[i])


@_backend_of(activations.tanh_backward)
def _tanh_backward(g: Array, y: Array, out: Array) -> None:
    for i in range(len(y)):
        out[i] = (ONE - y[i] * y[i]) * g[i]


@_backend_of(activations.silu)
def _silu(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = scalar.sigmoid(x[i]) * x[i]


@_backend_of(activations.silu_backward)
def _silu_backward(g: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        s = scalar.sigmoid(x[i])
        out[i] = ((ONE - s) * x[i] + ONE) * s * g[i]


@_backend_of(activations.gelu)
def _gelu(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = (scalar.erf(x[i] * _ROOT_HALF) + ONE) * (x[i] * HALF)


@_backend_of(activations.gelu_backward)
def _gelu_backward(g: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        slope = scalar.exp(x[i] * x[i] * -HALF) * x[i] * _NORMAL_PEAK
        out[i] = ((scalar.erf(x[i] * _ROOT_HALF) + ONE) * HALF + slope) * g[i]


@inlined
def _gate(x: F32) -> F32:
    return F32(scalar.sigmoid((x * x * _CUBIC + _LINEAR) * x))


@_backend_of(activations.tanh_gelu)
def _tanh_gelu(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = _gate(x[i]) * x[i]


@_backend_of(activations.tanh_gelu_backward)
def _tanh_gelu_backward(g: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        s, slope = _gate(x[i]), (x[i] * x[i] * _CUBIC_SLOPE + _LINEAR) * x[i]
        out[i] = ((ONE - s) * slope + ONE) * s * g[i]


@_backend_of(activations.square_backward)
def _square_backward(g: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = x[i] * TWO * g[i]


@_backend_of(activations.cube)
def _cube(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = x[i] * x[i] * x[i]


@_backend_of(activations.cube_backward)
def _cube_backward(g: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = x[i] * x[i] * F32(3) * g[i]
