"""Checks a model through a whole job: as a node would accept it, in stages, against its loop."""

import warnings
from contextlib import contextmanager

import torch

from tdml.scheduling.validation import validate_spec
from tdml.training.parts import read_parts
from tdml_client import JobWarning
from tdml_client.terms import terms_of
from tests.graph.chain import assert_same_bits, run
from tests.training.harness import Trial, job_for, largest_gap, largest_move


@contextmanager
def as_on_a_node():
    """PyTorch then refuses kernels that are not deterministic, even on meta tensors."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def accepted(case, **settings):
    """Weight decay moves any parameter that is given zeros where the loop gives it no gradient."""
    optimizer = torch.optim.SGD(case.model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    job = job_for(case, **{"optimizer": optimizer, "micro_batches": 1, "stages": 2} | settings)
    with warnings.catch_warnings(action="ignore", category=JobWarning):
        trial = Trial(job)
    with as_on_a_node():
        validate_spec(trial.spec, terms_of(job, trial.prepared), trial.prepared.notice)
    return trial


def assert_cuts_change_no_bit(trial, case, seed=0):
    program, batch = trial.spec.program, case.batch(5)
    state = read_parts(trial.spec.parts, trial.tasks()[0].snapshot(), trial.blobs)
    whole, cut = (
        run(program, program.train, state, batch, cuts, seed) for cuts in ((), program.train.cuts)
    )
    assert_same_bits(whole, cut)


def assert_trains_as_its_loop(trial, stages=2):
    with as_on_a_node():
        trained = trial.train(stages)
    assert largest_move(trial, trained) > 1e-3
    assert largest_gap(trial.plain_loop(), trained) < 1e-5
