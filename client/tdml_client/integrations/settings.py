"""Putting the settings that a framework decides together with those that the user gave."""

from collections.abc import Collection, Mapping
from typing import Any

from tdml.arithmetic import PORTABLE_BITS
from tdml.core import JobError, warn
from tdml.protocol.terms import MAX_ROUNDS
from tdml_client.recipe import MAX_DEFAULT_STEPS
from tdml_client.steps import TrainingStep


def refuse_settings(given: Mapping[str, Any], names: Collection[str], owner: str) -> None:
    if name := next((name for name in names if name in given), None):
        raise JobError(f"{name} comes from {owner}. Set it there, and leave it out here.")


def refuse_precision_if_portable(given: Mapping[str, Any], setting: str, float32: str) -> None:
    """A trial of the model would blame its layers, for what one of the Trainer's settings does."""
    if str(name := given.get("arithmetic")) in PORTABLE_BITS:
        raise JobError(
            f'The Trainer has {setting}, and arithmetic="{name}" computes in float32. '
            f'Set {float32}, or use arithmetic="native".'
        )


def warn_of_micro_batches(step: TrainingStep, given: Mapping[str, Any]) -> None:
    if step.micro_weights and step.accumulation > 1 and given.get("micro_batches", 1) != 1:
        warn(
            "The script averages the losses of the batches that it accumulates, and with "
            "micro_batches the job averages those of their pieces, however many rows or labels "
            "each has. To have them agree, leave micro_batches out."
        )


def with_rounds(
    settings: dict[str, Any], interval: int | None, steps: int | None
) -> dict[str, Any]:
    """The framework validates every `interval` steps, of `steps`. Either may be unknown."""
    decides = settings.get("patience") or settings.get("keep", "last") != "last"
    if interval is None:
        return settings
    if settings.get("rounds") or settings.get("steps_per_round"):
        if decides and settings.get("steps_per_round") != interval:
            warn(
                f"The script validates every {interval:,} steps, and the job after each round. "
                "Early stopping and the best model go by rounds. To have them agree, leave out "
                "rounds and steps_per_round."
            )
        return settings
    # Several pipelines average once a round, so its length is better left to the job.
    suits = (settings.get("pipelines") or 1) == 1 and interval <= MAX_DEFAULT_STEPS
    if decides or (suits and (steps or 0) <= interval * MAX_ROUNDS):
        return settings | {"steps_per_round": interval}
    return settings


def warn_of_stopping_by(metric: str) -> None:
    warn(
        f"Early stopping watches {metric!r}, and a job can stop only by its validation loss, so "
        "it will run to its end. Pass patience= to stop it by that loss."
    )
