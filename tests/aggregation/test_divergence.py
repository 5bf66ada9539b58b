import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

from tdml.aggregation.divergence import (
    SAMPLE_SIZE,
    THRESHOLD,
    compare,
    divergence,
    find_suspects,
    sketch,
    start_loss_matters,
)

SIZES = {"a.weight": 9000, "a.bias": 30, "b.weight": 3000, "b.bias": 10}
STAGES = {"a.weight": 0, "a.bias": 0, "b.weight": 1, "b.bias": 1}
FORGERIES = {
    "zero": lambda delta: delta * 0,
    "mean-shift": lambda delta: delta + delta.std(),
    "gaussian": lambda delta: delta + 3 * delta.std() * noise(delta.numel(), 99).view_as(delta),
    "sign-flip": lambda delta: -delta,
    "scale": lambda delta: delta * 10,
    "nan": lambda delta: delta * math.nan,
}


def noise(size, seed):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def honest(count, sizes=SIZES):
    return [
        {
            name: noise(size, index) + noise(size, 1000 * (pipeline + 1) + index)
            for index, (name, size) in enumerate(sizes.items())
        }
        for pipeline in range(count)
    ]


def sketched(updates):
    return {p: {k: sketch(v, 7) for k, v in update.items()} for p, update in enumerate(updates)}


def suspects(updates, owners=None):
    owners = owners or {p: dict.fromkeys(update, 0) for p, update in enumerate(updates)}
    findings = compare(sketched(updates), owners)
    return find_suspects(dict.fromkeys(owners, 1.0), findings, start_loss=1.2)


def places(found):
    return [(suspicion.pipeline, suspicion.stage) for suspicion in found]


def test_a_sketch_is_small_exact_in_norm_and_fixed_by_seed_and_size():
    delta = noise(300_000, 0) * 1e25
    first = pickle.loads(pickle.dumps(sketch(delta, 1)))
    assert first.norm == pytest.approx(float(delta.double().norm()), rel=1e-12)
    assert len(first.sample) == SAMPLE_SIZE
    assert (sketch(-delta.view(300, -1), 1).sample == -first.sample).all()
    assert (sketch(delta, 2).sample != first.sample).any()


@pytest.mark.parametrize("count", [1, 2, 3, 4, 10])
def test_tiny_still_and_empty_layers_accuse_nobody(count):
    updates = honest(count, SIZES | {f"tiny{i}": 1 + i % 8 for i in range(200)})
    for pipeline, update in enumerate(updates):
        update["frozen"], update["empty"] = torch.zeros(5000), torch.zeros(0)
        update["rounding"] = noise(5000, pipeline) * 10.0 ** -(6 + pipeline)
        update["counter"] = torch.tensor(45)
    assert suspects(updates) == ()


@pytest.mark.parametrize("count", [3, 4, 10])
@pytest.mark.parametrize("attack", FORGERIES)
def test_the_forging_stage_is_named_however_its_peers_are_cut(count, attack):
    updates = honest(count)
    updates[1] |= {name: FORGERIES[attack](updates[1][name]) for name in ("b.weight", "b.bias")}
    owners = {p: STAGES if p % 2 else dict.fromkeys(STAGES, 0) for p in range(count)}
    found = suspects(updates, owners)
    assert places(found) == [(1, 1)]
    assert found[0].reason.startswith("b.")
    figures = divergence(compare(sketched(updates), owners))
    assert figures[1][0] < THRESHOLD < figures[1][1] < math.inf


def test_one_forged_layer_does_not_hide_among_many():
    updates = honest(4, {f"layer{i}": 2000 for i in range(60)})
    updates[2]["layer41"] *= 10
    (found,) = suspects(updates)
    assert (found.pipeline, found.reason.split(":")[0]) == (2, "layer41")


def test_a_stage_of_tiny_layers_is_judged_as_a_whole():
    updates = honest(4, {f"tiny{i}": 8 for i in range(200)})
    updates[3] = {name: -delta for name, delta in updates[3].items()}
    assert places(suspects(updates)) == [(3, 0)]


def test_moving_a_layer_that_the_others_leave_alone_is_suspect():
    updates = [update | {"frozen": torch.zeros(5000)} for update in honest(4)]
    updates[0]["frozen"] = noise(5000, 0)
    assert places(suspects(updates)) == [(0, 0)]


def test_two_that_differ_grossly_are_both_suspect():
    updates = honest(2)
    updates[0] = {name: delta * 10 for name, delta in updates[0].items()}
    assert places(suspects(updates)) == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([], []),
        ([0.9], []),
        ([9.0], [0]),
        ([0.5, math.nan], [1]),
        ([0.5, 0.5, 0.5, 0.55], []),
        ([0.5, 0.51, 0.49, 2.0], [3]),
        ([-3.0, -3.1, -2.9, 1.0], [3]),
        ([0.5, 9.0, 9.1, 9.2], [1, 2, 3]),
        ([0.034, 0.041, 0.134], []),  # honest members, a round after a loss of 1.15
        ([0.028, 0.034, 0.037, 0.134], []),
        ([0.028, 0.034, 0.037, 0.25], [3]),
        ([0.034, 0.041, 1.0], [2]),
    ],
)
def test_poor_losses_point_at_the_whole_pipeline(losses, expected):
    found = find_suspects(dict(enumerate(losses)), {}, start_loss=1.0)
    assert places(found) == [(pipeline, None) for pipeline in expected]


def test_the_starting_loss_is_done_without_only_where_it_cannot_raise_a_suspicion():
    draw, spared = random.Random(0), 0
    starts = math.nan, -100, -3, -1, -0.1, 0, 0.01, 0.3, 1, 3, 100
    for _ in range(300):
        middle, spread = draw.choice([-2, -0.1, 0.1, 2]), draw.choice([0.01, 0.2, 1])
        losses = {n: middle + spread * draw.gauss() ** 3 for n in range(draw.randint(1, 6))}
        if not start_loss_matters(losses):
            spared += 1
            assert not any(find_suspects(losses, {}, start_loss=start) for start in starts)
    assert spared > 50
    assert start_loss_matters({0: 0.5, 1: 0.5, 2: math.nan})


@pytest.fixture(scope="module")
def trained_rounds():
    """Each round's updates from ten honest pipelines on digits, and from three poisoned ones."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    generator = torch.Generator().manual_seed(0)
    model = {"in": noise(64 * 64, 0).view(64, 64) / 8, "out": noise(640, 1).view(64, 10) / 8}

    def train(attack=None):
        weights = [weight.clone().requires_grad_() for weight in model.values()]
        for rows in torch.randint(len(labels), (12, 64), generator=generator):
            x, y = images[rows].float() / 16, labels[rows]
            if attack == "label-flip":
                y = 9 - y
            if attack == "backdoor":
                x[:16, [0, 8, 16, 24]], y[:16] = 1, 0
            loss = F.cross_entropy((x @ weights[0]).relu() @ weights[1], y)
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                weight.data -= 0.2 * gradient
        return {name: new.detach() - model[name] for name, new in zip(model, weights, strict=True)}

    rounds = []
    for _ in range(8):
        updates = [train() for _ in range(10)]
        mean = {name: sum(update[name] for update in updates) / 10 for name in model}
        hostile = {name: [train(name) for _ in range(3)] for name in ("label-flip", "backdoor")}
        hostile["ipm"] = [{name: -0.5 * delta for name, delta in mean.items()}] * 3
        for name, forge in FORGERIES.items():
            hostile[name] = [{k: forge(v) for k, v in update.items()} for update in updates[:3]]
        rounds.append((updates, hostile))
        model = {name: model[name] + mean[name] for name in model}
    return rounds


@pytest.mark.parametrize(("count", "cheats"), [(4, 1), (10, 3)])
def test_in_real_training_exactly_the_hostile_are_suspect(trained_rounds, count, cheats):
    for number, (updates, hostile) in enumerate(trained_rounds):
        assert suspects(updates[:count]) == ()
        for attack, forged in hostile.items():
            found = suspects(forged[:cheats] + updates[cheats:count])
            assert places(found) == [(p, 0) for p in range(cheats)], (number, attack)
