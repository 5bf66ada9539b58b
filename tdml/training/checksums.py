"""Checksums of each step's raw gradients, which tie a trace to the work itself.

A checkpoint alone does not: from some optimizer states, the next one follows whatever the
gradients are. A checksum need not resist collisions, since a replay computes the true one. It
must only be unknown to whoever has not computed every value.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from tdml.core import Digest, derive_seed, digest_of, digest_record
from tdml.training.spec import Task

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class GradientChecksums:
    def __init__(self, task: Task) -> None:
        self.enabled = task.spec.execution_version > 1 and task.spec.program.train is not None
        self.observer: Callable[[Mapping[str, Tensor]], None] | None = None
        """An audit sets it, to be shown each step's gradients."""
        self._arithmetic = task.spec.arithmetic
        self._key = digest_record(task.assignment)
        self._steps: list[bytes] = []

    @torch.no_grad()
    def add(self, step: int, parameters: Mapping[str, Tensor], loss: float = 0.0) -> None:
        if not self.enabled:
            return
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        seed = derive_seed(self._key, step)
        listed = (each.values() if each.is_sparse else each for each in gradients.values())
        plain = map(self._arithmetic.for_hashing, listed)
        self._steps.append(f"{loss.hex()} {_all_sums(plain, seed)};".encode())
        if self.observer:
            self.observer(gradients)

    def take(self) -> Digest | None:
        """The digest of the steps since the last call, if there were any."""
        steps, self._steps = self._steps, []
        return digest_of(steps) if steps else None


def _all_sums(gradients: Iterable[Tensor], seed: int) -> list[int]:
    """NumPy gives the same sums, and on the CPU spends a fraction of PyTorch's time on each."""
    on_host, on_device = list[int](), list[Tensor]()
    for values in gradients:
        if on_device or not values.is_cpu or hasattr(values, "to_local"):
            on_device += _sums(values, seed)
        else:
            bits = _bits(values).numpy()
            cut = seed % max(1, bits.size)
            on_host += (int(side.sum(dtype=bits.dtype)) for side in (bits[:cut], bits[cut:]))
    return on_host + (torch.stack(on_device).tolist() if on_device else [])


def _sums(values: Tensor, seed: int) -> list[Tensor]:
    """The wrapping sums of its bit patterns, on either side of a cut.

    Integers add to the same result in any order, so this is one pass on the gradient's own device.
    The cut moves with the round, so sums that were kept from an earlier one are of no use.
    """
    if hasattr(values, "to_local"):  # it is spread over several ranks
        sums = torch.stack(_sums(values.to_local(), seed)).long()
        dist.all_reduce(sums)
        return list(sums)
    bits = _bits(values)
    return [side.sum(dtype=bits.dtype) for side in bits.tensor_split([seed % max(1, bits.numel())])]


def _bits(values: Tensor) -> Tensor:
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.reshape(-1).view(_INTEGERS[values.itemsize])
