import math

import pytest
import torch

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.native import settings_of
from tdml.arithmetic.portable import scalars
from tdml.arithmetic.portable.definition import optimizers as kernels
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import only_backends
from tdml.arithmetic.portable.optimizers import RULES
from tdml.core import FormatError
from tdml.training.optimizers import OPTIMIZERS, StageOptimizer, named_state
from tdml.training.recipe import ParameterGroup, Recipe
from tests.arithmetic.checks import assert_same_bits, awkward
from tests.arithmetic.other_machine import OtherMachine

DECAY = {"weight_decay": 0.1}
MOMENTS = {"betas": (0.8, 0.9), "eps": 1e-3, "maximize": True}
OTHER_SETTINGS = [
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", DECAY | {"momentum": 0.9, "nesterov": True}),
    ("Adam", DECAY | MOMENTS | {"amsgrad": True}),
    ("Adam", DECAY | {"decoupled_weight_decay": True}),
    ("AdamW", DECAY | MOMENTS | {"amsgrad": True}),
    ("Adamax", DECAY | MOMENTS),
    ("NAdam", DECAY | MOMENTS | {"momentum_decay": 0.3}),
    ("NAdam", DECAY | {"decoupled_weight_decay": True}),
    ("RAdam", DECAY | MOMENTS),
    ("RAdam", DECAY | {"decoupled_weight_decay": True}),
    ("Adadelta", DECAY | {"rho": 0.7, "eps": 1e-2, "maximize": True}),
    ("Adagrad", DECAY | {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1}),
    ("Adagrad", {"maximize": True}),
    ("Adafactor", DECAY | {"beta2_decay": -0.5, "eps": (0.4, 1.0), "d": 1.1, "maximize": True}),
    ("RMSprop", DECAY | {"alpha": 0.8, "eps": 0.1, "momentum": 0.5, "centered": True}),
    ("RMSprop", {"maximize": True}),
    ("Muon", {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "eps": 9.0}),
    ("Muon", {"weight_decay": 0, "ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5)}),
    ("SparseAdam", MOMENTS),
]
SETTINGS = [*((kind, {}) for kind in OPTIMIZERS), *OTHER_SETTINGS]
STEPS, LR = 8, 0.05


def starting_weights(kind, values=noise):
    matrices = [(7, 5), (3, 9)]
    shapes = matrices if kind in ("Muon", "SparseAdam") else [*matrices, (2, 3, 4), (33,), ()]
    return {str(n): values(math.prod(s), seed=n).view(s).clone() for n, s in enumerate(shapes)}


def give_gradients(kind, weights, step, values=noise):
    for weight in weights.values():
        gradient = values(weight.numel(), seed=10 + step).view(weight.shape).to(weight.dtype)
        if kind == "SparseAdam":
            gradient[step % 3 :: 3] = 0
        weight.grad = gradient.to_sparse(1) if kind == "SparseAdam" else gradient


def portable(kind, settings, weights):
    groups = (ParameterGroup(tuple(weights), LR, settings),)
    counts = {"batch_size": 1, "rounds": 1, "steps_per_round": STEPS, "segments": 1}
    recipe = Recipe(optimizer=kind, groups=groups, arithmetic="portable", **counts)
    return StageOptimizer(recipe, weights, version=2)


def trained(kind, settings, values=noise, restart_at=None):
    weights = starting_weights(kind, values)
    optimizer = portable(kind, settings, weights)
    for step in range(STEPS if values is noise else 2):
        if step == restart_at:
            state, optimizer = optimizer.state(), portable(kind, settings, weights)
            optimizer.restore(state)
        give_gradients(kind, weights, step, values)
        optimizer.step(step)
    return dict(sorted((weights | optimizer.state()).items()))


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_an_optimizer_follows_pytorchs_in_float64(kind, settings, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # which Muon iterates in
    weights = {name: weight.double() for name, weight in starting_weights(kind).items()}
    theirs = getattr(torch.optim, kind)(weights.values(), lr=LR, **settings)
    for step in range(STEPS):
        give_gradients(kind, weights, step)
        theirs.step()
    expected, found = weights | named_state(theirs, weights), trained(kind, settings)
    margin = 1e-5 if kind == "Muon" else 1e-6
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=margin, atol=margin)


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_an_optimizer_gives_the_same_bits_anywhere_and_after_a_restart(kind, settings):
    for values in (noise, awkward):
        with only_backends(()), OtherMachine():
            expected = list(trained(kind, settings, values).values())
        assert_same_bits(list(trained(kind, settings, values, restart_at=1).values()), expected)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_portable_optimizer_has_every_setting_of_pytorchs(kind):
    assert settings_of(kind) <= set(RULES[kind].__struct_fields__)


def test_the_fused_steps_are_in_use():
    pytest.importorskip("numba")
    for kernel in (kernels.sgd_, kernels.adam_, kernels.sum_of_squares):
        assert [each.name for each in kernel.backends_on(torch.device("cpu"))] == ["fused"]


@pytest.mark.parametrize("size", [0, 1, 2049, 4097, 1_100_001])
def test_a_norm_is_the_same_from_every_backend(size):
    values, norm = noise(size), arithmetic_named("portable").norm
    with only_backends(()):
        expected = norm(values, torch.float32)
    assert norm(values, torch.float32) == expected == pytest.approx(float(values.double().norm()))


def test_what_a_portable_optimizer_cannot_use_is_refused():
    weights = starting_weights("Adam")
    for settings in ({"nesterov": True}, {"eps": "small"}, {"betas": (0.9,)}, {"lr": 1.0}):
        with pytest.raises(FormatError, match="gives Adam a setting"):
            portable("Adam", settings, weights)
    with pytest.raises(NotPortableError, match=r"model.float\(\)"):
        portable("Adam", {}, {"0": torch.ones(2).bfloat16()})
    for state, message in (
        ({"exp_avg/0": torch.ones(5)}, r"must be torch.float32\[7, 5\]"),
        ({"exp_avg/0": torch.ones(7, 5).double()}, r"is torch.float64"),
        ({"step/0": torch.tensor(math.nan)}, "cannot have taken nan steps"),
    ):
        (optimizer := portable("Adam", {}, weights)).restore(state)
        give_gradients("Adam", weights, 0)
        with pytest.raises(FormatError, match=message):
            optimizer.step(0)


def test_scalar_functions_are_near_the_c_librarys():
    for turn in (n / 37 for n in range(-80, 80)):
        assert scalars.cos_pi(turn) == pytest.approx(math.cos(math.pi * turn), abs=2e-15)
    for base, exponent in ((0.96, 0.004), (7, -0.8), (64.0, -0.5), (-2.0, 3), (0.0, 2), (0.0, 0)):
        assert scalars.power(base, exponent) == pytest.approx(base**exponent, rel=3e-16, abs=0)
    assert scalars.power(81.0, 0.5) == 9 and math.isnan(scalars.power(-2.0, 0.5))
    assert scalars.whole_power(0.999, 12345) == pytest.approx(0.999**12345, rel=1e-11)
    assert scalars.total([1e16, 1.0, 1.0]) == 1e16
