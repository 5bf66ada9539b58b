"""The small form of the state that a sparse job carries."""

from functools import cache

import pytest
import torch
from msgspec import structs
from torch import nn, optim

from tdml.core import FormatError
from tdml.core.tensors import TensorSpec, unpack
from tdml.training.optimizers import OPTIMIZERS
from tdml.training.sizes import carried_state_bytes, update_bytes
from tdml.training.state_codec import StateCodec, split_residuals
from tests.end_to_end.jobs import small_job
from tests.training.harness import Trial

WIDTH, NAME = 256, "2.weight"
SETTINGS = [
    *((kind, {}) for kind in OPTIMIZERS if kind != "SGD"),
    ("SGD", {"momentum": 0.9}),
    ("Adam", {"amsgrad": True}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
]


@cache
def trial(compression="sparse"):
    torch.manual_seed(0)
    layers = nn.Linear(12, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
    model = nn.Sequential(*layers)
    optimizer = optim.AdamW(model.parameters())
    return Trial(small_job(model, optimizer=optimizer, pipelines=1, compression=compression))


def codec_for(kind, settings, shape=(WIDTH, WIDTH), dtype="float32"):
    """For a job whose one trained weight has that optimizer, shape and dtype."""
    replace, spec = structs.replace, trial().spec
    group = replace(spec.recipe.groups[0], names=(NAME,), settings=settings)
    (weight,) = (each for each in spec.program.tensors if each.name == NAME)
    program = replace(spec.program, tensors=(replace(weight, spec=TensorSpec(dtype, shape)),))
    recipe = replace(spec.recipe, optimizer=kind, groups=(group,))
    return StateCodec(replace(spec, program=program, recipe=recipe))


@cache
def place():
    return trial().tasks()[0].assignment


def descend(kind, settings, *, rounded):
    """Ten rounds on noisy gradients whose sizes lie far apart."""
    random, shape = (
        torch.Generator().manual_seed(0),
        (32, 1024) if kind == "Adafactor" else (32, 64),
    )
    weight, states = nn.Parameter(torch.ones(shape)), codec_for(kind, settings, shape)
    optimizer = getattr(optim, kind)([weight], lr=1e-3, **settings)
    sizes, first = 10 ** (-4 * torch.rand(shape, generator=random)), place()
    for round in range(1, 11):
        for _ in range(10):
            gradient = sizes * (1 + torch.randn(shape, generator=random))
            weight.grad = gradient.to_sparse(1) if kind == "SparseAdam" else gradient
            optimizer.step()
        slots = optimizer.state[weight]
        state = {f"{slot}/{NAME}": v for slot, v in slots.items() if torch.is_tensor(v)}
        stored = states.encode(state, structs.replace(first, round=round))
        for key, value in states.decode(stored) if rounded else ():
            state[key].copy_(value)
    return 1 - weight.detach(), stored, states


@pytest.mark.parametrize(("kind", "settings"), SETTINGS, ids=str)
def test_every_optimizer_goes_on_from_its_rounded_state_much_as_from_the_whole(kind, settings):
    exact, *_ = descend(kind, settings, rounded=False)
    moved, stored, states = descend(kind, settings, rounded=True)
    assert 0 < (moved - exact).norm() < 0.1 * exact.norm()
    assert (moved - exact).abs().max() < 0.5 * exact.abs().max()
    assert stored.get(f"step/{NAME}", 100) == 100
    foreseen, _ = split_residuals(states.specs(NAME))
    assert {key: TensorSpec.of(v) for key, v in stored.items() if v.ndim} == foreseen


def test_centred_rmsprop_keeps_a_positive_variance_under_a_steady_gradient():
    states = codec_for("RMSprop", {"centered": True})
    mean = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    state = {f"grad_avg/{NAME}": mean, f"square_avg/{NAME}": mean * mean * 1.0001}
    found = dict(states.decode(states.encode(state, place())))
    assert (found[f"square_avg/{NAME}"] > found[f"grad_avg/{NAME}"] ** 2).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_divisor_keeps_its_dtype_and_stays_positive_and_finite(dtype):
    limits, name = torch.finfo(dtype), str(dtype).removeprefix("torch.")
    values = torch.tensor([limits.tiny * limits.eps, 65504]).to(dtype).repeat(WIDTH, WIDTH // 2)
    states = codec_for("Adagrad", {}, dtype=name)
    stored = states.encode({f"sum/{NAME}": values}, place())
    ((_, found),) = states.decode(stored)
    assert f"sum/{NAME}" not in stored
    assert found.dtype == dtype and (found > 0).all() and found.isfinite().all()


def test_a_state_that_is_not_finite_is_kept_as_it_is():
    state = {f"{slot}/{NAME}": torch.ones(WIDTH, WIDTH) for slot in ("exp_avg", "exp_avg_sq")}
    state[f"exp_avg_sq/{NAME}"][0, 0] = torch.inf
    states = StateCodec(trial().spec)
    torch.testing.assert_close(dict(states.decode(states.encode(state, place()))), state)


@pytest.mark.parametrize("compression", [None, "int8", "sparse"])
def test_the_sizes_of_an_update_and_a_state_follow_from_the_spec(compression):
    spec, blobs = trial(compression).spec, trial(compression).blobs
    update = trial(compression).deliveries()[0].update
    assert update_bytes(spec) == sum(len(blobs.get(each)) for each in update.parts.values())
    assert carried_state_bytes(spec) == pytest.approx(len(blobs.get(update.carried)), rel=0.01)
    models = carried_state_bytes(spec) / sum(part.size_bytes for part in spec.parts)
    assert models == pytest.approx(0.55 if compression == "sparse" else 2, abs=0.03)


def without(prefix):
    return lambda stored: {key: v for key, v in stored.items() if not key.startswith(prefix)}


LEVELS = f"exp_avg.levels/{NAME}"
DAMAGE = {
    "its divisor is missing": without("exp_avg_sq."),
    "names, dtypes and shapes": without("residual.scales"),
    "dtypes and shapes": lambda stored: stored | {LEVELS: stored[LEVELS][1:]},
    "its fields": lambda stored: stored | {LEVELS: stored[LEVELS].float()},
    "there twice": lambda stored: stored | {f"exp_avg/{NAME}": torch.zeros(WIDTH, WIDTH)},
    "rounds no such": lambda stored: stored | {"exp_avg.levels/nothing": stored[LEVELS]},
    "no such tensor": lambda stored: stored | {f"sum.levels/{NAME}": stored[LEVELS]},
    "a scale": lambda stored: stored | {(k := f"exp_avg.scales/{NAME}"): -stored[k]},
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_hostile_state_is_refused(complaint):
    stored = unpack(trial().blobs.get(trial().deliveries()[0].update.carried))
    with pytest.raises(FormatError, match=complaint):
        dict(StateCodec(trial().spec).decode(DAMAGE[complaint](stored)))
