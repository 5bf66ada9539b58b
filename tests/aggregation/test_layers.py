"""A sparse layer gives the bits of the dense tensor that it stands for."""

import math

import numpy as np
import pytest
import torch

from tdml.aggregation.divergence import sketch
from tdml.aggregation.layers import SparseLayer, dense
from tdml.aggregation.rules import RULES, apply_update, combine, outer_step, shrink, squared_norm
from tdml.arithmetic import NAMES, arithmetic_named
from tdml.core.tensors import pack

SHAPE = torch.Size((300, 401))


def layer(seed, count=9000, spread=1.0, odd=(), dtype=torch.bfloat16):
    """`spread` is the deviation of the logarithms of its magnitudes."""
    generator = np.random.default_rng(seed)
    positions = np.sort(generator.choice(SHAPE.numel(), count, replace=False))
    values = generator.choice([-1e-3, 1e-3], count) * generator.lognormal(0, spread, count)
    values[: len(odd)] = odd
    return SparseLayer(SHAPE, positions, torch.from_numpy(values).to(dtype).float())


def bits(tensor):
    return b"".join(pack({"": tensor}))


LAYERS = {
    "usual": layer(0, spread=0.3),
    **{f"spread {each}": layer(1, spread=each) for each in (1, 1.5, 2, 3, 8)},
    "float32": layer(2, spread=0.3, dtype=torch.float32),
    "zeros": layer(3, odd=(0.0, -0.0)),
    "subnormal": layer(4, count=3, odd=(1e-40, -3e-39, 9e-41)),
    "not finite": layer(5, odd=(math.inf, math.nan)),
    "empty": layer(6, count=0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_its_norm_and_sketch_are_the_dense_ones(name):
    sparse, whole = LAYERS[name], dense(LAYERS[name])
    for arithmetic in map(arithmetic_named, NAMES[:2]):
        assert squared_norm(sparse, arithmetic).hex() == squared_norm(whole, arithmetic).hex()
    ours, theirs = sketch(sparse, 7), sketch(whole, 7)
    assert (ours.norm.hex(), ours.size) == (theirs.norm.hex(), theirs.size)
    assert bits(ours.sample) == bits(theirs.sample)


def test_a_sum_is_called_exact_only_if_it_cannot_round():
    assert LAYERS["usual"].exact_squared_norm and LAYERS["subnormal"].exact_squared_norm
    for name in ("spread 8", "float32", "not finite"):
        assert LAYERS[name].exact_squared_norm is None


@pytest.mark.parametrize("weights", [None, [3.0, 0.0, 7.1, 2.0**53]])
@pytest.mark.parametrize("rule", RULES)
def test_their_aggregate_is_the_dense_one(rule, weights):
    layers = [LAYERS[name] for name in ("usual", "spread 1", "spread 8", "zeros")]

    def merged(first, *rest):
        return bits(combine(rule, [shrink(first, None, 0.3), *rest], trim=1, weights=weights))

    assert merged(*layers) == merged(*map(dense, layers))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["usual", "zeros", "empty"])
def test_applying_it_is_a_plain_outer_step(name, dtype):
    start, sparse = torch.randn(SHAPE).to(dtype), LAYERS[name]
    start[:10] = -0.0
    expected, _ = outer_step(start, dense(sparse), None, 0)
    assert bits(apply_update(start, sparse)) == bits(expected)
