import math

import pytest
import torch

from tdml.privacy.noise import GRID_BITS, SecretRandom, noised_count
from tests.privacy.members import seeded


def noised(values, deviation, random):
    values = values.double().clone()
    random.add_noise(values, deviation)
    return values


@pytest.mark.parametrize("deviation", [1e-10, 0.7, 3e12])
def test_the_noise_is_gaussian_with_the_stated_spread(deviation):
    count = 200_000
    draws = (noised(torch.zeros(count), deviation, seeded(0)) / deviation).sort().values
    assert float(draws.std()) == pytest.approx(1, abs=0.01)
    gap = torch.special.ndtr(draws) - torch.arange(count) / count
    assert gap.abs().max() < 2 / math.sqrt(count) + 2**-GRID_BITS / 4


def test_the_values_that_a_noised_sum_can_take_do_not_depend_on_the_sum():
    for true in (0.0, -1e-30, 1 / 3, math.pi * 1e3):
        sums = noised(torch.full((50_000,), true, dtype=torch.float64), 1.5, seeded(1))
        assert torch.equal(sums * 2**GRID_BITS, (sums * 2**GRID_BITS).round())
        assert not sums[sums == 0].signbit().any()


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_the_generators_extremes_give_finite_noise_and_rows_that_exist(byte):
    random = SecretRandom(lambda count: byte * count)
    assert noised(torch.zeros(4), 1.0, random).isfinite().all()
    assert set(random.sample(50, 0.3)) <= set(range(50))


def test_seeding_pytorch_does_not_repeat_a_members_draws():
    def draws():
        torch.manual_seed(0)
        random = SecretRandom()
        return noised(torch.zeros(64), 1, random).tolist(), random.sample(999, 0.5), random.seeds(2)

    assert all(first != second for first, second in zip(draws(), draws(), strict=True))


def test_each_row_is_sampled_at_the_rate_and_apart_from_the_others():
    random, rows, rate, steps = seeded(2), 40, 0.2, 4000
    drawn = torch.zeros(steps, rows)
    for step in range(steps):
        drawn[step, random.sample(rows, rate)] = 1
    assert (drawn.mean(0) - rate).abs().max() < 0.025
    assert (drawn.T.corrcoef() - torch.eye(rows)).abs().max() < 0.07
    assert float(drawn.sum(1).var()) == pytest.approx(rows * rate * (1 - rate), rel=0.1)


def test_a_large_sample_reaches_the_last_rows_and_takes_none_twice():
    drawn = seeded(3).sample(100_000, 0.5)
    assert drawn == sorted(set(drawn))
    assert (len(drawn), drawn[-1]) == pytest.approx((50_000, 99_999), rel=0.01)


def test_a_noised_count_has_its_spread_and_is_never_below_one():
    random = seeded(4)
    counts = torch.tensor([noised_count(1000, 32, random) for _ in range(500)]).double()
    assert (float(counts.mean()), float(counts.std())) == pytest.approx((1000, 32), abs=4)
    assert min(noised_count(2, 32, random) for _ in range(20)) == 1
