"""The optimizers that take a weight as a matrix, and not a value at a time."""

import math
from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor

from tdml.arithmetic.portable.definition.functions import sqrt
from tdml.arithmetic.portable.definition.optimizers import average_, raise_to_, sum_of_squares
from tdml.arithmetic.portable.definition.products import matmul
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.optimizers.base import Rule, State
from tdml.arithmetic.portable.scalars import power
from tdml.core import FormatError

_FLOAT32_EPS = 1 / 8_388_608


class Adafactor(Rule, frozen=True):
    beta2_decay: float = -0.8
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = 1.0
    weight_decay: float = 0.0
    maximize: bool = False

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        step, floor = state.count_step(), _FLOAT32_EPS if self.eps[0] is None else self.eps[0]
        if not weight.numel():
            return
        size = max(self.eps[1], _rms(weight)) * min(lr, 1 / math.sqrt(step))
        beta, square = 1 - power(step, self.beta2_decay), gradient * gradient
        if weight.ndim > 1:
            by_row, by_column = _mean(square, -1), _mean(square, -2)
            rows = average_(state.tensor("row_var", by_row.shape), by_row, beta)
            columns = average_(state.tensor("col_var", by_column.shape), by_column, beta)
            variance = (rows * columns).div_(_at_least_(_mean(rows, -2), floor))
        else:
            variance = average_(state.tensor("variance"), square, beta).clone()
        change = gradient / sqrt(_at_least_(variance, floor * floor))
        weight.mul_(1 - lr * self.weight_decay)
        weight.sub_(change.mul_(size / max(1.0, _rms(change) / self.d)))


class Muon(Rule, frozen=True):
    """PyTorch's iteration is in bfloat16. This one has the job's own products, which are finer."""

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: Annotated[int, Meta(lt=100)] = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        if weight.ndim != 2 or not weight.numel():
            raise FormatError(f"Muon trains matrices, and is given a shape {tuple(weight.shape)}.")
        change = average_(state.tensor("momentum_buffer"), gradient, self.momentum)
        if self.nesterov:
            change = average_(change.clone(), gradient, self.momentum)
        rows, columns = weight.shape
        wide = self._orthogonal(change.T if rows > columns else change, state.bits)
        if self.adjust_lr_fn == "match_rms_adamw":
            ratio = 0.2 * math.sqrt(max(rows, columns))
        else:
            ratio = math.sqrt(max(1, rows / columns))
        weight.mul_(1 - lr * self.weight_decay)
        weight.sub_((wide.T if rows > columns else wide) * (lr * ratio))

    def _orthogonal(self, x: Tensor, bits: int) -> Tensor:
        a, b, c = self.ns_coefficients
        norm = max(math.sqrt(float(sum_of_squares(x))), self.eps)
        x = x * (1 / norm if norm else math.inf)
        for _ in range(self.ns_steps):
            gram = matmul(x, x.T, None, bits)
            factor = matmul(gram, gram, None, bits).mul_(c).add_(gram * b)
            x = matmul(factor, x, None, bits).add_(x * a)
        return x


def _rms(x: Tensor) -> float:
    return math.sqrt(float(sum_of_squares(x)) / x.numel())


def _mean(x: Tensor, dim: int) -> Tensor:
    return tree_sum(x, dim % x.ndim).mul_(1 / x.shape[dim])


def _at_least_(x: Tensor, floor: float) -> Tensor:
    return raise_to_(x, x.new_ones(()).mul_(floor))
