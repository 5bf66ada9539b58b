"""Adam and its variants."""

import math

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.functions import sqrt
from tdml.arithmetic.portable.definition.optimizers import (
    AdamStep,
    adam_,
    average_,
    decayed,
    raise_to_,
)
from tdml.arithmetic.portable.optimizers.base import Rule, State
from tdml.arithmetic.portable.scalars import power, whole_power


class _Moments(Rule, frozen=True):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    maximize: bool = False

    def biases(self, step: int) -> tuple[float, float]:
        return 1 - whole_power(self.betas[0], step), 1 - whole_power(self.betas[1], step)


class _Decaying(_Moments, frozen=True):
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False

    def decays(self, lr: float) -> tuple[float, float]:
        """The share of the weight that is added to the gradient, and the share that is kept."""
        decay = self.weight_decay
        return (0.0, 1 - lr * decay) if self.decoupled_weight_decay else (decay, 1.0)

    def moments(
        self, weight: Tensor, gradient: Tensor, state: State, lr: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decay the weight or the gradient. Gives the gradient and its two updated moments."""
        decay, kept = self.decays(lr)
        gradient = decayed(gradient, weight, decay)
        weight.mul_(kept)
        mean = average_(state.tensor("exp_avg"), gradient, self.betas[0])
        square = average_(state.tensor("exp_avg_sq"), gradient * gradient, self.betas[1])
        return gradient, mean, square


class Adam(_Decaying, frozen=True):
    amsgrad: bool = False

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        bias1, bias2 = self.biases(state.count_step())
        step = AdamStep(lr / bias1, *self.betas, 1 / math.sqrt(bias2), self.eps, *self.decays(lr))
        largest = state.tensor("max_exp_avg_sq") if self.amsgrad else None
        adam_(weight, gradient, state.tensor("exp_avg"), state.tensor("exp_avg_sq"), largest, step)


class AdamW(Adam, frozen=True):
    weight_decay: float = 0.01
    decoupled_weight_decay: bool = True


class Adamax(_Moments, frozen=True):
    weight_decay: float = 0.0

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        bias, _ = self.biases(state.count_step())
        gradient = decayed(gradient, weight, self.weight_decay)
        mean = average_(state.tensor("exp_avg"), gradient, self.betas[0])
        largest = state.tensor("exp_inf").mul_(self.betas[1])
        raise_to_(largest, gradient.abs().add_(self.eps))
        weight.sub_((mean / largest).mul_(lr / bias))


class NAdam(_Decaying, frozen=True):
    momentum_decay: float = 0.004

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        step = state.count_step()
        mu, following = (
            self.betas[0] * (1 - 0.5 * power(0.96, each * self.momentum_decay))
            for each in (step, step + 1)
        )
        product = float(state.slots.get("mu_product", 1)) * mu
        state.slots["mu_product"] = torch.tensor(product, dtype=torch.float32)
        gradient, mean, square = self.moments(weight, gradient, state, lr)
        divisor = sqrt(square).mul_(1 / math.sqrt(self.biases(step)[1])).add_(self.eps)
        weight.sub_((gradient / divisor).mul_(lr * (1 - mu) / (1 - product)))
        weight.sub_((mean / divisor).mul_(lr * following / (1 - product * following)))


class RAdam(_Decaying, frozen=True):
    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        step, beta2 = state.count_step(), self.betas[1]
        bias1, bias2 = self.biases(step)
        _, mean, square = self.moments(weight, gradient, state, lr)
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * step * whole_power(beta2, step) / bias2
        if not rho > 5:
            weight.sub_(mean * (lr / bias1))
            return
        ratio = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        size = lr / bias1 * math.sqrt(bias2) * math.sqrt(ratio)
        weight.sub_((mean / sqrt(square).add_(self.eps)).mul_(size))


class SparseAdam(_Moments, frozen=True):
    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        """Only the rows that the gradient lists change."""
        state.slots["step"] = step = state.count_step()  # a plain number, as PyTorch keeps it
        bias1, bias2 = self.biases(step)
        rows, tensors = gradient.indices()[0], [weight, *map(state.tensor, _SPARSE_SLOTS)]
        picked, mean, square = changed = [each.index_select(0, rows) for each in tensors]
        settings = AdamStep(lr * math.sqrt(bias2) / bias1, *self.betas, 1.0, self.eps, 0.0, 1.0)
        adam_(picked, gradient.values(), mean, square, None, settings)
        for tensor, values in zip(tensors, changed, strict=True):
            tensor.index_copy_(0, rows, values)


_SPARSE_SLOTS = "exp_avg", "exp_avg_sq"
