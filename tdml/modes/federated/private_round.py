"""A member's round under DP-SGD.

Rows reach the weights only through `_noised_gradient`. The optimizer, checkpoints, checksums,
compression and the update all come after it, so no setting of theirs can give more away.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import tee

import torch
import torch.distributed as dist
from msgspec import structs
from torch import Tensor

from tdml.core import JobError
from tdml.modes.federated.sampled_rows import rows_at
from tdml.privacy.costs import lanes_on
from tdml.privacy.noise import SecretRandom
from tdml.privacy.row_gradients import ClippedSum, Gradients, Row, RowByRow
from tdml.privacy.vectorised import Vectorised, deal
from tdml.proof.executor import is_out_of_memory
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.updates import Update
from tdml.training.work import StageChannel

_Pass = list[tuple[int, int]]
"""The rows that run together, each by its number and with its seed."""

_log = logging.getLogger(__name__)


class PrivateRound(StageRound):
    """Unlike other work it never gives the same result twice, and each run spends privacy."""

    def __init__(self, task: Task, device: str = "cpu", random: SecretRandom | None = None) -> None:
        if task.spec.recipe.privacy is None or task.privacy is None or task.own_rows is None:
            raise JobError("A private round needs a member's own rows, and its plan for them.")
        if len(task.assignment.cuts) > 1 or (dist.is_initialized() and dist.get_world_size() > 1):
            raise JobError("A private round runs as one stage, in one process.")
        super().__init__(task, device)
        self._plan, self._max_norm = task.privacy, task.spec.recipe.privacy.max_grad_norm
        self._random = random or SecretRandom()
        self._samples: Iterator[list[_Pass]] | None = None
        self._sampled = self._counted = 0

    def run_step(self, step: int, channel: StageChannel) -> None:
        gradient, parameters = self._noised_gradient(), self._parameters.values()
        pieces = gradient.split([each.numel() for each in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.grad = piece.view(parameter.shape).to(parameter.dtype, copy=True)
        self.checksums.add(step, self._parameters)
        self._optimizer.step(step)

    def with_claims(self, update: Update) -> Update:
        if lost := self._sampled - self._counted:  # for the member's operator alone
            _log.warning(
                "%d of the round's %d sampled rows raised an error or were not finite, and "
                "counted as zero.",
                *(lost, self._sampled),
            )
        return structs.replace(update, rows=self._plan.rows, epsilon=self._plan.epsilon)

    def _prepare(self, name: str, tensor: Tensor) -> Tensor:
        """Nothing is replayed, so no layout is due, and `vmap` has rules for this one only."""
        return tensor.to(self.device, memory_format=torch.contiguous_format, copy=True)

    def _noised_gradient(self) -> Tensor:
        """Of all the parameters, end to end."""
        samples = self._samples or self._start_sampling()
        size = sum(each.numel() for each in self._parameters.values())
        clipped = ClippedSum(size, self._max_norm, self.device)
        path = self._step_path()
        for drawn in next(samples):
            rows = [Row(next(self._columns), seed) for _, seed in drawn]
            self._sampled += len(rows)
            self._counted += self._add(path, rows, clipped)
        self._random.add_noise(clipped.total, self._plan.noise_multiplier * self._max_norm)
        return clipped.total.div_(self.recipe.batch_size)  # the real size would tell of the rows

    def _add(self, path: RowByRow, rows: Sequence[Row], clipped: ClippedSum) -> int:
        """How many of them counted. If one fails, the others keep their path and so their bits."""
        if len(rows) <= path.lanes and (gradients := self._try(path, rows)):
            return clipped.add(gradients)
        return sum(self._add(path, [row], clipped) for row in rows) if len(rows) > 1 else 0

    def _step_path(self) -> RowByRow:
        """No row has a say in it. If empty lanes do not fail, only a row's own lane can."""
        works = self._path is self._row_by_row or self._try(self._path, [])
        return self._path if works else self._row_by_row

    def _try(self, path: RowByRow, rows: Sequence[Row]) -> Gradients | None:
        """Whether a row raises must not show, even for lack of memory."""
        try:
            return path.of(self.state, rows)
        except Exception:
            return None

    def _start_sampling(self) -> Iterator[list[_Pass]]:
        """The samples give out after the round's steps, which are all that were paid for."""
        task, trained = self.task, list(self._parameters)
        program, lanes = task.spec.program, lanes_on(task.spec, self.device)
        self._row_by_row = RowByRow(program, task.spec.graph, trained, self.device, self.arithmetic)
        self._check_memory()
        fast = lanes > 1 and Vectorised.for_graph(program, self.state, trained, self.device, lanes)
        self._path = fast or self._row_by_row
        steps = self.recipe.steps_in(task.assignment.round)
        self._samples, ahead = tee(self._sample() for _ in steps)
        numbers = (number for sample in ahead for drawn in sample for number, _ in drawn)
        self._columns = rows_at(numbers, self._rows, program.columns, task.data)
        return self._samples

    def _sample(self) -> list[_Pass]:
        numbers = self._random.sample(self._rows.rows, self._plan.sampling_rate)
        seeds = self._random.seeds(len(numbers))
        return [[(numbers[n], seeds[n]) for n in each] for each in deal(seeds, self._path.lanes)]

    def _check_memory(self) -> None:
        """Or a machine on which no row fits would hand in noise alone, round after round."""
        try:
            self._row_by_row.of(self.state, [self._row_by_row.blank()])
        except Exception as error:
            if is_out_of_memory(error):
                raise
