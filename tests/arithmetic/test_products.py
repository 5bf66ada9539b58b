import math
import os
import random
import subprocess
import sys
from fractions import Fraction

import pytest
import torch

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.backends import int8
from tdml.arithmetic.portable.definition.products import (
    magnitude_bits,
    matmul,
    quantise,
    whole_product,
)
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import Kernel, only_backends
from tdml.graph.operators import operator
from tests.arithmetic.cases.products import given
from tests.arithmetic.checks import assert_same_bits, awkward

CPU = torch.device("cpu")
SIZES = (1, 1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 64, 70, 161)
STACKS = ((), (), (), (1,), (3,), (2, 3), (2, 1, 2))


def portable(name, arithmetic="portable"):
    return arithmetic_named(arithmetic).operator(name, operator(name).call)


def defined(*args):
    with only_backends(()):
        return matmul(*args)


@pytest.fixture
def fused():
    tiles = pytest.importorskip("tdml.arithmetic.portable.backends.fused.tiles")
    if not tiles.AVAILABLE:
        pytest.skip("The compiled product needs AVX2.")
    (backend,) = (each for each in matmul.backends_on(CPU) if each.name == "fused")
    return backend.run


def drawn(draw, *shape):
    """Values of some awkward kind, in some awkward layout."""
    seed = draw.randrange(1000)
    x = noise(*shape, seed=seed)
    x = draw.choice(
        [
            x * 2.0 ** draw.randint(-140, 127),
            x * (noise(*shape, seed=seed + 1) * 20).round().exp2(),
            (x * 2**14).round() / 2**14,  # half of them ties at 14 bits
            x.sign() * (1 - 2**-24),
            x.abs().clamp(min=0.999),
            awkward(*shape, seed=seed).nan_to_num(0, 1, -1),
            torch.where(x > 0.99, awkward(*shape, seed=seed), x),
        ]
    )
    order = draw.sample(range(x.ndim), x.ndim)
    unit_strides = [0 if size == 1 else n for size, n in zip(x.shape, x.stride(), strict=True)]
    return draw.choice(
        [
            x,
            x.permute(order).contiguous().permute(*map(order.index, range(x.ndim))),
            torch.stack([x, -x], -1)[..., 1],
            torch.cat([x[..., :1], x], -1)[..., 1:],
            x.narrow(order[0], 0, 1).expand(shape),
            x.as_strided(shape, unit_strides),
        ]
    )


def problems(count):
    draw = random.Random(0)
    for _ in range(count):
        stack, (height, width) = draw.choice(STACKS), draw.choices(SIZES, k=2)
        terms = draw.choice(SIZES if stack else (*SIZES, 29, 30, 255, 257, 600))
        left, right = drawn(draw, *stack, height, terms), drawn(draw, *stack, terms, width)
        yield left, right, draw.choice([None, drawn(draw, width)]), draw.choice([14, 20])


def longest_sums():
    """Every term is as large as it can be, at the lengths where the bits or the pieces change."""
    for terms, bits in [(2**15, 20), (2**15 + 1, 20), (2**17 + 3, 20), (2**17 + 3, 14)]:
        unit = 2.0 ** -magnitude_bits(bits, terms)
        sizes = torch.tensor([1 - 2**-24, 1 - unit, 1 - 65 * unit, 1 - 513 * unit])
        lines = torch.cat([sizes, -sizes])[:, None].repeat(2, terms)
        yield lines, lines.T, None, bits


@pytest.mark.parametrize("bits", [14, 20])
def test_the_definition_is_the_documented_one(bits):
    def on_grid(line):
        step = Fraction(2) ** (max(math.frexp(max(map(abs, line)))[1], -99) - (bits - 1))
        return [round(Fraction(value) / step) * step for value in line]

    left = noise(4, 50) * torch.tensor([[1], [1e-3], [1e20], [1e-33]])
    right, bias = noise(50, 3, seed=1), noise(3, scale=1e-35)
    sums = [
        [
            float(sum(map(Fraction.__mul__, row, column)))
            for column in map(on_grid, right.T.tolist())
        ]
        for row in map(on_grid, left.tolist())
    ]
    assert_same_bits([defined(left, right, bias, bits)], [torch.tensor(sums) + bias])


def test_the_compiled_product_gives_the_bits_of_the_definition(fused):
    for problem in (*problems(250), *longest_sums()):
        assert_same_bits([fused(*problem)], [defined(*problem)])


@pytest.mark.parametrize("shapes", [((700, 300), (300, 260)), ((5, 90, 500), (5, 500, 200))])
def test_threads_change_no_bit_of_the_compiled_product(fused, shapes, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for bits in (14, 20):
        problem = *given(*shapes), None, bits
        assert_same_bits([fused(*problem)], [defined(*problem)])


@pytest.mark.parametrize(
    "args",
    [
        (*given((4, 5), (6, 3)), None),
        (*given((2, 4, 5), (3, 5, 3)), None),
        (*given((4, 5), (2, 5, 3)), None),
        given((4, 5), (5, 3), (2,)),
        (noise(4, 5).double(), noise(5, 3), None),
        (torch._efficientzerotensor(4, 5), noise(5, 3), None),
        (noise(4, 5)._neg_view(), noise(5, 3), None),
        (*given((1, 100_000), (100_000, 1)), None),
    ],
)
def test_the_compiled_product_declines_what_it_cannot_read_or_would_mostly_pad(fused, args):
    assert fused(*args, 20) is NotImplemented


@pytest.mark.exhaustive
@pytest.mark.parametrize("without", [("avx512vnni",), ("avx512", "avx10", "avxvnni")])
def test_the_compiled_product_holds_with_other_instructions(fused, without, tmp_path):
    from tdml.arithmetic.portable.backends.fused.vectors import FEATURES

    features = ["-" + each[1:] if each[1:].startswith(without) else each for each in FEATURES]
    settings = {"NUMBA_CPU_FEATURES": ",".join(sorted(features)), "NUMBA_CACHE_DIR": str(tmp_path)}
    test = f"{__file__}::{test_the_compiled_product_gives_the_bits_of_the_definition.__name__}"
    command = [sys.executable, "-m", "pytest", "-q", test]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def exact_int8(a, b):
    return (a.double() @ b.double()).int()


def like_cublas(a, b):
    assert len(a) > 16 and not a.shape[1] % 8 and not b.shape[1] % 8
    assert a.is_contiguous() and b.T.is_contiguous()
    return exact_int8(a, b)


def saturating(a, b):
    """As oneDNN without VNNI, which makes `a` unsigned and adds pairs of products in 16 bits."""
    a, b = (torch.nn.functional.pad(x.int(), (0, x.shape[1] % 2)) for x in (a, b.T))
    pairs = ((a[:, None] + 128) * b).unflatten(-1, (-1, 2)).sum(-1).clamp(-(2**15), 2**15 - 1)
    return (pairs.sum(-1) - 128 * b.sum(-1)).int()


@pytest.mark.parametrize("aligned", [False, True])
def test_int8_slices_give_the_whole_product(aligned, monkeypatch):
    if aligned or not whole_product.backends_on(CPU):
        monkeypatch.setattr(torch, "_int_mm", like_cublas if aligned else exact_int8)
    for left, right, _, bits in (*problems(80), *longest_sums()):
        magnitude = magnitude_bits(bits, left.shape[-1])
        rows, _ = quantise(left.nan_to_num(), -1, magnitude)
        columns, _ = quantise(right.nan_to_num(), -2, magnitude)
        found = int8.sliced_product(rows, columns, magnitude, aligned=aligned)
        assert torch.equal(found, rows @ columns)


@pytest.mark.parametrize(("multiply", "used"), [(exact_int8, ["int8"]), (saturating, [])])
def test_int8_products_that_saturate_are_not_used(multiply, used, monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", multiply)
    untested = Kernel(whole_product.definition, whole_product.examples, whole_product.answer)
    untested.backends = whole_product.backends
    assert [each.name for each in untested.backends_on(CPU)] == used


def test_int8_is_not_used_where_it_is_slow(monkeypatch):

    square = torch.ones(1, 1).expand(4096, 4096)
    monkeypatch.setattr(torch, "_int_mm", exact_int8)
    monkeypatch.setattr(int8, "costs_on", int8.costs_on.__wrapped__)
    assert not int8.is_faster(square, square, 13)
    monkeypatch.setattr(int8, "costs_on", lambda device: int8.Costs(1, 1 / 12, 25))
    assert int8.is_faster(square, square, 19)
    assert not int8.is_faster(square[:16], square, 13)


@pytest.mark.parametrize("bits", [14, 20])
def test_a_value_that_is_not_finite_spoils_only_its_own_line(bits, monkeypatch):
    monkeypatch.setattr(int8, "costs_on", lambda device: int8.Costs(1, 0, 0))
    monkeypatch.setattr(int8, "_LEAST_WORK", 0)
    left, right = given((130, 260), (260, 140))
    left[3, 5], right[7, 2] = math.inf, math.nan
    with only_backends(["int8"]):
        found = matmul(left, right, None, bits)
    assert_same_bits(
        [found, matmul(left, right, None, bits)], [defined(left, right, None, bits)] * 2
    )
    assert found[3].isnan().all() and found[:, 2].isnan().all()
    assert found.isnan().sum() == 130 + 140 - 1


def test_a_later_token_moves_causal_attention_only_by_rounding():
    query, key, value = given(*[(2, 6, 8)] * 3)
    attend = portable("scaled_dot_product_attention.default", "portable-fast")
    before = attend(query, key, value, is_causal=True)[:, :-1]
    key[:, -1] *= 100
    assert torch.equal(attend(query, key, value, is_causal=True)[:, :-1], before)
    value[:, -1] = 100
    moved = (attend(query, key, value, is_causal=True)[:, :-1] - before).abs().max()
    assert 0 < moved < 100 * 2**-13


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("mm.default", given((2, 0), (3, 4))),
        ("mm.default", given((1, 2, 3), (1, 3, 4))),
        ("bmm.default", given((1, 2, 3), (5, 3, 4))),
        ("matmul.default", given((), (3,))),
        ("linear.default", given((2, 3), (4, 5))),
        ("dot.default", given((1,), (3,))),
        ("addbmm.default", given((2, 4), (2, 2, 3), (3, 2, 4))),
        ("tensordot.default", [*given((2, 3), (4, 5)), [1], [0]]),
        ("einsum.default", ["ij,jk", given((2, 3), (4, 5))]),
        ("einsum.default", ["ij,jk", given((2, 3))]),
        ("einsum.default", ["i1", given((2, 3))]),
        ("einsum.default", ["ii", given((2, 3))]),
        ("einsum.default", ["ij->ik", given((2, 3))]),
        ("gru_cell.default", given((2, 5), (1, 4), (12, 5), (12, 4))),
        ("gru.input", [*given((3, 2, 5), (1, 2, 4)), [], False, 1, 0.0, True, False, False]),
    ],
)
def test_shapes_that_do_not_fit_are_refused(name, args):
    with pytest.raises(ValueError):
        portable(name)(*args)


@pytest.mark.parametrize(("arithmetic", "tolerance"), [("portable", 1e-4), ("portable-fast", 2e-3)])
def test_a_vocabulary_s_small_probabilities_reach_the_gradient(arithmetic, tolerance):
    """What all rows of the weight share must cancel, since a row of this gradient sums to zero."""
    words = 20_000
    gradient = (noise(2, words).abs() + 1) * 2.0**-21
    gradient[:, 0] = 0.5
    gradient[:, 1] -= gradient.sum(1)
    x, weight = noise(2, 4).requires_grad_(), noise(words, 4, seed=1) + 4
    linear = arithmetic_named(arithmetic).operator("linear.default", torch.nn.functional.linear)
    linear(x, weight).backward(gradient)
    expected = gradient.double() @ weight.double()
    torch.testing.assert_close(x.grad.double(), expected, rtol=0, atol=tolerance)
