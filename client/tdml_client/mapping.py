"""Map jobs: inference, validation and preprocessing, audited and paid as training is."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tdml.errors import JobError
from tdml.protocol.state import EndReason
from tdml.training.spec import Mode
from tdml.training.work import Tensors
from tdml_client.job import Job
from tdml_client.rows import Data
from tdml_client.run import Run
from tdml_client.session import Session
from tdml_client.submission import submit

SETTINGS = frozenset(
    {"name", "batch_size", "pipelines", "stages", "audit_rate", "validator", "panel", "allow"}
    | {"budget", "bond", "round_timeout", "hire_timeout", "appeal_window"}
)
"""Those of a `Job` that a map job takes."""

_log = logging.getLogger("tdml")


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None
    """Only for a classifier."""
    rows: int


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *columns: Tensor, **named: Tensor) -> Tensor:
        return self._function(*columns, **named)


def predict(
    session: Session, model: Callable[..., Any], data: Data, settings: dict[str, Any]
) -> Tensor:
    module = model if isinstance(model, nn.Module) or not callable(model) else _Function(model)
    batches = list(_map(session, "predict", module, data, None, settings))
    indices = torch.cat([rows for rows, _ in batches])
    return torch.cat([results["output"] for _, results in batches])[indices.argsort()]


def evaluate(
    session: Session,
    model: nn.Module,
    data: Data,
    loss: Callable[..., Tensor] | None,
    settings: dict[str, Any],
) -> Evaluation:
    batches = list(_map(session, "evaluate", model, data, loss, settings))
    count = sum(len(rows) for rows, _ in batches)
    correct = [int(results["correct"]) for _, results in batches if "correct" in results]
    total = sum(float(results["loss"]) * len(rows) for rows, results in batches)
    return Evaluation(total / count, sum(correct) / count if correct else None, count)


def _map(
    session: Session,
    mode: Mode,
    model: nn.Module,
    data: Data,
    loss: Callable[..., Tensor] | None,
    settings: dict[str, Any],
) -> Iterator[tuple[Tensor, Tensors]]:
    """Each batch's results, with the places of its rows in `data`."""
    if unknown := sorted(set(settings) - SETTINGS):
        raise JobError(
            f"A map job has no setting {unknown[0]!r}. It has: {', '.join(sorted(SETTINGS))}."
        )
    run = Run(session, submit(session, Job(model, train=data, loss=loss, **settings), mode))
    try:
        job = run._settled()
    except KeyboardInterrupt:  # nobody will come back for the results
        run.cancel()
        raise
    if job.end_reason is not EndReason.COMPLETED:
        raise JobError(run._early_end(job))
    for address in job.slashed:
        _log.warning("Job %d: %s was convicted, and its rows were done again.", job.id, address)
    yield from run._downloads.results(job)
