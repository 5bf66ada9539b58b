"""Other ways to run the operators whose CUDA kernels add up in no fixed order.

PyTorch refuses such a kernel once numerics are pinned. Each is replaced by kernels that repeat, or
else runs on the CPU. Nothing here changes what a CPU computes.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tdml.graph.ir import Node

Kernel = Callable[..., Any]

_MAX_MODE = 2  # of embedding_bag
_RACING_PADS = ("reflect", "replicate")


class Remedy(Enum):
    """What a card does about a node whose kernel does not repeat."""

    OTHER_KERNELS = auto()
    CPU = auto()
    NONE = auto()


def remedy_for(node: Node, rank: int, *, has_gradient: bool) -> Remedy | None:
    """None if the node's own kernel repeats. `rank` is that of its first operand."""
    family, args = node.op.partition(".")[0], node.args
    if family in ("scatter_reduce", "scatter_reduce_"):
        remedy = Remedy.NONE if family.endswith("_") else Remedy.CPU
        return remedy if args["reduce"] == "prod" else None
    if node.op in ("scatter.reduce", "scatter_.reduce"):
        return Remedy.NONE if args["reduce"] == "multiply" else None
    replacement = _ALWAYS.get(family) or (_FOR_GRADIENTS.get(family) if has_gradient else None)
    if replacement is _class_loss:
        return Remedy.OTHER_KERNELS if rank > 2 else None
    if replacement is _pad:
        return Remedy.OTHER_KERNELS if args.get("mode") in _RACING_PADS else None
    if replacement is _bilinear:
        return Remedy.OTHER_KERNELS if node.op.endswith(".vec") else Remedy.CPU
    if replacement is _adaptive_average:
        size = args["output_size"]
        return None if isinstance(size, tuple) and set(size) == {1} else Remedy.CPU
    if replacement is _embedding_bag:
        return Remedy.CPU if args.get("mode") == _MAX_MODE else None
    return Remedy.CPU if replacement else None


def set_card_precision(device: str, execution_version: int) -> None:
    """With TF32, cuDNN keeps 10 bits of a float32. Only version 1 left that default on."""
    if device != "cpu":
        torch.backends.cudnn.allow_tf32 = execution_version == 1


def repeatable(family: str, call: Kernel) -> Kernel:
    if (replacement := _ALWAYS.get(family) or _FOR_GRADIENTS.get(family)) is None:
        return call

    def run(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if first.is_cuda and (family in _ALWAYS or _needs_gradient(first, *args)):
            return replacement(call, first, *args, **kwargs)
        return call(first, *args, **kwargs)

    return run


def _needs_gradient(*args: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)


def _on_cpu(call: Kernel, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    def moved(value: object) -> object:
        return value.cpu() if isinstance(value, Tensor) else value

    result = call(first.cpu(), *map(moved, args), **{k: moved(v) for k, v in kwargs.items()})
    if isinstance(result, Tensor):
        return result.to(first.device)
    return tuple(each.to(first.device) for each in result)


def _adaptive_average(call: Kernel, images: Tensor, size: list[int]) -> Any:
    """PyTorch takes a global average with `mean`, which repeats."""
    return call(images, size) if set(size) == {1} else _on_cpu(call, images, size)


def _class_loss(call: Kernel, scores: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only the kernel for one row of scores for each target repeats."""
    if scores.ndim <= 2 or target.shape != scores.shape[:1] + scores.shape[2:]:
        return call(scores, target, *args, **kwargs)
    loss = call(scores.movedim(1, -1).flatten(0, -2), target.flatten(), *args, **kwargs)
    return loss.view(target.shape) if loss.ndim else loss


def _embedding_bag(call: Kernel, *args: Any, **kwargs: Any) -> Any:
    mode = args[4] if len(args) > 4 else kwargs.get("mode")
    return _on_cpu(call, *args, **kwargs) if mode == _MAX_MODE else call(*args, **kwargs)


def _scatter_reduce(call: Kernel, *args: Any, **kwargs: Any) -> Any:
    return _on_cpu(call, *args, **kwargs) if args[4] == "prod" else call(*args, **kwargs)


def _bilinear(call: Kernel, images: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`interpolate` has a form that repeats, which a trace on the CPU does not record."""
    if len(args) != 3 or isinstance(args[2], float):  # not the overload that it calls
        return _on_cpu(call, images, *args, **kwargs)
    size, align_corners, scales = args
    return F.interpolate(images, size, scales, "bilinear", align_corners)


def _pad(
    call: Kernel, values: Tensor, widths: list[int], mode: str = "constant", value: Any = None
) -> Any:
    """Pads the positions along each dimension, and looks the values up by them."""
    if mode not in _RACING_PADS:
        return call(values, widths, mode, value)
    for back, pair in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        positions = torch.arange(values.shape[-back], dtype=torch.float64, device=values.device)
        values = values.index_select(-back, call(positions[None], pair, mode)[0].long())
    return values


def _each(families: str, replacement: Kernel) -> dict[str, Kernel]:
    return dict.fromkeys(families.split(), replacement)


_ALWAYS: dict[str, Kernel] = {
    **_each("bincount histc ctc_loss fractional_max_pool2d fractional_max_pool3d median", _on_cpu),
    **_each("cross_entropy_loss nll_loss_nd", _class_loss),
    **_each("scatter_reduce", _scatter_reduce),
}
_FOR_GRADIENTS: dict[str, Kernel] = {
    **_each("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", _adaptive_average),
    **_each("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", _on_cpu),
    **_each("avg_pool3d max_pool3d max_pool3d_with_indices grid_sampler", _on_cpu),
    **_each("upsample_linear1d upsample_bicubic2d upsample_trilinear3d", _on_cpu),
    **_each("upsample_bilinear2d", _bilinear),
    **_each("embedding_bag", _embedding_bag),
    **_each("pad", _pad),
}
"""Their forward kernels repeat."""
