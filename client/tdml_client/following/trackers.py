"""Logging a job's rounds to TensorBoard, MLflow and Weights & Biases."""

import importlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias

from tdml.core import TdmlError
from tdml_client.results import Round

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

ReportTo: TypeAlias = "str | SummaryWriter | Sequence[str | SummaryWriter] | None"
Log = Callable[[dict[str, float], int], None]
"""Takes values by name, and their step."""

_ROLLBACK = "train/rollback"
"""Logged at the step that the model went back to. Its value is the first round undone."""

_WANDB_STEP = "train/global_step"
_HINTS = {"mlflow": "Check MLFLOW_TRACKING_URI; its default, SQLite, needs `pip install mlflow`. "}

_log = logging.getLogger("tdml")
_own_wandb_runs: list[Any] = []


def open_trackers(report_to: ReportTo, job_id: int, stack: ExitStack) -> Callable[[Round], None]:
    """What logs a round to each. `stack` ends the runs that this starts, and not the user's own."""
    several = isinstance(report_to, list | tuple | set)
    given: Any = report_to if several else [] if report_to is None else [report_to]
    for each in given:
        _check(each)
    logs: list[tuple[str, Log]] = []
    with ExitStack() as opening:
        for each in given:
            if not isinstance(each, str):
                logs.append(("tensorboard", _to_writer(each)))
                continue
            try:
                logs.append((each, _TRACKERS[each](f"tdml-job-{job_id}", opening)))
            except Exception as error:
                hint = _HINTS.get(each, "")
                raise TdmlError(
                    f"Cannot start a run in {each}; job {job_id} goes on. {hint}{error}"
                ) from error
        stack.push(opening.pop_all())

    def report(round: Round) -> None:
        for name, log in logs:
            try:
                log(_values_of(round), _step_of(round))
            except Exception as error:  # a tracker that is down must not end the user's loop
                _log.warning("Cannot log round %d to %s: %s", round.number, name, error)

    return report


def _check(tracker: object) -> None:
    if hasattr(tracker, "add_scalar"):
        return
    if not isinstance(tracker, str) or tracker not in _TRACKERS:
        raise TdmlError(
            f"report_to has {repr(tracker)[:80]}. Give {', '.join(map(repr, _TRACKERS))} or a "
            "SummaryWriter, or a list of them."
        )
    try:
        importlib.import_module(tracker)
    except ImportError as error:
        raise TdmlError(
            f"report_to={tracker!r} needs a package that cannot be imported ({error}). "
            f"Install it with: pip install 'tdml[{tracker}]'"
        ) from None


def _step_of(round: Round) -> int:
    if round.rollback:
        return round.rollback - 1 if round.step is None else round.step
    return round.step or round.number


def _values_of(round: Round) -> dict[str, float]:
    """Under the names that the Hugging Face Trainer uses."""
    if round.rollback:
        return {_ROLLBACK: round.rollback}
    values = {
        "eval/accuracy": round.accuracy,
        **{f"eval/{name}": value for name, value in round.metrics.items()},
        "eval/loss": round.loss,
        "train/loss": round.train_loss,
    }
    return {name: value for name, value in values.items() if value is not None}


def _to_writer(writer: Any) -> Log:
    def log(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return log


def _tensorboard(name: str, stack: ExitStack) -> Log:
    """It hides what a rollback undoes. In a user's own writer that would hide their values too."""
    from torch.utils.tensorboard import SummaryWriter

    events = importlib.import_module("tensorboard.compat.proto.event_pb2")
    # TensorBoard takes the first start for the run's own, and purges at each later one.
    writer: Any = stack.enter_context(SummaryWriter(comment=f"-{name}", purge_step=0))
    write = _to_writer(writer)

    def log(values: dict[str, float], step: int) -> None:
        if _ROLLBACK in values:
            restart = events.SessionLog(status=events.SessionLog.START)
            writer.file_writer.add_event(events.Event(step=step + 1, session_log=restart))
        write(values, step)

    return log


def _mlflow(name: str, stack: ExitStack) -> Log:
    import mlflow

    if (run := mlflow.active_run()) is None:
        run = mlflow.start_run(run_name=name)
        stack.callback(mlflow.end_run)

    def log(values: dict[str, float], step: int) -> None:
        allowed = {re.sub(r"[^\w./ -]", "_", key): value for key, value in values.items()}
        mlflow.log_metrics(allowed, step=step, run_id=run.info.run_id)

    return log


def _wandb(name: str, stack: ExitStack) -> Log:
    import wandb

    if (run := wandb.run) is None or run in _own_wandb_runs:  # that one is another job's
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "tdml"),
            name=os.environ.get("WANDB_NAME", name),
            reinit="create_new" if run else None,
        )
        _own_wandb_runs.append(run)
        stack.callback(_own_wandb_runs.remove, run)
        stack.callback(run.finish)
    for names in ("train/loss", _ROLLBACK, "eval/*"):
        run.define_metric(names, step_metric=_WANDB_STEP)

    def log(values: dict[str, float], step: int) -> None:
        # It drops a step below its own, which the user's calls to `log` may have moved on.
        run.log(values | {_WANDB_STEP: step}, step=max(step, run.step), commit=True)

    return log


_TRACKERS = {"tensorboard": _tensorboard, "mlflow": _mlflow, "wandb": _wandb}
