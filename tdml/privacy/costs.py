"""The lanes, memory and time that DP-SGD takes. They follow from the spec, for anyone to check."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tdml.training.spec import JobSpec

_LANES_BYTES = 32 * 2**20
"""The most that the gradients of one pass may take."""
_FEWEST_LANES, _MOST_LANES = 4, 256
_GRADIENT_COPIES = 3
"""As autograd sums them, as it returns them, and end to end."""
_CPU_FLOPS_PER_NODE = 10_000_000
"""With more for one row, a CPU loses more to the empty lanes than it saves in calls."""
# Work that is bound by memory counts as the arithmetic that would take as long.
_READ_FLOPS_PER_BYTE, _CLIP_FLOPS_PER_WEIGHT, _NOISE_FLOPS_PER_WEIGHT = 5, 100, 1500
_ROW_CALLS, _ROW_CALLS_PER_TENSOR = 30, 2


def lane_count(spec: "JobSpec") -> int:
    """The most rows in one pass. More of them mean fewer passes, but more lanes that stay empty."""
    recipe = spec.recipe
    fitting = _LANES_BYTES // max(1, sum(size * width for size, width in _trained(spec)))
    lanes = min(math.isqrt(2 * recipe.batch_size), _measured_rows(spec), fitting, _MOST_LANES)
    return lanes if lanes >= _FEWEST_LANES and recipe.arithmetic is None else 1


def lanes_on(spec: "JobSpec", device: str) -> int:
    heavy = _row_flops(spec) > _CPU_FLOPS_PER_NODE * len(spec.graph.nodes)
    return 1 if device == "cpu" and heavy else lane_count(spec)


def extra_slots(spec: "JobSpec") -> int:
    """How many copies of the trainable weights it holds beyond plain training's."""
    if spec.recipe.privacy is None:
        return 0
    sum_slots = 8 // min((width for _, width in _trained(spec)), default=8)
    return sum_slots + _GRADIENT_COPIES * lane_count(spec)


def extra_row_work(spec: "JobSpec") -> tuple[int, int]:
    """FLOPs and calls, for each row beside its share of a batch's, if it runs alone."""
    read = sum(tensor.spec.size_bytes for tensor in spec.program.tensors)
    flops = _READ_FLOPS_PER_BYTE * read + _CLIP_FLOPS_PER_WEIGHT * _weights(spec)
    return flops, _ROW_CALLS + _ROW_CALLS_PER_TENSOR * len(spec.program.tensors)


def noise_flops(spec: "JobSpec") -> int:
    """In a step."""
    return _NOISE_FLOPS_PER_WEIGHT * _weights(spec)


def _trained(spec: "JobSpec") -> list[tuple[int, int]]:
    """For each trainable tensor, its number of values and the bytes of one."""
    specs = (tensor.spec for tensor in spec.program.tensors if tensor.role == "trainable")
    return [(math.prod(each.shape), each.torch_dtype.itemsize) for each in specs]


def _weights(spec: "JobSpec") -> int:
    return sum(size for size, _ in _trained(spec))


def _measured_rows(spec: "JobSpec") -> int:
    """Those of a micro-batch, for whose activations memory is planned."""
    return spec.recipe.micro_sizes(spec.recipe.batch_size)[0]


def _row_flops(spec: "JobSpec") -> float:
    return sum(block.flops for block in spec.blocks) / _measured_rows(spec)
