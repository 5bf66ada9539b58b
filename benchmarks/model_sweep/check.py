"""One model through a job, as a node would check, probe and run it, beside the user's own loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from tdml.graph.operators import is_random
from tdml.proof.probe import Probe, run_probe
from tdml.scheduling.validation import validate_spec
from tdml.training.batching import shapes_in
from tdml_client import Job
from tdml_client.terms import terms_of
from tests.graph.jobs import as_on_a_node
from tests.training.harness import Trial, largest_gap, largest_move

TOLERANCE = 2e-3
"""Of the largest change that training makes to a weight."""


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batches: list[Any]
    """Dicts for a model with its own loss, and otherwise inputs and a target."""
    loss: Callable[..., torch.Tensor] | None = None

    def loss_on(self, batch: Any) -> torch.Tensor:
        if self.loss is None:
            return self.model(**batch).loss
        return self.loss(self.model(*batch[:-1]), batch[-1])


def check(workload: Workload, arithmetic: str = "native") -> str:
    """Raises `JobError` if the model is refused, and `AssertionError` if the job differs."""
    model, loader = workload.model.train(), DataLoader(workload.batches, batch_size=None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)
    settings = {"epochs": 1, "rounds": 1, "pipelines": 1, "stages": 2, "micro_batches": 1}
    job = Job(
        model,
        train=loader,
        validation=loader,
        loss=workload.loss,
        optimizer=optimizer,
        arithmetic=arithmetic,
        **settings,
    )
    trial = Trial(job)
    spec = trial.spec
    with as_on_a_node():
        validate_spec(spec, terms_of(job, trial.prepared), trial.prepared.notice)
        for stage in range(2):
            shape = min(shapes_in(spec.recipe, spec.shards))
            run_probe(spec, Probe(trial.cuts(2), stage, ((shape,),)), "cpu")
        trained = trial.train(stages=2)
        if not (move := largest_move(trial, trained)) > 0:
            raise AssertionError(f"Training moves the weights by {move}.")
        if largest_gap(trained, trial.train(stages=2)) != 0:
            raise AssertionError("A second run gives other bits.")
    note = "; its rows are coupled" * spec.program.coupled
    if any(map(is_random, spec.program.train.nodes)):
        # A job seeds each draw on its own. The export has compared steps that draw the same.
        how = "compared step by step" if arithmetic == "native" else "only run twice"
        return f"random, so {how}{note}"
    for batch in loader:
        optimizer.zero_grad()
        workload.loss_on(batch).backward()
        optimizer.step()
    if not (gap := largest_gap(model.state_dict(), trained) / move) < TOLERANCE:
        raise AssertionError(f"The weights differ from the loop's by {gap:.1e} of their change.")
    return f"within {gap:.0e} of the change{note}"
