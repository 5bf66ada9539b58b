"""What a model does outside its tensors is refused by name, or shown to be harmless."""

import copy
import itertools
import logging
import random
import secrets
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.core import JobError, JobWarning
from tdml.graph.export.hooks import check_hooks
from tests.graph import zoo
from tests.graph.export.test_export import around, assert_trains_like_eager

STEPS = 0
RARELY = 1e-9


def with_attributes(step, **attributes):
    case = around(step)
    vars(case.model[1]).update(attributes)
    return case


DRAWS = {
    "random": lambda _, x: -x if random.random() < RARELY else x,
    "choice": lambda _, x: x * random.choice([1, 1]),
    "numpy": lambda _, x: -x if np.random.rand() < RARELY else x,
    "beta": lambda _, x: -x if np.random.beta(0.2, 0.2) > 2 else x,
    "fresh generator": lambda _, x: -x if np.random.default_rng().random() < RARELY else x,
    "secrets": lambda _, x: -x if secrets.randbelow(2**60) == 0 else x,
    "own Random": lambda self, x: -x if self.python.random() < RARELY else x,
    "own Generator": lambda self, x: -x if self.numpy.random() < RARELY else x,
    "own RandomState": lambda self, x: -x if self.legacy.rand() < RARELY else x,
    "only in training": lambda self, x: -x if self.training and random.random() < RARELY else x,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_outside_pytorch_is_refused_though_it_changed_nothing(name):
    own = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    with pytest.raises(JobError, match="layer '1': it draws random numbers"):
        with_attributes(DRAWS[name], legacy=np.random.RandomState(0), **own).export()


def late_attribute(self, x):
    self.calls += 1
    return -x if self.calls > 10_000 else x


def late_item(self, x):
    self.table["calls"] += 1
    return x * min(1, 10_000 / self.table["calls"])


def late_field(self, x):
    self.box.calls += 1
    return -x if self.box.calls % 10_000 == 0 else x


def late_global(self, x):
    global STEPS
    STEPS += 1
    return -x if STEPS > 10_000 else x


def late_history(self, x):
    self.history.append(1)
    return -x if len(self.history) > 10_000 else x


def late_counter(self, x):
    return -x if next(self.counter) > 10_000 else x


def late_nested(self, x):
    self.tables[0]["calls"] += 1
    return -x if self.tables[0]["calls"] > 10_000 else x


def late_slot(self, x):
    self.slotted.calls += 1
    return -x if self.slotted.calls > 10_000 else x


@dataclass(slots=True)
class Slotted:
    calls: int = 0


def late_tensor(self, x):
    self.constant += 1e-12
    return x * self.constant


def last_batch(self, x):
    before, self.constant = self.constant, x.detach().mean(0)
    return x + 1e-12 * before


LATE = {
    "calls": late_attribute,
    "table.calls": late_item,
    "box.calls": late_field,
    "STEPS": late_global,
    "history": late_history,
    "counter": late_counter,
    "tables.calls": late_nested,
    "slotted.calls": late_slot,
    "schedule": lambda self, x: x * next(self.schedule),
    "optimizer": lambda self, x: x * self.optimizer.param_groups[0]["lr"],
    "constant": late_tensor,
    "'constant": last_batch,
}


def remembering(step):
    held = {"table": {"calls": 0}, "box": SimpleNamespace(calls=0), "history": []}
    held |= {"tables": [{"calls": 0}], "slotted": Slotted(), "schedule": itertools.cycle([1])}
    held["optimizer"] = torch.optim.SGD(nn.Linear(1, 1).parameters())
    return with_attributes(step, counter=itertools.count(), **held)


@pytest.mark.parametrize("name", LATE)
def test_a_value_that_changes_each_step_is_refused_though_it_would_matter_only_later(name):
    case = remembering(LATE[name])
    with pytest.raises(JobError, match=f"layer '1': it remembers .*{name}' changes"):
        case.export()
    layer = case.model[1]
    assert (layer.calls, layer.table["calls"], layer.box.calls, layer.history, STEPS) == (
        0,
        0,
        0,
        [],
        0,
    )


def test_a_loss_that_counts_its_calls_is_refused():
    calls = 0

    def annealed(output, target):
        nonlocal calls
        calls += 1
        return F.cross_entropy(output, target) * (2 if calls > 10_000 else 1)

    with pytest.raises(JobError, match=r"layer '\(loss\)'.*'calls' changes"):
        around(inner=nn.Tanh(), loss=annealed).export()


def keeps_notes(self, x):
    self.calls += 1
    self.table["calls"] += x.shape[1]
    self.history.append(f"{self.calls:5d}")
    if self.calls % 100 == 0:
        logging.getLogger(__name__).debug("Step %d", self.calls)
    return x


def uses_a_scratch_list(self, x):
    self.history.clear()
    self.history.extend([x, 2 * x])
    return sum(self.history)


def fills_a_cache(self, x):
    if self.box.calls < x.shape[1]:
        self.box.calls = x.shape[1]
    return x / self.box.calls


@pytest.mark.parametrize("step", [keeps_notes, uses_a_scratch_list, fills_a_cache])
def test_tallies_logs_and_caches_are_no_obstacle(step):
    case = remembering(step)
    with warnings.catch_warnings(action="error", category=JobWarning):
        program, state = case.export()
    assert (case.model[1].history, case.model[1].table) == ([], {"calls": 0})
    assert_trains_like_eager(case, program, state)


def test_a_forward_hook_that_collects_features_is_no_obstacle():
    case, features = around(inner=nn.Tanh()), []
    case.model[0].register_forward_hook(lambda _, __, output: features.append(output.detach()))
    program, state = case.export()
    assert not features
    assert_trains_like_eager(case, program, state)


def centres_on_the_first_batch(self, x):
    if self.first is None:
        self.first = x.detach().mean(0)
    return x - self.first


def keeps_a_stale_weight(self, x):
    if self.first is None:
        self.first = self.inner.weight.detach().clone()
    return self.inner(x) @ self.first


@pytest.mark.parametrize("step", [centres_on_the_first_batch, keeps_a_stale_weight])
def test_the_trial_steps_catch_what_is_computed_once_and_kept(step):
    case = around(step, nn.Linear(8, 8))
    case.model[1].first, before = None, copy.deepcopy(case.model.state_dict())
    with pytest.raises(JobError, match="in step 2 of a trial"):
        case.export()
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, torch.Tensor.t])
def test_a_second_name_for_a_parameters_memory_is_refused(alias):
    case = around(lambda self, x: self.inner(x) @ self.tied, nn.Linear(8, 8))
    case.model[1].tied = alias(case.model[1].inner.weight)
    with pytest.raises(JobError, match=r"layer '1'.*shares its memory with a parameter"):
        case.export()


def test_a_trained_buffer_that_no_state_dict_holds_is_refused_if_predictions_need_it():
    def centred(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre if self.training or self.always else x

    case = with_attributes(centred, always=False)
    case.model[1].register_buffer("centre", torch.zeros(8), persistent=False)
    assert_trains_like_eager(case, *case.export())
    case.model[1].always = True
    with pytest.raises(JobError, match=r"layer '1'.*'1.centre'.*persistent=True"):
        case.export()


BACKWARD_HOOKS = {
    "zeroing": lambda layer: layer.weight.register_hook(lambda g: g * 0),
    "clamping far out": lambda layer: layer.weight.register_hook(lambda g: g.clamp(-1e3, 1e3)),
    "before a module": lambda layer: layer.register_full_backward_pre_hook(
        lambda _, g: (g[0] * 0,)
    ),
    "after a module": lambda layer: layer.register_full_backward_hook(lambda _, g, __: (-g[0],)),
}


@pytest.mark.parametrize("name", BACKWARD_HOOKS)
def test_a_hook_that_changes_gradients_is_refused(name):
    case = around(inner=nn.Linear(8, 8))
    BACKWARD_HOOKS[name](case.model[1].inner)
    with pytest.raises(JobError, match=r"layer '1.inner.*changes gradients with a hook"):
        case.export()


def halve_the_rate(optimizer, *_):
    optimizer.param_groups[0]["lr"] /= 2


LATER_HOOKS = {
    "zeroing": lambda w, _: w.register_post_accumulate_grad_hook(lambda p: p.grad.zero_() and None),
    "dropping": lambda w, _: w.register_post_accumulate_grad_hook(
        lambda p: setattr(p, "grad", None)
    ),
    "before a step": lambda w, o: o.register_step_pre_hook(lambda *_: w.grad.clamp_(-9, 9)),
    "clamping weights": lambda w, o: o.register_step_post_hook(lambda *_: w.data.clamp_(-9, 9)),
    "replacing weights": lambda w, o: o.register_step_post_hook(
        lambda *_: setattr(w, "data", w * 2)
    ),
    "changing the rate": lambda _, o: o.register_step_post_hook(halve_the_rate),
}


@pytest.mark.parametrize("name", LATER_HOOKS)
def test_a_hook_after_the_backward_pass_is_refused_if_it_changes_anything(name):
    model = nn.Linear(3, 2)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.5), model.weight.detach().clone()
    LATER_HOOKS[name](model.weight, optimizer)
    with pytest.raises(JobError, match=r"hook.* changes gradients, weights or the optimizer"):
        check_hooks(model, optimizer)
    assert torch.equal(model.weight, before)
    assert (model.weight.grad, optimizer.param_groups[0]["lr"]) == (None, 0.5)


def test_hooks_that_only_look_are_accepted_with_a_warning():
    case, seen = around(inner=nn.Linear(8, 8)), []
    weight, optimizer = case.model[0].weight, torch.optim.SGD(case.model.parameters())
    weight.register_hook(lambda gradient: seen.append(gradient.norm()))
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.grad.norm().item()))
    with pytest.warns(JobWarning, match="The optimizer's hook, and 1 more, will not run"):
        check_hooks(case.model, optimizer)
    assert_trains_like_eager(case, *case.export())


def test_pytorchs_own_warning_reaches_the_user_once():
    case = zoo.Case(
        nn.Linear(8, 1), F.mse_loss, lambda n: {"0": torch.randn(n, 8), "1": torch.randn(n)}
    )
    with pytest.warns(UserWarning, match="incorrect results due to broadcasting") as caught:
        case.export()
    assert len(caught) == 1


def test_autocast_for_another_device_is_not_dropped_in_silence():
    def mixed(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return self.inner(x)

    with pytest.warns(UserWarning) as caught:
        around(mixed, nn.Linear(8, 8)).export()
    (ours,) = (str(each.message) for each in caught if each.category is JobWarning)
    assert ours.startswith("Layer '1' uses autocast for \"cuda\"")


def buffers_of(case):
    return {tensor.name for tensor in case.export()[0].tensors if tensor.role == "buffer"}


def test_a_layer_left_in_eval_mode_stays_so_and_is_named_if_it_has_weights_to_train():
    case = around(inner=nn.BatchNorm1d(8))
    case.model[1].eval()
    with pytest.warns(JobWarning, match="Layer '1' has weights to train, and is in eval mode"):
        assert not buffers_of(case)
    with warnings.catch_warnings(action="error", category=JobWarning):
        case.model[1].requires_grad_(False)
        assert not buffers_of(case)
        case.model.eval()
        assert "1.inner.running_mean" in buffers_of(case)


def test_a_loss_left_in_eval_mode_stays_so():
    class Perceptual(nn.Sequential):
        def forward(self, output, target):
            return F.cross_entropy(super().forward(output), target)

    case = around(inner=nn.Tanh(), loss=Perceptual(nn.BatchNorm1d(3, affine=False)).eval())
    case.model.eval()
    assert not buffers_of(case)


def test_a_large_model_gets_a_shorter_trial_that_still_compares_gradients(monkeypatch):
    monkeypatch.setattr("tdml.graph.export.compare.SMALL_BYTES", 1000)
    case = around(inner=nn.Linear(8, 64))
    case.model[2] = nn.Linear(64, 3)
    assert_trains_like_eager(case, *case.export())
    case.model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e3, 1e3))
    with pytest.raises(JobError, match="changes gradients with a hook"):
        case.export()
