"""From a job's recipe and a noised row count to a member's plan."""

from typing import TYPE_CHECKING

from tdml.core import JobError
from tdml.privacy.accounting import calibrate_noise, job_epsilon
from tdml.privacy.plan import PrivacyPlan

if TYPE_CHECKING:
    from tdml.training.recipe import Recipe


def make_plan(recipe: "Recipe", noised_rows: int, steps_taken: int | None = None) -> PrivacyPlan:
    """The plan with the least noise that keeps all of the recipe's steps within its epsilon.

    The plan's own `epsilon` is that of `steps_taken`, by default all of them.
    """
    if (asked := recipe.privacy) is None:
        raise JobError("The job does not ask for differential privacy.")
    rate = min(1.0, recipe.batch_size / noised_rows)
    noise = calibrate_noise(asked.epsilon, asked.delta, rate, recipe.total_steps)
    steps = recipe.total_steps if steps_taken is None else steps_taken
    spent = job_epsilon(rate, noise, steps, asked.delta)
    return PrivacyPlan(rows=noised_rows, sampling_rate=rate, noise_multiplier=noise, epsilon=spent)
