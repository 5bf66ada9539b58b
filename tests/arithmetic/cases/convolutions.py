"""Convolutions, pooling, normalisation of channels, padding and resampling."""

import math

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward, frozen


def _conv(name, image, weight, *args, channels=None, **kwargs):
    bias = noise(channels or weight[0], seed=2)
    return Case(name, noise(*image), noise(*weight, seed=1), bias, *args, **kwargs)


def _spoilt(*shape):
    """One sample is awkward, one huge and one denormal."""
    x = noise(*shape)
    x[0], x[1], x[2] = awkward(*shape[1:]), x[1] * 3e38, x[2] * 1e-39
    return x


def _statistics(channels):
    return frozen(noise(channels, seed=3)), frozen(noise(channels, seed=4) + 1.5)


def _norm(name, x, training, affine=True, tracked=True, **kwargs):
    channels = x.shape[1]
    vectors = (noise(channels, seed=1), noise(channels, seed=2)) if affine else (None, None)
    statistics = _statistics(channels) if tracked else (None, None)
    return Case(name, x, *vectors, *statistics, training, 0.1, 1e-5, False, **kwargs)


def _ties(*shape):
    return noise(*shape, scale=2).round()


CONVOLUTIONS = [
    _conv("conv1d.default", (2, 4, 11), (6, 2, 3), [2], [2], [2], 2),
    _conv("conv1d.default", (3, 7), (1, 3, 7)),
    _conv("conv1d.padding", (2, 3, 8), (4, 3, 4), [1], "same", [3]),
    _conv("conv2d.default", (2, 1, 7, 6), (17, 1, 3, 3), padding=[1, 1]),
    _conv("conv2d.default", (2, 5, 9, 8), (3, 5, 3, 2), [2, 3], [3, 0], [1, 2]),
    _conv("conv2d.default", (2, 6, 6, 5), (6, 1, 3, 3), [2, 1], [1, 1], groups=6),
    _conv("conv2d.default", (2, 3, 5, 5), (6, 1, 2, 3), groups=3),
    _conv("conv2d.default", (3, 9, 5, 4), (33, 9, 1, 1), [2, 2]),
    _conv("conv2d.default", (0, 3, 4, 4), (2, 3, 3, 3)),
    _conv(
        "conv2d.default", (3, 8, 5, 5), (20, 8, 3, 3), arithmetic="portable-fast", tolerance=1e-3
    ),
    _conv("conv2d.padding", (3, 5, 6), (2, 3, 3, 3), padding="same"),
    _conv("conv2d.padding", (1, 3, 5, 6), (2, 3, 2, 3), [2, 2], "valid"),
    _conv("conv3d.default", (2, 4, 5, 4, 6), (6, 2, 2, 3, 2), [2, 1, 2], [1, 1, 0], [1, 1, 2], 2),
    _conv("conv3d.padding", (1, 2, 3, 4, 3), (3, 2, 3, 1, 3), padding="same"),
    _conv("conv_transpose1d.default", (2, 4, 5), (4, 3, 4), [3], [2], [2], 2, channels=6),
    _conv("conv_transpose1d.default", (2, 5), (2, 3, 2), [1], [0], [2], 1, [3], channels=3),
    _conv("conv_transpose2d.input", (2, 5, 3, 4), (5, 3, 4, 3), [2, 2], [1, 1], [0, 1], channels=3),
    _conv("conv_transpose2d.input", (2, 4, 3, 3), (4, 1, 2, 2), [3, 2], groups=4),
    _conv("conv_transpose3d.input", (1, 2, 2, 3, 2), (2, 3, 2, 2, 3), [2, 1, 2], channels=3),
    _conv("convolution.default", (2, 4, 6, 5), (4, 2, 3, 3), [2], [1], [1], False, [0], 2),
    _conv("convolution.default", (2, 4, 6), (4, 2, 3), [2], [1], [1], True, [1], 2),
    *(
        Case(
            name, _spoilt(4, 4, 5, 5), weight, bits_only=True, arithmetic=arithmetic, groups=groups
        )
        for name in ("conv2d.default", "conv_transpose2d.input")
        for arithmetic, groups, weight in (
            ("portable", 4, _spoilt(4, 1, 3, 3)),
            ("portable-fast", 2, _spoilt(4, 2, 2, 3)),
        )
    ),
]

POOLING = [
    Case("max_pool1d.default", noise(2, 3, 11), [3], [2], [1], [2], True),
    Case("max_pool1d_with_indices.default", _ties(3, 9), [2]),
    Case("max_pool2d.default", _ties(2, 17, 7, 6), [2, 2]),
    Case("max_pool2d.default", noise(0, 3, 4, 4), [2, 2]),
    Case("max_pool2d_with_indices.default", _ties(2, 3, 8, 7), [3, 3], [2, 2], [1, 1], [1], True),
    Case("max_pool2d_with_indices.default", awkward(2, 5, 6, 7), [3, 2], [1, 2], [1, 0]),
    Case("max_pool2d_with_indices.default", noise(1, 2, 3, 3) - math.inf, [3], [1], [1]),
    Case("max_pool3d.default", noise(2, 4, 5, 4), [2, 3, 2], [1, 2, 2]),
    Case("max_pool3d_with_indices.default", _ties(2, 2, 4, 5, 4), [2], [], [1]),
    Case("adaptive_max_pool1d.default", _ties(2, 3, 10), [4]),
    Case("adaptive_max_pool2d.default", awkward(2, 3, 7, 3), [3, 5]),
    Case("adaptive_max_pool3d.default", noise(2, 4, 5, 3), [1, 2, 2]),
    Case("avg_pool1d.default", noise(2, 3, 10), [3], [2], [1], True),
    Case("avg_pool2d.default", noise(2, 3, 8, 7), [3, 2], [2, 2], [1, 1], True, False),
    Case("avg_pool2d.default", noise(3, 6, 6), [2, 2], divisor_override=3),
    Case("avg_pool2d.default", awkward(2, 3, 5, 5), [3, 3], [1, 1], [1, 1], bits_only=True),
    Case("avg_pool3d.default", noise(1, 2, 5, 4, 6), [3, 2, 3], [2, 1, 2], [1, 0, 1], True),
    Case("adaptive_avg_pool1d.default", noise(2, 3, 10), [4]),
    Case("adaptive_avg_pool2d.default", noise(2, 3, 7, 5), [1, 1]),
    Case("adaptive_avg_pool2d.default", noise(3, 7, 3), [3, 5]),
    Case("adaptive_avg_pool3d.default", noise(0, 2, 4, 5, 3), [2, 2, 1]),
]

NORMS = [
    _norm("batch_norm.default", noise(7, 3), True),
    _norm("batch_norm.default", noise(3, 4, 5) + 9, True, affine=False, tracked=False),
    _norm("batch_norm.default", noise(3, 17, 5, 3), True),
    _norm("batch_norm.default", noise(2, 1, 3, 2, 3), True),
    _norm("batch_norm.default", noise(3, 5, 4, 3), False),
    _norm("batch_norm.default", noise(1, 5), False, affine=False),
    _norm("batch_norm.default", noise(0, 5, 2), True),
    _norm("batch_norm.default", awkward(2, 40, 2), True, bits_only=True),
    _norm("batch_norm.default", awkward(2, 40, 2), False, bits_only=True),
    _norm("instance_norm.default", noise(3, 4, 5, 3), True),
    _norm("instance_norm.default", noise(2, 3, 7), True, affine=False, tracked=False),
    _norm("instance_norm.default", noise(2, 3, 7), False),
    Case("group_norm.default", noise(3, 6, 5, 3), 2, noise(6, seed=1), noise(6, seed=2)),
    Case("group_norm.default", noise(3, 12), 3, eps=1e-3),
    Case("group_norm.default", awkward(9, 4, 2), 4, noise(4), bits_only=True),
]

PADDING = [
    Case("constant_pad_nd.default", awkward(2, 3, 4), [1, -1, 0, 2], 0.5),
    Case("constant_pad_nd.default", torch.arange(3), [1, 0], 2.0**63, bits_only=True),
    Case("pad.default", noise(3, 4), [2, 1]),
    Case("pad.default", noise(2, 3, 5, 4), [3, 1, 2, 4], "reflect"),
    Case("pad.default", noise(3, 6), [-2, 4], "reflect"),
    Case("pad.default", noise(1, 2, 3, 2, 4), [5, 0, 1, 2, -1, 3], "replicate"),
    Case("pad.default", noise(2, 3, 5, 4), [4, 1, -1, 3], "circular"),
    Case("pad.default", awkward(2, 3, 5), [2, 2], "circular"),
    Case("pixel_shuffle.default", awkward(2, 8, 3, 2), 2),
    Case("pixel_unshuffle.default", awkward(2, 6, 3), 3),
    Case("channel_shuffle.default", awkward(2, 6, 3, 2), 3),
    Case("unfold.default", noise(3, 11, 2), 1, 4, 2),
    Case("unfold.default", noise(3, 11), -1, 3, 4),
    Case("unfold.default", noise(3, 11), -1, 3, 2**62, bits_only=True),
    Case("im2col.default", noise(2, 3, 6, 5), [3, 2], [1, 2], [1, 2], [2, 1]),
    Case("im2col.default", noise(3, 4, 4), [2, 2], [1, 1], [0, 0], [2, 2]),
    Case("col2im.default", noise(2, 12, 21), [6, 5], [3, 2], [1, 2], [1, 2], [2, 1]),
    Case("col2im.default", noise(8, 4), [5, 4], [2, 2], [1, 1], [0, 0], [2, 2]),
]

UPSAMPLING = [
    Case("upsample_nearest1d.default", noise(2, 3, 5), [13]),
    Case("upsample_nearest1d.vec", noise(2, 3, 9), None, [0.6]),
    Case("upsample_nearest2d.default", noise(2, 3, 4, 5), [7, 8], scales_w=1.7),
    Case("upsample_nearest2d.vec", awkward(2, 3, 4, 5), None, [2.0, 2.0]),
    Case("upsample_nearest3d.default", noise(1, 2, 3, 2, 3), [4, 2, 9], 1.5, 1.0, 3.0),
    Case("upsample_nearest3d.vec", noise(1, 2, 3, 2, 3), [2, 5, 3], None),
    Case("upsample_linear1d.default", noise(2, 3, 5), [12], False, 2.5),
    Case("upsample_linear1d.vec", noise(2, 3, 5), [1], True, None),
    Case("upsample_bilinear2d.default", noise(2, 3, 4, 9), [7, 4], True),
    Case("upsample_bilinear2d.vec", noise(2, 3, 4, 1), None, False, [1.7, 3.0]),
    Case("upsample_bilinear2d.vec", awkward(2, 3, 4, 3), [5, 5], False, None, bits_only=True),
    Case("upsample_trilinear3d.default", noise(1, 2, 3, 2, 3), [4, 2, 7], False),
    Case("upsample_trilinear3d.vec", noise(1, 2, 3, 2, 3), None, True, [2.0, 1.5, 0.7]),
    Case("upsample_bicubic2d.default", noise(1, 3, 5, 4), [9, 3], True),
    Case("upsample_bicubic2d.vec", noise(2, 3, 4, 5), None, False, [1.6, 2.0]),
]

CASES = [*CONVOLUTIONS, *POOLING, *NORMS, *PADDING, *UPSAMPLING]
