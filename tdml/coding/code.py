"""A linear gradient code: each worker's message, and the least-squares estimate of the sum."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.coding.algebra import RANK_TOLERANCE, Floats, algebra_for
from tdml.coding.assignments import Assignment
from tdml.core import FormatError


def answering(workers: int, stragglers: Iterable[int]) -> list[int]:
    missing = {int(worker) for worker in stragglers}
    _check_workers(missing, workers)
    return [worker for worker in range(workers) if worker not in missing]


@dataclass(frozen=True, eq=False)
class Code:
    """Cuts each part's gradient into `m` blocks; a message is a weighted sum of those blocks."""

    assignment: Assignment
    matrix: Floats
    """Row u * parts + i, column j: the weight that worker j gives to block u of part i."""
    arithmetic: Arithmetic = NATIVE
    _solved: dict[tuple[int, ...], tuple[Tensor, float]] = field(
        default_factory=dict, init=False, repr=False
    )
    """For the latest set of workers, since every layer of a step is decoded from the same."""

    @property
    def workers(self) -> int:
        return int(self.assignment.shape[1])

    @property
    def m(self) -> int:
        return len(self.matrix) // len(self.assignment)

    @property
    def target(self) -> Floats:
        """Column u holds the weights that give block u of the true sum."""
        return np.eye(self.m).repeat(len(self.assignment), axis=0)

    def parts(self, worker: int) -> tuple[int, ...]:
        _check_workers([worker], self.workers)
        return tuple(np.flatnonzero(self.assignment[:, worker]).tolist())

    def message_length(self, length: int) -> int:
        return -(-length // self.m)

    def gain(self, worker: int) -> float:
        """The most that its message's norm can be, if no part's gradient has a norm above 1."""
        return float(self.arithmetic.array_sum(abs(self.matrix[:, worker])))

    def error(self, stragglers: Iterable[int] = ()) -> float:
        """The squared residual of decoding: 0 when exact, and m * parts when nobody answers."""
        return self._solve(answering(self.workers, stragglers))[1]

    def encode(self, worker: int, part_gradients: Mapping[int, Tensor]) -> Tensor:
        """The worker's message, in the gradients' dtype. Other workers' parts are ignored."""
        parts = self.parts(worker)
        if missing := [part for part in parts if part not in part_gradients]:
            raise FormatError(f"Worker {worker} holds parts {parts}; {missing} have no gradient.")
        first = part_gradients[parts[0]]
        size = self.message_length(first.numel())
        weights = self.matrix[:, worker].reshape(self.m, -1)
        message = first.new_zeros(size, dtype=_working_dtype(first))
        for part in parts:
            gradient = part_gradients[part].detach()
            _check_vector(gradient, first.numel(), f"The gradient of part {part}")
            for index, weight in enumerate(weights[:, part].tolist()):
                block = gradient[index * size : (index + 1) * size]
                # Multiply and add apart: a fused kernel's rounding depends on the CPU.
                message[: len(block)].add_(block.to(message.dtype) * weight)
        return message.to(first.dtype)

    def decode(
        self, messages: Mapping[int, Tensor], length: int, *, unbiased: bool = True
    ) -> Tensor:
        """Estimate the sum of all parts' gradients; workers with no message are the stragglers.

        Least squares shrinks the sum by 1 - error / (m * parts), which `unbiased` divides out.
        With no messages the estimate is zero. Half-precision messages decode to float32.
        """
        _check_workers(messages, self.workers)
        workers, size = sorted(messages), self.message_length(length)
        for worker in workers:
            _check_vector(messages[worker], size, f"The message of worker {worker}")
        if not workers:
            return torch.zeros(length)
        weights, error = self._solve(workers)
        shrinkage = 1 - error / len(self.matrix)
        if unbiased and shrinkage > RANK_TOLERANCE:
            weights = weights / weights.new_tensor(shrinkage)
        first = messages[workers[0]]
        blocks = first.new_zeros((self.m, size), dtype=_working_dtype(first))
        for worker, row in zip(workers, weights.tolist(), strict=True):
            message = messages[worker].detach().to(blocks.dtype)
            for index, weight in enumerate(row):
                blocks[index].add_(message * weight)
        return blocks.view(-1)[:length]

    def _solve(self, workers: list[int]) -> tuple[Tensor, float]:
        if (key := tuple(workers)) not in self._solved:
            algebra, target = algebra_for(self.arithmetic), torch.from_numpy(self.target)
            columns = torch.from_numpy(self.matrix[:, workers])
            weights = algebra.product(algebra.pseudoinverse(columns), target)
            residual = algebra.product(columns, weights) - target
            self._solved.clear()
            self._solved[key] = weights, algebra.total(residual * residual)
        return self._solved[key]


def _working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _check_workers(numbers: Iterable[int], workers: int) -> None:
    for number in numbers:
        if not 0 <= number < workers:
            raise FormatError(f"There is no worker {number}: this code has 0 to {workers - 1}.")


def _check_vector(tensor: Tensor, length: int, subject: str) -> None:
    if tensor.shape != (length,) or not tensor.is_floating_point():
        raise FormatError(
            f"{subject} is {tensor.dtype}{list(tensor.shape)}, not a vector of {length} floats."
        )
