"""Whether a segment that replays shows that its trainer did any work.

A sampled segment starts from a state that the trainer chose, and from some states the gradients
can be known without computing them. Each check here looks for one kind. Honest training can meet
any of them, so a doubt only has the round replayed from its start.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.compression import codec
from tdml.core import Record
from tdml.core.tensors import unpack, whole
from tdml.modes import mode_of
from tdml.training.optimizers import DIVISOR_POWERS
from tdml.training.recipe import Recipe
from tdml.training.spec import Task
from tdml.training.updates import Update
from tdml.training.work import Tensors, Work, strip_prefix

MAX_DETOUR, NEAR_SHARE = 4, 0.5
"""A checkpoint is far if it lies beyond both: so many times its round's whole change, and this
share of the weights' own norm."""
KEPT_SHARE, MIN_MATRIX_VALUES = 0.5, 64
"""Training adds to a matrix. One that holds less than this share of its start was overwritten."""
LIVE_SHARE = 0.25
"""A gradient is dead with less than this share of the nonzero values that the start would give."""
MAX_DAMPING = 1000
"""How far above the gradients' size an optimizer's divisors can be."""

_CHUNK_SIZE = 1 << 20

FirstGradients = Callable[[Tensors], "GradientSummary"]
"""Runs the segment's first step again, with other weights in place of the checkpoint's."""


class Doubt(Record, frozen=True):
    reason: str
    of_optimizer: bool = False
    """Whether it may stem from the state that was carried into the round."""


class GradientSummary:
    """What the checks need to know of the gradients in some steps.

    A figure is measured no further once it is high enough to raise no doubt.
    """

    def __init__(self, arithmetic: Arithmetic = NATIVE, divisor_rms: float = 0.0) -> None:
        self._arithmetic, self._divisor_rms = arithmetic, divisor_rms
        self.steps, self.finite, self._largest_rms = 0, True, 0.0
        self.live_shares: dict[str, float] = {}
        """By weight, the largest share of its gradient's values that were not zero."""

    @property
    def damped(self) -> bool:
        """Whether the optimizer's divisors dwarf every gradient."""
        return self._divisor_rms > MAX_DAMPING * self._largest_rms

    def add(self, gradients: Tensors) -> None:
        self.steps += 1
        for name, gradient in gradients.items():
            values = gradient.values() if gradient.is_sparse else whole(gradient)
            size = max(1, gradient.numel())
            if self.damped or not _has_finite_sum(values):
                length = self._arithmetic.norm(values, torch.float64)
                self.finite &= math.isfinite(length)
                self._largest_rms = max(self._largest_rms, length / math.sqrt(size))
            if (known := self.live_shares.get(name, 0)) < LIVE_SHARE:
                self.live_shares[name] = max(int(values.count_nonzero()) / size, known)


class SegmentCheck:
    """Make it once `work` stands at the segment's start, and ask for `doubt` once that has run."""

    def __init__(self, work: Work, update: Update, segment: int) -> None:
        self._task, self._segment, self._enabled = work.task, segment, work.checksums.enabled
        self._arithmetic = work.task.spec.arithmetic
        if not self._enabled:
            return
        opened = {key: whole(value) for key, value in work.checkpoint().items()}
        weights, state = strip_prefix("w/", opened), strip_prefix("o/", opened)
        self._names = set(weights)
        self._gradients = GradientSummary(self._arithmetic, _divisor_rms(state, self._arithmetic))
        work.checksums.observer = self._gradients.add
        self._doubt: Doubt | None = None
        # A residual moves the weights that the round starts from, and the trainer chose it.
        carried = self._task.assignment.previous_update is not None
        self._head_start = carried and self._task.spec.recipe.error_feedback
        if flaw := _state_flaw(self._task.spec.recipe, state) or self._step_flaw(state):
            self._doubt = Doubt(flaw, of_optimizer=True)
        elif (segment or self._head_start) and (flaw := self._weights_flaw(weights, update)):
            self._doubt = Doubt(flaw, of_optimizer=self._head_start)

    def doubt(self, first_gradients: FirstGradients) -> Doubt | None:
        if not self._enabled:
            return None
        if self._doubt:
            return self._doubt
        seen = self._gradients
        if not seen.steps:
            return Doubt("it takes no step")
        if not seen.finite:
            return Doubt("its gradients are not finite")
        if seen.damped:
            return Doubt("its optimizer state leaves the gradients no effect", of_optimizer=True)
        trained = self._names & _trainable(self._task)
        sparse = [name for name in trained if seen.live_shares.get(name, 0) < LIVE_SHARE]
        if self._segment and sparse:
            usual = first_gradients(dict(self._starting_weights())).live_shares
            for name in sorted(sparse):
                if seen.live_shares.get(name, 0) < LIVE_SHARE * usual.get(name, 0):
                    return Doubt(f"the gradient of {name} is dead", of_optimizer=self._head_start)
        return None

    def _starting_weights(self) -> Iterator[tuple[str, Tensor]]:
        task, snapshot = self._task, self._task.snapshot()
        for part, digest in zip(task.spec.parts, snapshot.parts, strict=True):
            if any(tensor.name in self._names for tensor in part.tensors):
                yield from part.read(digest, task.models).items()

    def _weights_flaw(self, weights: Tensors, update: Update) -> str | None:
        task, trainable = self._task, _trainable(self._task)
        change = mode_of(task.spec).round_change(task, update)
        distance = size = 0.0
        for name, start in self._starting_weights():
            value = weights[name].to(start.device)
            if not _is_finite(value) and _is_finite(start):
                return f"{name} is not finite"
            if name not in trainable:
                continue
            before, after, apart = (
                _squared_norm(each, self._arithmetic) for each in (start, value, value - start)
            )
            matrix = start.dim() > 1 and start.numel() >= MIN_MATRIX_VALUES
            inner_product = (before + after - apart) / 2
            if matrix and before and inner_product < KEPT_SHARE * before:
                return f"{name} has lost what the round began with"
            if name in change:
                distance, size = distance + apart, size + before
        whole_change = self._arithmetic.total(change.values())
        if task.spec.recipe.error_feedback:
            # Of normally distributed changes, the largest `share` hold about this much.
            whole_change /= math.sqrt(codec(task.spec.recipe.compression).share)
        if distance > max(MAX_DETOUR**2 * whole_change, NEAR_SHARE**2 * size):
            return "its weights are far from the round's start"
        return None

    def _step_flaw(self, state: Tensors) -> str | None:
        """A carried state is not at hand, so all that is known of it is that it has stepped."""
        task, place = self._task, self._task.assignment
        taken = mode_of(task.spec).steps_before(task, self._segment)
        if taken is None or (found := _most_steps(state)) is None:
            return None
        if place.previous_update and task.spec.recipe.keeps_optimizer:
            sound = found > taken
        else:
            given = task.snapshot().state_for(place.pipeline)
            held = [given[n] for n in task.spec.held_parts(place.cuts, place.stage) if n in given]
            before = (_most_steps(unpack(task.models.get(digest))) or 0 for digest in held)
            sound = found == taken + max(before, default=0)
        return None if sound else f"its optimizer has taken {found:g} steps"


def _state_flaw(recipe: Recipe, state: Tensors) -> str | None:
    """What no gradients could have made of an optimizer's state."""
    for key, value in state.items():
        slot, _, name = key.partition("/")
        if not _is_finite(value):
            return f"its optimizer's {key} is not finite"
        if slot in (*DIVISOR_POWERS, "step") and not value.is_complex() and (value < 0).any():
            return f"its optimizer's {key} is negative"
        if slot == "exp_avg_sq" and value.is_floating_point():
            mean = state.get(f"exp_avg/{name}", value.new_zeros(()))
            if _squared_norm(mean, recipe.computes_in) > _most_momentum(recipe, name, value):
                return f"its optimizer's moments of {name} do not fit each other"
    return None


def _most_momentum(recipe: Recipe, name: str, second_moment: Tensor) -> float:
    """The most that Adam's first moment can be, squared, by the Cauchy-Schwarz inequality."""
    settings = next(group.settings for group in recipe.groups if name in group.names)
    betas = settings.get("betas")
    first, second = (each or 0.0 for each in betas) if isinstance(betas, tuple) else (0.9, 0.999)
    if first * first >= second:
        return math.inf
    underflow = second_moment.numel() * torch.finfo(second_moment.dtype).tiny / (1 - second)
    ratio = (1 - first) * (1 - first) / ((1 - second) * (1 - first * first / second))
    return 2 * ratio * (_sum(second_moment, recipe.computes_in) + underflow)


def _divisor_rms(state: Tensors, arithmetic: Arithmetic) -> float:
    """The size of the largest gradients that an adaptive optimizer claims to have seen."""
    sizes = [0.0]
    for key, value in state.items():
        if (slot := key.partition("/")[0]) in DIVISOR_POWERS and value.numel():
            mean = _sum(value.abs(), arithmetic) / value.numel()
            sizes.append(math.sqrt(mean) if DIVISOR_POWERS[slot] == 2 else mean)
    return max(sizes)


def _most_steps(state: Mapping[str, Tensor]) -> float | None:
    return max(map(float, strip_prefix("step/", state).values()), default=None)


def _trainable(task: Task) -> set[str]:
    return {tensor.name for tensor in task.spec.program.tensors if tensor.role == "trainable"}


def _is_finite(tensor: Tensor) -> bool:
    return _has_finite_sum(tensor) or bool(tensor.isfinite().all())


def _has_finite_sum(tensor: Tensor) -> bool:
    """A quick proof that every value is finite. Without it, they still may be."""
    return tensor.dtype is torch.float32 and math.isfinite(tensor.detach().sum())


def _squared_norm(tensor: Tensor, arithmetic: Arithmetic) -> float:
    norm = arithmetic.norm(tensor, torch.float64)
    return norm * norm


def _sum(tensor: Tensor, arithmetic: Arithmetic) -> float:
    chunks = (each.cpu().double().numpy() for each in tensor.reshape(-1).split(_CHUNK_SIZE))
    return arithmetic.total(float(arithmetic.array_sum(chunk)) for chunk in chunks)
