"""Float32 linear layers that take each of their three products from the fastest library.

PyTorch sends them all to MKL, which on some processors has half the speed of oneDNN.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_chosen: dict[tuple, int] = {}


def _fastest(key: tuple, *ways: Callable[[], Tensor]) -> Tensor:
    if key not in _chosen:
        turns = [[_seconds(way) for way in ways] for _ in range(5)]
        _chosen[key] = int(torch.tensor(turns).amin(0).argmin())
    return ways[_chosen[key]]()


def _seconds(way: Callable[[], Tensor]) -> float:
    start = time.thread_time()
    way()
    return time.thread_time() - start


def _inner_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _by_convolution(gradient: Tensor, x: Tensor, weight: Tensor, which: int) -> Tensor:
    """The gradient of the input (0) or the weight (1), by a channels-last 1x1 convolution."""
    images = (each[None, :, None].permute(0, 3, 1, 2) for each in (gradient, x))
    settings = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [which == 0, which == 1, False]
    found = torch.ops.aten.convolution_backward(*images, weight[..., None, None], *settings)[which]
    return found.flatten(1) if which else found.permute(0, 2, 3, 1).flatten(0, 2)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ways = (partial(way, x, weight, bias) for way in (F.linear, _inner_product))
        return _fastest(("output", x.shape, weight.shape), *ways)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        (x, weight), gradient = ctx.saved_tensors, gradient.contiguous()

        def product(left: Tensor, right: Tensor, which: int) -> Tensor:
            return _fastest(
                (which, x.shape, weight.shape),
                lambda: left @ right,
                lambda: _inner_product(left, right.T),
                lambda: _by_convolution(gradient, x, weight, which),
            )

        of_input = product(gradient, weight, 0) if ctx.needs_input_grad[0] else None
        return of_input, product(gradient.T, x, 1), gradient.sum(0)


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return _Linear.apply(x.flatten(0, -2), layer.weight, layer.bias).view(*x.shape[:-1], -1)


def tune_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and torch.backends.mkldnn.is_available():
            layer.forward = partial(_forward, layer)
