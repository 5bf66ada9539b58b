"""Rounding that can be repeated after every round."""

import numpy as np
import pytest
import torch

from tdml.compression.rounding import Logarithmic, Signed, dither
from tdml.core import FormatError, derive_seed, digest_of
from tdml.core.tensors import TensorSpec, pack

ROUNDINGS = [Signed(4), Signed(8), Logarithmic()]


def rounded(rounding, values, round=1):
    return rounding.unpack(rounding.pack(values, dither(derive_seed(round))), values.size)


def sample(rounding, size=70_001):
    """More than one chunk, and a last block that is not full."""
    values = np.random.RandomState(0).standard_normal(size).astype(np.float32)
    return values * values if rounding == Logarithmic() else values


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
def test_the_size_alone_fixes_the_layout_and_zero_stays_zero(rounding):
    values = sample(rounding)
    values[::3] = values[512:1024] = 0
    packed = rounding.pack(values, dither(0))
    assert {key: TensorSpec.of(each) for key, each in packed.items()} == rounding.specs(values.size)
    assert not rounding.unpack(packed, values.size)[values == 0].any()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_signed_value_moves_by_less_than_one_level_and_never_changes_sign(bits):
    values = sample(Signed(bits))
    found = rounded(Signed(bits), values)
    assert np.abs(found - values).max() < 1.01 * np.abs(values).max() / (2 ** (bits - 1) - 1)
    assert (found * values >= 0).all()


@pytest.mark.parametrize(("octaves", "error"), [(1, 2**-7), (12, 2**-4), (60, 2**-2)])
def test_a_divisor_is_as_exact_as_the_range_of_its_block_allows(octaves, error):
    values = np.exp2(-octaves * np.random.RandomState(0).rand(4096)).astype(np.float32)
    assert np.abs(rounded(Logarithmic(), values) / values - 1).max() <= error


def test_a_positive_divisor_stays_positive_however_small():
    values = np.float32([1e-45, 1e-38, 1e-30, 1e15] * 64 + [1e-45] * 256)
    found = rounded(Logarithmic(), values)
    assert (found >= 0.75 * values).all() and (found > 0).all() and np.isfinite(found).all()


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
def test_values_that_no_step_touches_come_to_rest(rounding):
    values = sample(rounding, 4096)
    for round in range(20):
        values = rounded(rounding, values, round)
    assert np.array_equal(rounded(rounding, values, 20), values)


@pytest.mark.parametrize("rounding", [Signed(4), Logarithmic()], ids=str)
@pytest.mark.parametrize("target", [0.2, 0.8])
def test_an_average_that_moves_far_less_than_a_level_in_a_round_still_arrives(rounding, target):
    exact = np.full(1024, 0.5, np.float32)
    exact[::256], exact[1::256] = 1, 1e-12  # which keep the levels coarse
    moving, values = exact == 0.5, exact.copy()
    for round in range(500):
        for each in (exact, values):
            each[moving] += 0.002 * (target - each[moving])
        values = rounded(rounding, values, round)
    assert values[moving].mean() == pytest.approx(exact[moving].mean(), abs=0.01)
    assert (values - exact)[moving].std() < 0.15


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e30])
def test_what_cannot_be_rounded_is_never_hidden(rounding, odd):
    values = sample(rounding)
    values[-1] = odd
    assert rounding.pack(values, dither(0)) is None


def test_a_negative_divisor_is_not_rounded():
    assert Logarithmic().pack(np.float32([1, -1e-30]), dither(0)) is None


@pytest.mark.parametrize(
    ("rounding", "field", "value"),
    [
        *((Signed(4), "scales", value) for value in (-1, torch.nan, torch.inf, 1e30)),
        *((Logarithmic(), "shifts", value) for value in (0, 22, 255)),
        *((Logarithmic(), "floors", value) for value in (-1, 0, 32767)),
    ],
    ids=str,
)
def test_a_hostile_block_is_refused(rounding, field, value):
    packed = rounding.pack(sample(rounding, 1000), dither(0))
    packed[field][-1] = value
    with pytest.raises(FormatError, match=field[:-1]):
        rounding.unpack(packed, 1000)


def test_the_bits_are_the_same_on_every_machine():
    values = np.random.RandomState(0).randint(1, 2**24, 70_001).astype(np.float32) / 2**30
    packed = (each.pack(values * values, dither(1)) for each in ROUNDINGS)
    assert digest_of(piece for each in packed for piece in pack(each))[:16] == "d34bffe3537dd84a"
