"""Finding out what a user's subclass does, without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tdml.core import JobError
from tdml.graph.export import tracing
from tdml.graph.export.objective import Objective, Step
from tdml.graph.export.python_state import preserved, variables_of
from tdml.graph.export.structure import Structure
from tdml_client.integrations.batches import Generators


def overridden(instance: Any, base: type) -> list[str]:
    """The methods of `base` that a subclass, or the instance itself, replaces."""
    own = [each for each in type(instance).__mro__ if each not in base.__mro__]
    names = {name for owner in (*own, instance) for name in vars(owner)}
    return sorted(n for n in names if not n.startswith("__") and callable(getattr(base, n, None)))


@contextmanager
def trying(model: nn.Module, step: Step, train: bool, what: str) -> Iterator[None]:
    """Inside, the step can be run on a real batch. Nothing of that is left in the model."""
    objective = Objective(model, step, [], Structure(()), scored=True)
    try:
        with (
            Generators().in_use(),
            preserved(variables_of(objective)),
            tracing.eager(objective, train),
        ):
            yield
    except JobError:
        raise
    except Exception as error:
        raise JobError(
            f"{what} fails on the first batch: {type(error).__name__}: {error}"
        ) from error
