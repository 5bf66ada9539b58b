"""The seeds are fixed. Each bound would fail by chance about once in 100,000 choices of seed."""

import math

import pytest
import torch

from tdml.arithmetic.portable import random_stream
from tdml.arithmetic.portable.definition import random
from tdml.arithmetic.portable.kernel import only_backends
from tests.arithmetic.checks import assert_same_bits, portable

COUNT = 1 << 17
BLANK = torch.zeros(COUNT)


@pytest.fixture(autouse=True)
def _seeded():
    with random_stream.seeded(1):
        yield


def assert_even(cells, count):
    """Pearson's test, which also fails counts that are too even to be random."""
    seen = torch.bincount(cells.flatten().long(), minlength=count).double()
    statistic = float(((seen - seen.mean()) ** 2).sum() / seen.mean())
    spread = 2 / (9 * (count - 1))  # by Wilson and Hilferty, the cube root is nearly normal
    assert abs((statistic / (count - 1)) ** (1 / 3) - 1 + spread) < 4.5 * math.sqrt(spread)


def nibbles(words, shift):
    return (words >> shift) & 15


def test_the_words_are_those_that_the_manual_defines():
    def word(place, key):
        x = (place + key) * 0x7FEB352D % 2**32
        x = (x ^ x >> 16 ^ key >> 32) * 0x846CA68B % 2**32
        x = (x ^ x >> 15) * 0x7FEB352D % 2**32
        return x ^ x >> 16

    for key in (0, 2**63 - 1, 0x12345678FFFFFFF0):
        found = random.words([40], key, None).long() % 2**32
        assert found.tolist() == [word(place, key) for place in range(40)]


@pytest.mark.parametrize("shift", [0, 8, 16, 28])
def test_words_depend_neither_on_their_neighbours_nor_on_other_draws(shift):
    first, second = (random.words([COUNT], random_stream.next_key(), None) for _ in range(2))
    assert_even(nibbles(first, shift) * 16 + nibbles(second, shift), 256)
    for lag in (1, 2, 64, 768, 1024, 65_536):
        pairs = first[: COUNT // (2 * lag) * 2 * lag].view(-1, 2, lag)
        assert_even(nibbles(pairs[:, 0], shift) * 16 + nibbles(pairs[:, 1], shift), 256)


@pytest.mark.parametrize(
    ("name", "settings", "cumulative"),
    [
        ("rand_like.default", (), lambda x: x),
        ("uniform.default", (-2.0, 6.0), lambda x: (x + 2) / 8),
        ("randn_like.default", (), torch.special.ndtr),
        ("normal_.default", (1.0, 3.0), lambda x: torch.special.ndtr((x - 1) / 3)),
        ("log_normal.default", (), lambda x: torch.special.ndtr((x.log() - 1) / 2)),
        ("exponential.default", (2.0,), lambda x: 1 - (-2 * x).exp()),
        ("cauchy.default", (1.0, 2.0), lambda x: ((x - 1) / 2).atan() / math.pi + 0.5),
        ("randint_like.low_dtype", (-100, 400), lambda x: (x + 100.5) / 500),
    ],
)
def test_a_draw_has_its_distribution(name, settings, cumulative):
    assert_even(cumulative(portable(name)(BLANK.clone(), *settings).double()) * 500, 500)


@pytest.mark.parametrize(
    ("name", "settings", "mean", "variance"),
    [
        ("bernoulli.p", (0.03,), 0.03, 0.03 * 0.97),
        ("bernoulli.Tensor", (torch.tensor(0.7),), 0.7, 0.21),
        ("geometric.default", (0.2,), 5, 20),
    ],
)
def test_a_draw_of_whole_numbers_has_its_mean(name, settings, mean, variance):
    found = float(portable(name)(BLANK, *settings).mean())
    assert abs(found - mean) < 4.5 * math.sqrt(variance / COUNT)


def test_every_order_is_as_likely_as_any_other():
    orders = torch.stack([portable("randperm.default")(4) for _ in range(1200)])
    assert (orders.sort().values == torch.arange(4)).all()
    assert_even((orders * 4 ** torch.arange(4)).sum(1).unique(return_inverse=True)[1], 24)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_follows_its_weights(replacement):
    weights = torch.tensor([1.0, 0.0, 3.0, 4.0])
    drawn = portable("multinomial.default")(weights.expand(20_000, 4), 3, replacement)
    assert (drawn != 1).all()
    shares = torch.bincount(drawn[:, 0]) / len(drawn)
    torch.testing.assert_close(shares, weights / 8, rtol=0, atol=0.016)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_keeps_its_share_and_its_gradient_has_the_same_mask(p):
    x = torch.ones(512, 256, requires_grad=True)
    y = portable("dropout.default")(x, p, True)
    y.backward(torch.ones_like(y))
    assert torch.equal(x.grad, y)
    assert y.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    dropped = (y == 0).double()
    assert abs(dropped.mean() - p) < 4.5 * math.sqrt(p * (1 - p) / COUNT)
    for dim in (0, 1):  # rows and columns vary as much as independent trials would
        assert 0.6 < dropped.sum(dim).var() / (x.shape[dim] * p * (1 - p)) < 1.5
    assert not torch.equal(portable("dropout.default")(x, p, True), y)


def test_threads_do_not_change_a_mask(monkeypatch):
    x = torch.ones(3 * COUNT + 5)
    with only_backends(()):
        expected = random.dropout(x, 0.3, 77), random.words(x.shape, 77, None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_same_bits([random.dropout(x, 0.3, 77), random.words(x.shape, 77, None)], expected)


@pytest.mark.parametrize("name", ["feature_dropout", "feature_alpha_dropout"])
def test_feature_dropout_drops_whole_channels(name):
    y = portable(f"{name}.default")(torch.ones(8, 16, 3, 3), 0.5, True).flatten(2)
    assert (y == y[..., :1]).all()
    assert len(y.unique()) == 2


def test_alpha_dropout_keeps_a_standard_normal_standard():
    y = portable("alpha_dropout.default")(portable("randn_like.default")(BLANK), 0.2, True)
    assert (float(y.mean()), float(y.std())) == pytest.approx((0, 1), abs=0.015)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("dropout.default", (BLANK, 1.5, True)),
        ("bernoulli.default", (torch.tensor([0.5, math.nan]),)),
        ("normal.float_Tensor", (0.0, -torch.ones(2))),
        ("randint.default", (0, [2])),
        ("multinomial.default", (torch.zeros(3), 1)),
        ("multinomial.default", (torch.ones(3), 4)),
        ("rand_like.default", (BLANK.long(),)),
    ],
)
def test_an_impossible_draw_is_refused(name, args):
    with pytest.raises(ValueError, match=r"draw|probability"):
        portable(name)(*args)
