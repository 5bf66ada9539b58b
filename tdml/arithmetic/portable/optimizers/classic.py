"""SGD, and the optimizers that divide by the gradients' size with no correction for bias."""

from torch import Tensor

from tdml.arithmetic.portable.definition.functions import sqrt
from tdml.arithmetic.portable.definition.optimizers import SgdStep, average_, decayed, sgd_
from tdml.arithmetic.portable.optimizers.base import Rule, State


class SGD(Rule, frozen=True):
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    maximize: bool = False

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        if gradient.is_sparse:  # which it is only with no momentum and no decay
            rows = gradient.indices()[0]
            weight.index_copy_(0, rows, weight.index_select(0, rows).sub_(gradient.values() * lr))
            return
        first = "momentum_buffer" not in state.slots
        velocity = state.tensor("momentum_buffer") if self.momentum else None
        settings = self.momentum, 1 - self.dampening, self.weight_decay, self.nesterov
        sgd_(weight, gradient, velocity, SgdStep(lr, *settings, first))


class Adadelta(Rule, frozen=True):
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0
    maximize: bool = False

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        state.count_step()
        gradient, moved = decayed(gradient, weight, self.weight_decay), state.tensor("acc_delta")
        square = average_(state.tensor("square_avg"), gradient * gradient, self.rho)
        change = sqrt(moved + self.eps).div_(sqrt(square + self.eps)).mul_(gradient)
        average_(moved, change * change, self.rho)
        weight.sub_(change.mul_(lr))


class Adagrad(Rule, frozen=True):
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    maximize: bool = False

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        size = lr / (1 + (state.count_step() - 1) * self.lr_decay)
        gradient = decayed(gradient, weight, self.weight_decay)
        total = state.tensor("sum", start=self.initial_accumulator_value).add_(gradient * gradient)
        weight.sub_((gradient / sqrt(total).add_(self.eps)).mul_(size))


class RMSprop(Rule, frozen=True):
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    maximize: bool = False

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        state.count_step()
        gradient = decayed(gradient, weight, self.weight_decay)
        square = average_(state.tensor("square_avg"), gradient * gradient, self.alpha)
        if self.centered:
            mean = average_(state.tensor("grad_avg"), gradient, self.alpha)
            square = square - mean * mean
        change = gradient / sqrt(square).add_(self.eps)
        if self.momentum > 0:
            change = state.tensor("momentum_buffer").mul_(self.momentum).add_(change)
        weight.sub_(change * lr)
