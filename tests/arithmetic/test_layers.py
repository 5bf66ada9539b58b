"""What the cases of sums, indexing and losses cannot show."""

import math
import random

import pytest
import torch

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.definition.sums import scatter_sum, tree_sum
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import only_backends
from tdml.arithmetic.portable.operators import norms
from tdml.arithmetic.portable.operators.softmax import softmax
from tdml.graph.operators import operator
from tests.arithmetic.checks import assert_same_bits, check_bits, check_operator, results

X, LABELS = noise(3, 4), torch.tensor([0, 4, 1])


def portable(name):
    return arithmetic_named("portable").operator(name, operator(name).call)


def halving_sum(terms):
    while len(terms) > 1:
        half = (len(terms) + 1) // 2
        terms = [sum(terms[i + half :][:1], terms[i]) for i in range(half)]
    return terms[0]


def pairwise_sum(terms):
    while len(terms) > 1:
        terms = [sum(terms[i + 1 : i + 2], terms[i]) for i in range(0, len(terms), 2)]
    return terms[0]


@pytest.mark.parametrize("backends", [(), ("fused",)])
def test_sums_take_the_documented_order(backends):
    with only_backends(backends):
        for count in (*range(1, 36), 257):
            rows, index = noise(count, 17, seed=count), torch.zeros(count, dtype=torch.int64)
            assert_same_bits(tree_sum(rows, 0), [halving_sum(list(rows))])
            assert_same_bits(tree_sum(rows.T.contiguous(), 1).T, [halving_sum(list(rows))])
            assert_same_bits(scatter_sum(rows, index, 1), [pairwise_sum(list(rows))])


def test_threads_change_no_bit():
    x, labels, before = noise(7, 50_257, scale=20), torch.arange(7) * 7000, torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        check_operator("cross_entropy_loss.default", x, labels)
        check_bits("softmax.int", x, 1)
        check_bits("layer_norm.default", x, [50_257], x[0], x[1])
        check_bits("embedding.default", x, labels % 3)
    finally:
        torch.set_num_threads(before)


def test_a_scattered_row_is_not_affected_by_the_others():
    rows = torch.tensor([[1e-30], [3e38], [math.nan], [2e-30]])
    sums = scatter_sum(rows, torch.tensor([0, 1, 2, 0]), 3)
    assert_same_bits(sums, [rows[0] + rows[3], rows[1], rows[2]])


def test_attention_can_have_zeros_for_a_row_that_is_masked_whole():
    scores = X.index_fill(0, torch.tensor([1]), -math.inf)
    shares, gradient = results(lambda x: softmax(x, 1, zero_masked_rows=True), [scores], {})
    assert not shares[1].any() and not gradient[1].any()
    assert_same_bits(shares[::2], softmax(scores, 1)[::2])


def test_a_sparse_gradient_has_each_row_that_was_read_once():
    table, index = noise(9, 4).requires_grad_(), torch.tensor([[7, 2, 7], [0, 7, 2]])
    lookups = (
        portable("embedding.default")(table, index, 0, sparse=each) for each in (False, True)
    )
    dense, sparse = (torch.autograd.grad(each, table, noise(2, 3, 4))[0] for each in lookups)
    assert sparse.is_coalesced() and sparse.indices().tolist() == [[2, 7]]
    assert_same_bits(sparse.to_dense(), dense)


def test_the_size_of_a_block_of_distances_changes_no_bit(monkeypatch):
    points = [noise(2, 9, 5), noise(7, 5, seed=1)], {}
    whole = results(norms.cdist, *points)
    monkeypatch.setattr(norms, "_DIFFERENCES_AT_ONCE", 200)
    assert_same_bits(results(norms.cdist, *points), whole)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("embedding.default", (X, LABELS)),
        ("embedding.default", (X, -LABELS % 3 - 1)),
        ("index.Tensor", (X, [-LABELS])),
        ("index.Tensor", (X[:, :0], [LABELS])),
        ("index_select.default", (X, 1, LABELS)),
        ("gather.default", (X, 1, LABELS[:, None])),
        ("scatter_add.default", (X, 1, LABELS[:, None], X)),
        ("index_put.default", (X, [LABELS], X)),
        ("cross_entropy_loss.default", (X, LABELS)),
        ("multi_margin_loss.default", (X, LABELS)),
        ("one_hot.default", (LABELS, 4)),
        ("bincount.default", (LABELS, None, 4)),
    ],
)
def test_an_index_out_of_range_is_refused_before_anything_is_read(name, args):
    with pytest.raises(IndexError, match=r"index -?\d is out of range"):
        portable(name)(*args)


@pytest.mark.parametrize(
    ("name", "args", "advice"),
    [
        ("scatter_reduce.two", (X, 1, X.long(), X, "prod"), "Use 'sum'"),
        ("linalg_matrix_norm.default", (X, 2), "Use 'fro'"),
        ("softmax.int", (X.double(), 1), r"\.float\(\)"),
    ],
)
def test_what_has_no_portable_form_is_refused_with_a_way_out(name, args, advice):
    with pytest.raises(NotPortableError, match=advice):
        portable(name)(*args)


def test_random_indices_read_and_write_as_in_pytorch():
    draw = random.Random(0)
    for seed in range(40):
        x = noise(*(draw.randint(1, 4) for _ in range(draw.randint(1, 4))), seed=seed)
        shape = [draw.choice([0, 1, 2, 3, 3]) for _ in range(draw.randint(0, 2))]
        indices = [None] * x.ndim
        for dim in draw.sample(range(x.ndim), draw.randint(1, x.ndim)):
            own = [draw.choice([1, size]) for size in shape[draw.randint(0, len(shape)) :]]
            indices[dim] = (noise(*own, seed=seed + dim) * x.shape[dim]).floor().long()
        values = noise(*torch.ops.aten.index(x, indices).shape, seed=1)
        check_operator("index.Tensor", x, indices)
        check_operator("index_put.default", x, indices, values, draw.random() < 0.5)
