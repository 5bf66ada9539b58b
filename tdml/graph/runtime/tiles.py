"""Matrix products whose number of rows the data decides, as in a mixture of experts.

A BLAS library picks its kernel, and so its rounding, by the sizes and the machine. These products
therefore run in tiles of fixed sizes, which a probe can try in advance.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_ROWS = _LARGE, _SMALL = 256, 32
TILED_ARGUMENTS = {
    "linear.default": "input",
    "matmul.default": "self",
    "mm.default": "self",
    "mv.default": "self",
    "addmm.default": "mat1",
}
"""For each operator that can be tiled, the argument that holds the rows."""


def tiled(call: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
    """`call`, a tile at a time of its argument at `place`."""

    def run(*args: Any, **kwargs: Any) -> Tensor:
        before, rows, after = args[:place], args[place], args[place + 1 :]
        if after[0].ndim > 2 or any(bias.ndim > 1 for bias in before):
            raise ValueError("Selected rows can be multiplied by one matrix, not by a batch.")
        flat = rows.flatten(0, -2) if rows.ndim > 1 else rows[None]
        product = _by_tiles(lambda tile: call(*before, tile, *after, **kwargs), flat)
        return product.reshape((*rows.shape[:-1], *product.shape[1:]))

    return run


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own matrix. Rows after the last of `ends` give zeros."""
    if (rows.ndim, matrices.ndim) != (2, 3) or ends.shape != matrices.shape[:1]:
        raise ValueError("It takes rows, a stack of matrices, and where each one's rows end.")
    if rows.is_meta:  # at worst, every group ends in a tile with one row
        return (F.pad(rows, (0, 0, 0, len(ends) * _SMALL)) @ matrices[0])[: len(rows)].clone()
    sizes = [stop - start for start, stop in pairwise([0, *ends.tolist(), len(rows)])]
    *groups, rest = rows.split(sizes)
    products = [
        _by_tiles(matrix.__rmatmul__, group)
        for group, matrix in zip(groups, matrices.unbind(), strict=True)
    ]
    return torch.cat([*products, rows.new_zeros(len(rest), matrices.shape[2])])


def _by_tiles(multiply: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    count = len(rows)
    padded = F.pad(rows, (0, 0, 0, -count % _SMALL)).contiguous()
    large, rest = divmod(len(padded), _LARGE)
    if rows.is_meta or not count:
        return multiply(padded)[:count].clone()
    tiles = padded.split([_LARGE] * large + [_SMALL] * (rest // _SMALL))
    return torch.cat([multiply(tile) for tile in tiles]).narrow(0, 0, count)
