"""Kernels that trust their arguments give PyTorch's results for good ones, and raise for bad."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tdml.graph.operators import operator
from tdml.graph.runtime.tiles import grouped_mm, tiled

TARGETS = torch.tensor([[1, 2, 2, 9], [3, -1, -1, -1], [1, 1, 1, 1]])
LENGTHS, STEPS = torch.tensor([3, 1, 0]), torch.tensor([6, 4, 5])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_with_gradients(found, due, leaves):
    seed = torch.randn_like(due)
    gradients = (torch.autograd.grad(each, leaves, seed) for each in (found, due))
    torch.testing.assert_close(found, due)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    ("targets", "lengths"),
    [
        (TARGETS, LENGTHS),
        (torch.tensor([1, 2, 2, 3]), LENGTHS),
        (torch.tensor([1, 2] * 5 + [3]), torch.tensor([9, 1, 1])),
    ],
)
def test_ctc_is_pytorchs_with_padded_joined_or_overlong_targets(targets, lengths, reduction):
    log_probs = torch.randn(6, 3, 4).log_softmax(-1).requires_grad_()
    given = log_probs, targets, STEPS, lengths
    found = operator("ctc_loss.Tensor").call(
        *given, 0, ["none", "mean", "sum"].index(reduction), True
    )
    assert_same_with_gradients(found, F.ctc_loss(*given, 0, reduction, True), [log_probs])


SCORES, IMAGES = torch.zeros(6, 3, 4), torch.zeros(1, 1, 4, 4)
BAD = {
    "a class that is not there": ("ctc_loss.Tensor", SCORES, TARGETS, STEPS, LENGTHS + 1),
    "more targets than given": ("ctc_loss.Tensor", SCORES, TARGETS[:, :2], STEPS, LENGTHS),
    "more steps than given": ("ctc_loss.Tensor", SCORES, TARGETS, STEPS + 1, LENGTHS),
    "a window outside": (
        "fractional_max_pool2d.default",
        IMAGES,
        [2, 2],
        [2, 2],
        torch.full((1, 1, 2), 1e6),
    ),
    "too few samples": (
        "fractional_max_pool2d.default",
        IMAGES.expand(3, 2, 4, 4),
        [2, 2],
        [2, 2],
        torch.zeros(1, 1, 2),
    ),
    "a place outside": ("max_unpool2d.default", IMAGES, IMAGES.long() + 64, [8, 8]),
    "unplanned bins": ("bincount.default", torch.tensor([10**12]), None, 4),
    "a label outside": ("multilabel_margin_loss.default", SCORES[0], TARGETS),
    "no end to drawing": ("binomial.default", torch.tensor(torch.inf), torch.tensor(0.5)),
    "groups out of order": ("grouped_mm", SCORES[0], torch.zeros(2, 4, 1), torch.tensor([2, 1])),
    "groups past the end": ("grouped_mm", SCORES[0], torch.zeros(2, 4, 1), torch.tensor([2, 9])),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_values_raise(name):
    op, *arguments = BAD[name]
    with pytest.raises((ValueError, RuntimeError)):
        operator(op).call(*arguments)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("form", ["", "_with_indices"])
def test_max_pooling_refuses_a_window_that_lies_wholly_outside_its_input(rank, form):
    pool, images = operator(f"max_pool{rank}d{form}.default").call, torch.randn(1, 1, *[2] * rank)
    two, one = [2] * rank, [1] * rank
    with pytest.raises(ValueError, match="outside"):
        pool(images, two, one, one, [*one[1:], 3])
    with pytest.raises(ValueError, match="outside"):
        pool(images, 2, [99], padding=1, dilation=[50], ceil_mode=True)
    due = getattr(F, f"max_pool{rank}d")(images, 2, 1, 1, 2, return_indices=bool(form))
    torch.testing.assert_close(pool(images, two, one, one, two), due)


def test_max_pooling_refuses_nothing_else():
    pool, refused, taken = operator("max_pool2d.default").call, 0, 0
    for size, kernel, stride, padding, dilation, ceil in itertools.product(
        range(1, 5), range(1, 6), range(1, 4), range(3), range(1, 6), [False, True]
    ):
        arguments = torch.ones(1, 1, size, size), [kernel], [stride], [padding], [dilation], ceil
        try:
            due = F.max_pool2d(*arguments)
        except RuntimeError:
            continue
        if due.isinf().any():
            refused += 1
            with pytest.raises(ValueError, match="outside"):
                pool(*arguments)
        else:
            taken += 1
            assert torch.equal(pool(*arguments), due)
    assert refused
    assert taken


@pytest.mark.parametrize("count", [0, 1, 32, 33, 256, 600])
def test_a_tiled_product_is_the_product(count):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((count, 5), (3, 5), (3,))]
    assert_same_with_gradients(tiled(F.linear, 0)(*leaves), F.linear(*leaves), leaves)


def test_each_group_of_rows_gets_its_own_matrix():
    leaves = rows, matrices = [torch.randn(s, requires_grad=True) for s in ((300, 5), (3, 5, 2))]
    due = torch.cat([rows[:290] @ matrices[0], rows[290:299] @ matrices[2], torch.zeros(1, 2)])
    found = grouped_mm(rows, matrices, torch.tensor([290, 290, 299]))
    assert_same_with_gradients(found, due, leaves)
