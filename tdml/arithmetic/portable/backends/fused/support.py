"""What every compiled kernel is written with: numba's options, views of tensors, and threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numba
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.cache import enable_caching
from tdml.core import digest_of

Array = NDArray[Any]

_VALUES_PER_THREAD = 1 << 17
"""Fewer take less time than waking a thread does."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call, with each operation rounded as it is written.

    The loop checks no bounds. A Python number in it is a float64: write `np.float32(0.5)`.
    """
    # numba names its cache after the function, and would not notice a change in another file.
    function.__qualname__ += f"_{_digest_of_sources()}"
    result = numba.njit(error_model="numpy", nogil=True)(function)
    enable_caching(result)
    return cast("Callable[..., Any]", result)


@cache
def _digest_of_sources() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *(here.parents[1] / "definition").glob("*.py")])
    return digest_of(each.read_bytes() for each in sources)[:8]


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """For use inside a compiled loop, which can then still be vectorised."""
    result: Callable[..., Any] = numba.njit(error_model="numpy", forceinline=True)(function)
    return result


def are_float32(*tensors: Tensor | None) -> bool:
    """Whether a loop over float32 arrays can read them. An absent one passes."""
    for each in tensors:
        if each is not None and not (
            each.dtype is torch.float32 and each.is_cpu and each.layout is torch.strided
        ):
            return False
    return True


def have_shapes(tensors: Sequence[Tensor | None], shapes: Sequence[tuple[int, ...]]) -> bool:
    """`are_float32`, and each has its shape, which is not empty."""
    return are_float32(*tensors) and all(
        each is None or (each.shape == shape and 0 not in shape)
        for each, shape in zip(tensors, shapes, strict=True)
    )


def array(tensor: Tensor, *shape: int) -> Array:
    """Its values in C order, with `shape` if that is given.

    Writing to the array changes the tensor only if the tensor is contiguous.
    """
    values = (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()
    return values.reshape(shape) if shape else values


def in_parallel(loop: Callable[..., Any], count: int, values: int, *args: Any) -> None:
    """Call `loop(*args, start, stop)` for ranges that cover `count` items, on PyTorch's threads.

    `values` is about how many numbers the whole call reads. No result may depend on the ranges.
    """
    parts = min(torch.get_num_threads(), count, values // _VALUES_PER_THREAD)
    if parts < 2:
        loop(*args, 0, count)
        return
    first, *rest = pairwise(count * part // parts for part in range(parts + 1))
    others = [_pool().submit(loop, *args, *each) for each in rest]
    try:
        loop(*args, *first)
    finally:
        wait(others)
    for each in others:
        each.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fused")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
