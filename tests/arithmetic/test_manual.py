"""A second implementation of some operators, in NumPy, from spec/portable-arithmetic alone."""

import math

import numpy as np
import pytest
import torch
from blake3 import blake3

from tdml.arithmetic import PORTABLE_BITS, arithmetic_named
from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.checks import assert_same_bits, portable, results

F = np.float32


def tree_sum(x, axis):
    x = np.moveaxis(x, axis, 0).copy()
    while (n := len(x)) > 1:
        h = math.ceil(n / 2)
        x[: n - h] += x[h:]
        x = x[:h]
    return np.moveaxis(x, 0, axis)


def mean(x):
    return tree_sum(x, -1) * F(1 / x.shape[-1])


def product(left, right, bits):
    b = min(bits - 1, (53 - math.ceil(math.log2(len(right)))) // 2)

    def rounded(x, axis):
        field = np.abs(x).max(axis, keepdims=True).view(np.int32) >> 23
        step = np.ldexp(1.0, np.maximum(field, 27) - 126 - b)
        return np.rint(x / step).astype(np.int64), step

    (rows, row_step), (columns, column_step) = rounded(left, 1), rounded(right, 0)
    return ((rows @ columns) * row_step * column_step).astype(F) + F(0)


def linear(g, x, weight, bias, bits):
    y = product(x, weight.T, bits) + bias
    return y, product(g, weight, bits), product(x.T, g, bits).T, tree_sum(g, 0)[0]


def layer_norm(g, x, weight, bias, eps):
    d = x - mean(x)
    r = 1 / np.sqrt(mean(d * d) + F(eps))
    z, h = d * r, g * weight
    of_x = (h - mean(h) - z * mean(h * z)) * r
    return z * weight + bias, of_x, tree_sum(z * g, 0)[0], tree_sum(g, 0)[0]


def exp(x):
    c = np.clip(x, F(-87), F(89))
    n = np.rint(c * F(1.4426950408889634))
    r, series = c - n * F(0.693359375) - n * F(-2.12194440e-4), F(1 / math.factorial(7))
    for k in range(6, -1, -1):
        series = series * r + F(1 / math.factorial(k))
    return np.where(x < -87, F(0), np.ldexp(series, n.astype(np.int32)))


def softmax(g, x):
    e = exp(x - (x.max(-1, keepdims=True) + F(0)))
    y = e * (1 / tree_sum(e, -1))
    return y, (g - tree_sum(g * y, -1)) * y


def dropout(g, x, p, seed):
    key = int.from_bytes(blake3(f"{seed}/0".encode()).digest()[:8], "big") >> 1
    low, high = np.uint32(key % 2**32), np.uint32(key >> 32)
    word = (np.arange(x.size, dtype=np.uint32) + low) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 16) ^ high) * np.uint32(0x846CA68B)
    word = (word ^ (word >> 15)) * np.uint32(0x7FEB352D)
    kept = (word ^ (word >> 16)).view(np.int32) < math.floor((1 - p) * 2**32) - 2**31
    factor = kept.reshape(x.shape).astype(F) * F(1 / (1 - p))
    return factor * x, factor * g


def assert_follows(manual, settings, call, *args):
    found = results(call, args, {})
    tensors = [noise(*found[0].shape, seed=9), *filter(torch.is_tensor, args)]
    expected = manual(*(each.numpy() for each in tensors), *settings)
    assert_same_bits(found, [torch.from_numpy(each) for each in expected])


X = noise(13, 37, scale=60) * noise(13, 1, seed=1)


@pytest.mark.parametrize(("arithmetic", "bits"), PORTABLE_BITS.items())
def test_a_linear_layer_is_as_the_manual_says(arithmetic, bits):
    call = portable("linear.default", arithmetic)
    assert_follows(linear, [bits], call, X, noise(21, 37, seed=2), noise(21, seed=3))


def test_layer_norm_is_as_the_manual_says():
    weight, bias = noise(37, seed=2), noise(37, seed=3)
    assert_follows(layer_norm, [0.01], portable("layer_norm.default"), X, [37], weight, bias, 0.01)


def test_softmax_is_as_the_manual_says():
    assert_follows(softmax, [], portable("softmax.int"), X, -1)


def test_dropout_is_as_the_manual_says():
    with arithmetic_named("portable").seeded(5, torch.device("cpu")):
        assert_follows(dropout, [0.3, 5], portable("dropout.default"), X, 0.3, True)
