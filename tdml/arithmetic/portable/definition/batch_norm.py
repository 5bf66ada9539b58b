"""The passes of batch normalisation over a matrix that has a column for each channel."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.examples import Examples, edge_values, noise
from tdml.arithmetic.portable.kernel import kernel


def _examples(matrices: int, vectors: int) -> Examples:
    def examples() -> Iterator[tuple[Any, ...]]:
        for rows, scale in ((301, noise(5)), (6, edge_values())):
            yield (
                *(noise(rows, len(scale), seed=seed) * scale for seed in range(matrices)),
                *(noise(len(scale), seed=seed + 2) for seed in range(vectors)),
            )

    return examples


@kernel(_examples(1, 0), "1b1abbb444f89c96")
def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of squares about it."""
    mean = tree_sum(x, 0)[0] * (1 / len(x))
    centred = x - mean
    return mean, tree_sum(centred.mul_(centred), 0)[0]


@kernel(_examples(1, 3), "51dd7d1578d493c9")
def normalise_channels(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x - mean).mul_(scale).add_(shift)


@kernel(_examples(2, 1), "1124ca72e5239405")
def channel_gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    return tree_sum(gradient, 0)[0], tree_sum((x - mean).mul_(gradient), 0)[0]


@kernel(_examples(2, 4), "ca5a6101e11d071c")
def batch_norm_gradient(
    gradient: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor, scale: Tensor
) -> Tensor:
    return (gradient - offset).sub_((x - mean).mul_(slope)).mul_(scale)
