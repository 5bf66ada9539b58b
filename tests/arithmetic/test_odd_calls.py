import pytest
import torch

from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import only_backends
from tests.arithmetic.checks import portable
from tests.arithmetic.odd_calls import RAISES, odd_call, outcome, passes_dry_run
from tests.arithmetic.other_machine import OtherMachine


class _Spread(torch.autograd.Function):
    """A copy with its dimensions reversed in memory, gaps between its values, and an offset."""

    @staticmethod
    def forward(ctx, x):
        order = list(reversed(range(x.ndim)))
        return torch.stack([x.permute(order)] * 2, -1)[..., 1].permute(order).detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_an_odd_call_gives_the_same_bits_anywhere_or_raises_anywhere(count):
    taken = 0
    for seed in range(count):
        if not passes_dry_run(case := odd_call(seed)):
            continue
        with only_backends(()):
            expected = outcome(case)
            with OtherMachine():
                assert outcome(case) == expected, (seed, case.name)
        assert outcome(case) == outcome(case, _Spread.apply) == expected, (seed, case.name)
        taken += expected != RAISES
    assert taken > count / 2


def test_no_stride_makes_a_huge_step_overflow():
    x = _Spread.apply(noise(4, 6))
    assert portable("slice.Tensor")(x, 1, 2, None, 2**62).equal(x[:, 2:3])
    assert portable("unfold.default")(x, 1, 2, 2**62).equal(x[:, None, :2])


def test_booleans_reach_no_kernel_that_only_a_card_has():
    with OtherMachine():
        assert not portable("hardshrink.default")(noise(5) > 0).any()
