"""Seeded shapes for convolutions and pooling, beside the fixed ones in cases/convolutions.py."""

import math
from itertools import product
from random import Random

import pytest
import torch

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.definition import convolutions
from tdml.arithmetic.portable.definition.convolutions import Geometry
from tdml.arithmetic.portable.definition.windows import Axis
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import only_backends
from tdml.graph.operators import operator
from tests.arithmetic.checks import assert_same_bits, awkward, check_operator, results

SEEDS = [range(24), pytest.param(range(24, 600), marks=pytest.mark.exhaustive)]


def portable(name, arithmetic="portable"):
    return arithmetic_named(arithmetic).operator(name, operator(name).call)


def some_convolution(seed):
    """The arguments of `convolution`, with sizes on both sides of a vector's and a tile's."""
    random = Random(seed)
    rank, transposed = random.choice([1, 2, 2, 3]), random.random() < 0.4
    groups = random.choice([1, 1, 1, 2, 3, 9])
    inputs, outputs = random.choices([1, 2, 3, 15, 16, 17, 33, 50][: 8 if groups < 9 else 2], k=2)
    if seed % 6 == 5:
        groups, inputs, outputs = random.choice([4, 16, 21]), 1, 1
    taps, stride, dilation = ([random.randint(1, top) for _ in range(rank)] for top in (4, 3, 2))
    padding = [random.randint(0, 3) for _ in range(rank)]
    extra = [
        random.randrange(max(each)) * transposed for each in zip(stride, dilation, strict=True)
    ]
    sizes = []
    for count, step, spacing, pad in zip(taps, stride, dilation, padding, strict=True):
        room = (count - 1) * spacing - 2 * pad
        least = 1 - room // step if transposed else room + 1
        sizes.append(max(least, 1) + random.randint(0, 12 // rank**2))
    shape = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    image = noise(random.randint(1, 5), inputs * groups, *sizes, seed=seed)
    bias = noise(outputs * groups, seed=2) if seed % 3 else None
    weight = noise(*shape, *taps, seed=1)
    return [image, weight, bias, stride, padding, dilation, transposed, extra, groups]


def spoil(x, random):
    """Some rows become extreme, and perhaps one value is not finite."""
    for row in x:
        kind = random.randrange(6)
        if kind == 0:
            row.copy_(awkward(*row.shape).nan_to_num(0, 0, 0))
        elif kind == 1:
            row.fill_(random.choice([1 - 2**-24, 2**-24 - 1, -0.0]))
        elif kind == 2:
            row.mul_(random.choice([1e-42, 1e-30, 1e20]))
    if random.random() < 0.3:
        x.view(-1)[random.randrange(x.numel())] = random.choice([math.nan, math.inf, -math.inf])


def assert_as_defined(call, args):
    with only_backends(()):
        expected = results(call, args, {})
    assert_same_bits(results(call, args, {}), expected)


@pytest.mark.parametrize("seeds", SEEDS)
def test_convolutions_of_any_shape_are_accurate(seeds):
    for seed in seeds:
        args = some_convolution(seed)
        wide = [each.double() if isinstance(each, torch.Tensor) else each for each in args]
        found = results(portable("convolution.default"), args, {})
        for ours, theirs in zip(found, results(torch.convolution, wide, {}), strict=True):
            margin = 2e-5 * max(float(theirs.abs().max()), 1)
            torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=margin)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("arithmetic", ["portable", "portable-fast"])
def test_every_backend_convolves_as_defined(arithmetic, seeds):
    call = portable("convolution.default", arithmetic)
    for seed in seeds:
        args = some_convolution(seed)
        assert_as_defined(call, args)
        for tensor in args[:2]:
            spoil(tensor, Random(seed))
        assert_as_defined(call, args)


@pytest.mark.parametrize("seeds", SEEDS)
def test_pooling_of_any_shape_is_pytorchs(seeds):
    for seed in seeds:
        random, rank = Random(seed), seed % 3 + 1
        taps, stride = ([random.randint(1, top) for _ in range(rank)] for top in (4 - rank // 3, 3))
        sizes = [count + random.randint(0, 5) for count in taps]
        shape = (2, random.choice([1, 3, 17, 40]), *sizes)
        window = taps, stride, [random.randint(0, count // 2) for count in taps]
        ceil_mode, counts = seed % 2 == 0, [random.randint(1, 7 - rank) for _ in range(rank)]
        largest, mean = f"max_pool{rank}d_with_indices.default", f"avg_pool{rank}d.default"
        if seed % 4 < 2:
            check_operator(largest, awkward(*shape, seed=seed), *window, [1] * rank, ceil_mode)
            check_operator(f"adaptive_avg_pool{rank}d.default", noise(*shape), counts)
        else:
            check_operator(mean, noise(*shape), *window, ceil_mode, random.random() < 0.5)
            check_operator(f"adaptive_max_pool{rank}d.default", noise(*shape).round(), counts)


def test_no_bit_depends_on_the_number_of_threads():
    x, vector = noise(13, 20, 37, 41), noise(20, seed=3)
    calls = [
        ("conv2d.default", [x, noise(36, 20, 3, 3), None, [2, 1], [1, 1]]),
        ("conv2d.default", [x, noise(20, 1, 3, 3), vector, [1, 1], [1, 1], [1, 1], 20]),
        ("batch_norm.default", [x, vector, vector, None, None, True, 0.1, 1e-5, False]),
        ("max_pool2d.default", [x, [3, 3], [2, 2]]),
        ("avg_pool2d.default", [x, [3, 3], [1, 1]]),
    ]
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for name, args in calls:
            assert_as_defined(portable(name), args)
    finally:
        torch.set_num_threads(before)


def test_the_definition_unfolds_in_chunks_whose_size_changes_no_bit(monkeypatch):
    call, sizes = portable("conv2d.default"), []
    args = [noise(3, 4, 9, 8), noise(6, 2, 3, 3), None, [1, 1], [1, 1], [1, 1], 2]
    multiply = convolutions.whole_product

    def measured(left, right, magnitude):
        sizes.append(left.numel())
        return multiply(left, right, magnitude)

    with only_backends(()):
        expected = results(call, args, {})
        monkeypatch.setattr(convolutions, "_CHUNK_VALUES", 120)
        assert_same_bits(results(call, args, {}), expected)
        monkeypatch.setattr(convolutions, "whole_product", measured)
        call(*args)
    assert max(sizes) <= 120 and sum(sizes) == 3 * 9 * 8 * 4 * 9


@pytest.mark.exhaustive
def test_a_weight_gradient_over_an_imagenet_batch_is_closer_than_bfloat16():
    generator = torch.Generator().manual_seed(0)
    image, size, sign = torch.randn(3, 256, 2, 112, 112, generator=generator)
    image, gradient = image.relu(), sign * size.exp()

    def in_float64(*tensors):
        x, y = (each.double() for each in tensors)
        return torch.nn.grad.conv2d_weight(x, (2, 2, 3, 3), y, padding=1)

    exact = in_float64(image, gradient)
    geometry = Geometry((Axis(112, 112, 3, 1, 1, 1),) * 2, 2, 2, 1)
    ours = convolutions.weight_gradient(image, gradient, geometry, 20)
    assert (ours - exact).norm() < (
        in_float64(image.bfloat16(), gradient.bfloat16()) - exact
    ).norm()


IMAGE, WEIGHT = noise(2, 4, 5, 5), noise(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("conv2d.default", [IMAGE, WEIGHT[:, :3]], "4 channels"),
        ("conv2d.default", [IMAGE, WEIGHT, noise(5)], "bias"),
        ("conv2d.default", [IMAGE, WEIGHT, None, [0, 1]], "stride"),
        ("conv2d.default", [IMAGE, WEIGHT, None, [1], [-1]], "padding"),
        ("conv2d.default", [IMAGE, WEIGHT, None, [1], [0], [3]], "does not fit"),
        ("conv2d.default", [IMAGE, WEIGHT[:, :1], None, [1], [0], [1], 4], "4 groups"),
        ("conv2d.padding", [IMAGE, WEIGHT, None, [2], "same"], "stride of 1"),
        ("conv_transpose2d.input", [IMAGE, WEIGHT[:4], None, [2], [0], [2]], "output padding"),
        ("conv_transpose2d.input", [IMAGE, WEIGHT[:4], None, [1], [4]], "leaves nothing"),
        ("max_pool2d.default", [IMAGE, [2], [1], [1], [6]], "nothing but padding"),
        ("avg_pool2d.default", [IMAGE, [2], [1], [2]], "half of its window"),
        ("batch_norm.default", [IMAGE, noise(3), *[None] * 3, True, 0.1, 0.1], "each channel"),
        ("batch_norm.default", [IMAGE, *[None] * 4, False, 0.1, 0.1], "running mean"),
        ("group_norm.default", [IMAGE, 3], "equal groups"),
        ("pad.default", [IMAGE, [5, 0, 0, 0], "reflect"], "cannot be padded"),
        ("col2im.default", [IMAGE[0], [4, 4], [2], [1], [0], [1]], "9 windows"),
        ("upsample_nearest2d.vec", [IMAGE, None, [0.1, 0.1]], "output size"),
    ],
)
def test_what_does_not_fit_is_refused(name, args, message):
    with pytest.raises(ValueError, match=message):
        portable(name)(*args)


def test_a_window_too_large_for_a_table_is_refused_before_one_is_made():
    with pytest.raises(NotPortableError, match="smaller windows"):
        portable("avg_pool1d.default")(IMAGE[0], [2**30], [1], [2**29])


@pytest.mark.parametrize("name", ["convolve", "convolve_transposed", "weight_gradient"])
def test_no_compiled_loop_reads_a_tensor_that_its_geometry_does_not_describe(name):
    kernel = getattr(convolutions, name)
    if not (backends := kernel.backends_on(IMAGE.device)):
        pytest.skip("numba is not installed")
    for backend, (first, second, *rest) in product(backends, kernel.examples()):
        for spoilt in ((first[..., 1:], second), (first, second[1:]), (first.half(), second)):
            assert backend.run(*spoilt, *rest) is NotImplemented


@pytest.mark.parametrize("name", ["batch_norm.default", "instance_norm.default"])
def test_running_statistics_follow_pytorchs(name):
    x = noise(3, 4, 5, 6) * 3 + 1
    ours, theirs = [noise(4), noise(4) + 2], [noise(4).double(), noise(4).double() + 2]
    portable(name)(x, None, None, *ours, True, 0.3, 1e-5, False)
    operator(name).call(x.double(), None, None, *theirs, True, 0.3, 1e-5, False)
    torch.testing.assert_close(ours, [each.float() for each in theirs])
