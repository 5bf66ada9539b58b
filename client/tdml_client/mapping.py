"""Map jobs: inference, validation and preprocessing, audited and paid as training is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdml.errors import JobError
from tdml.training.spec import Mode
from tdml.training.work import Tensors
from tdml_client.job import Job
from tdml_client.results import Evaluation
from tdml_client.rows import Data
from tdml_client.session import Session
from tdml_client.submission import submit

SETTINGS = frozenset(
    {"name", "batch_size", "pipelines", "stages", "audit_rate", "validator", "panel", "allow"}
    | {"seed", "budget", "bond", "round_timeout", "hire_timeout", "appeal_window"}
)
"""Those of a `Job` that a map job takes."""


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *columns: Tensor, **named: Tensor) -> Tensor:
        return self._function(*columns, **named)


def submit_map(
    session: Session,
    mode: Mode,
    model: Callable[..., Any],
    data: Data,
    loss: Callable[..., Tensor] | None,
    settings: dict[str, Any],
) -> int:
    if unknown := sorted(set(settings) - SETTINGS):
        raise JobError(
            f"A map job has no setting {unknown[0]!r}. It has: {', '.join(sorted(SETTINGS))}."
        )
    module = model if isinstance(model, nn.Module) or not callable(model) else _Function(model)
    return submit(session, Job(module, train=data, loss=loss, **settings), mode)


def join_results(mode: Mode, batches: Sequence[tuple[Tensor, Tensors]]) -> Tensor | Evaluation:
    """Each batch's results come with the places of its rows in the data."""
    if mode == "predict":
        indices = torch.cat([rows for rows, _ in batches])
        return torch.cat([results["output"] for _, results in batches])[indices.argsort()]
    count = sum(len(rows) for rows, _ in batches)
    correct = [int(results["correct"]) for _, results in batches if "correct" in results]
    total = sum(float(results["loss"]) * len(rows) for rows, results in batches)
    return Evaluation(total / count, sum(correct) / count if correct else None, count)
