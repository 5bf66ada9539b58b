"""An `if` on a tensor's value, as in LayerDrop, skips in a job what it skips in the loop."""

import random
import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.core import JobError
from tdml.graph.export import paths
from tdml.graph.runtime.stage import Stage
from tdml.graph.shapes import BatchShape
from tdml.proof.probe import Probe, run_probe
from tests.graph import routers, zoo
from tests.graph.chain import run
from tests.graph.jobs import accepted, assert_cuts_change_no_bit, assert_trains_as_its_loop
from tests.training.harness import largest_gap


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Stack(nn.Module):
    def __init__(self, step, depth=3, layer=None):
        super().__init__()
        layer = layer or (lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()))
        self.step, self.first, self.last = step, nn.Linear(8, 8), nn.Linear(8, 3)
        self.gain = 1.0
        self.layers = nn.ModuleList(layer() for _ in range(depth))

    def forward(self, x):
        return self.last(self.step(self, self.first(x)))


def case_of(step, **settings):
    return zoo.Case(Stack(step, **settings), F.cross_entropy, zoo.classes(8))


def continues(self, x):
    for layer in self.layers:
        if self.training and torch.rand([]) < 0.5:
            continue
        x = x + layer(x)
    return x


def by_item_and_keeping_all(self, x):
    states = []
    for layer in self.layers:
        if not self.training or torch.rand(1).item() > 0.5:
            x = layer(x)
        states.append(x)
    return torch.stack(states).mean(0)


def by_one_draw_with_an_else(self, x):
    draws = torch.rand(len(self.layers)) if self.training else [1] * len(self.layers)
    for layer, draw in zip(self.layers, draws, strict=True):
        x = layer(x) + 1 if draw > 0.5 else x * torch.tensor(0.5)
    return x


LAYER_DROPS = {
    "continue": lambda: case_of(continues),
    "item": lambda: case_of(by_item_and_keeping_all),
    "else": lambda: case_of(by_one_draw_with_an_else),
    "around experts": lambda: case_of(
        continues, depth=2, layer=lambda: routers.Mixture(routers.by_nonzero_skipping)
    ),
}


@pytest.mark.parametrize(
    "name",
    ["continue", "item", "else", pytest.param("around experts", marks=pytest.mark.exhaustive)],
)
def test_layer_drop_trains_as_a_loop_that_draws_the_same(name):
    case, drawn, draw = LAYER_DROPS[name](), [], Stage._draw
    trial = accepted(case, steps_per_round=6)
    for seed in range(3):
        assert_cuts_change_no_bit(trial, case, seed)

    def recording(*arguments):
        drawn.append(draw(*arguments))
        return drawn[-1]

    with patch.object(Stage, "_draw", recording):
        trained = trial.train()
    assert {bool(n < 0.5) for each in drawn for n in each.flatten()} == {True, False}
    assert largest_gap(trained, trial.train(stages=2)) == 0
    with patch.object(torch, "rand", side_effect=drawn):
        assert largest_gap(trial.plain_loop(), trained) < 1e-5


def test_the_probe_tries_a_layer_that_its_own_draws_skip():
    def rarely(self, x):
        return self.layers[0](x[:, None]).sum(1) if torch.rand([]) < 1e-9 else x

    trial = accepted(case_of(rarely, depth=1, layer=lambda: nn.Conv1d(1, 2, 3, padding=1)))
    probe = Probe(trial.cuts(1), 0, ((BatchShape(8),),))
    digest = run_probe(trial.spec, probe, "cpu")
    assert run_probe(trial.spec, probe, "cpu") == digest
    with RoundingOtherwise():
        assert run_probe(trial.spec, probe, "cpu") != digest


class RoundingOtherwise(torch.overrides.TorchFunctionMode):
    """A machine whose convolutions differ in the last bits."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * (1 + 2**-22) if "conv1d" in func.__name__ else result


def test_more_layers_take_no_more_traces(monkeypatch):
    # A draw by some other thread would add traces, which find out whose it was.
    monkeypatch.setattr(paths, "_generators", tuple)
    with patch.object(paths, "trace", wraps=paths.trace) as tracing:
        program, _ = case_of(continues, depth=7, layer=lambda: nn.Linear(8, 8)).export()
    assert tracing.call_count == 4 + 1
    assert len(program.train.cuts) >= 7


def test_a_branch_on_the_batch_follows_the_data_and_couples_its_rows():
    trial = accepted(
        case_of(lambda _, x: x if x[0, 0] > 0 else -x.exp(), depth=0), steps_per_round=6
    )
    assert trial.spec.program.coupled
    assert_trains_as_its_loop(trial)


def checks_its_input(_, x):
    if not x.isfinite().all() or (x > 1e9).any():
        raise ValueError("bad input")
    if x.isnan().any():
        print("NaN")
    return x


def test_a_check_that_only_raises_or_logs_leaves_nothing_in_the_graph():
    program, _ = case_of(checks_its_input, depth=0).export(execution_version=1)
    assert [node.op for node in program.eval.nodes].count("linear.default") == 2
    assert program.least_version == 1


def until_small(_, x):
    while x.abs().max() > 0.1:
        x = x / 2
    return x


def counts_what_it_keeps(self, x):
    kept = 1
    for layer in self.layers:
        if torch.rand([]) < 0.5:
            x, kept = layer(x), kept + 1
    return x / kept


def collects(self, x):
    return torch.stack([x] + [layer(x) for layer in self.layers if torch.rand([]) < 0.5]).sum(0)


def stops_early(self, x):
    for layer in self.layers:
        if torch.rand([]) < 0.5:
            break
        x = layer(x)
    return x


def never_twice_running(self, x):
    skipped = False
    for layer in self.layers:
        skip = bool(torch.rand([]) < 0.5)
        x, skipped = x if skip and not skipped else layer(x), skip
    return x


@pytest.mark.parametrize(
    "step", [until_small, counts_what_it_keeps, collects, stops_early, never_twice_running]
)
def test_control_flow_that_a_graph_cannot_hold_is_refused(step):
    with pytest.raises(JobError, match="its control flow depends on the values"):
        case_of(step).export()


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def sets_a_number(self, x):
    if x.sum() > 1e9:
        self.gain = 0.1
    return x * self.gain


def freezes(self, x):
    if x.sum() > 1e9:
        self.first.requires_grad_(False)
    return x


def never_skips_both(_, x):
    skipped, again = False, x.mean() < 1e9
    if x.sum() > 1e9:
        skipped = True
    else:
        x = x.sin().tanh()
    if again or skipped:
        x = x.cos().tanh()
    return x


HIDDEN = {
    "draws random numbers": lambda _, x: x * np.random.beta(1, 1) if x.sum() > 1e9 else x,
    "numbers from Python": lambda _, x: x * random.uniform(0, 1) if x.sum() > 1e9 else x,
    "custom autograd Function": lambda _, x: Reversing.apply(x) * 2 if x.sum() > 1e9 else x,
    "'gain' changes from step to step": sets_a_number,
    "changes requires_grad": freezes,
    "control flow depends": never_skips_both,
    "changes gradients": lambda _, x: Reversing.apply(x) if torch.rand([]) < 0.01 else x,
}


@pytest.mark.parametrize("message", HIDDEN)
def test_what_cannot_travel_is_found_in_a_branch_that_is_rarely_taken(message):
    with pytest.raises(JobError, match=message):
        case_of(HIDDEN[message], depth=0).export()


def test_another_threads_draws_are_not_taken_for_the_models():
    def trace(*arguments):
        (thread := threading.Thread(target=random.random)).start()
        thread.join()
        return real(*arguments)

    real = paths.trace
    with patch.object(paths, "trace", trace):
        case_of(continues, depth=1).export()


def test_version_1_refuses_a_branch():
    with pytest.raises(JobError, match="on a condition, which needs execution version 2"):
        case_of(continues, depth=1).export(execution_version=1)


def test_a_skipped_layer_gets_no_gradient():
    case = case_of(continues, depth=1)
    (program, state), batch = case.export(), case.batch(4)
    passes = (run(program, program.train, state, batch, seed=seed) for seed in range(8))
    assert {"layers.0.0.weight" in each.gradients for each in passes} == {True, False}


def test_a_number_from_the_data_may_divide_though_a_dry_run_makes_it_up():
    case_of(lambda _, x: x * (1 / (torch.ones_like(x).long().sum().item() - 1)), depth=0).export()
