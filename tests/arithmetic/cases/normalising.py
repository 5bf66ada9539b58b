"""Softmax, layer and RMS normalisation, and the losses over classes."""

import math

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward, frozen


def _softmaxes(name):
    for shape, dim in [((3, 37), -1), ((2, 5, 3), 1), ((4, 1), 1), ((), 0), ((0, 3), 0)]:
        yield Case(name, noise(*shape, scale=9), dim)
    yield Case(name, noise(4, 9).masked_fill(noise(4, 9, seed=1) > 0.5, -math.inf), 1)
    yield Case(name, torch.arange(6), 0, torch.float32, bits_only=True)
    yield Case(name, awkward(40, 3), 1, bits_only=True)


def _class_losses(name):
    labels, weight = torch.tensor([3, -100, 0, 6, 3]), frozen(noise(7, seed=1) + 2)
    for reduction in range(3):
        yield Case(name, noise(5, 7, scale=5), labels, None, reduction)
        yield Case(name, noise(5, 7), labels.abs() % 7, weight, reduction, 3)
    yield Case(name, noise(7), torch.tensor(2), weight, 0)
    yield Case(name, noise(0, 7), labels[:0], None, 2)
    yield Case(name, noise(2, 7), torch.tensor([-100, -100]))
    yield Case(name, awkward(30, 3), torch.arange(30) % 4, None, 0, 3, bits_only=True)
    if name != "nll_loss.default":
        yield Case(name, noise(2, 7, 3, 2), torch.arange(12).view(2, 3, 2) % 7, weight, 0, 1)


def _cross_entropies(name="cross_entropy_loss.default"):
    labels, weights = torch.tensor([3, -100, 0]), [None, frozen(noise(7, seed=1) + 2)]
    for reduction, weight in zip((0, 1, 1, 2), weights * 2, strict=True):
        yield Case(name, noise(3, 7, scale=5), labels, weight, reduction, label_smoothing=0.1)
        yield Case(name, noise(3, 7, 2), noise(3, 7, 2, seed=1).abs(), weight, reduction, -100, 0.2)
    yield Case(name, noise(7), noise(7, seed=1).abs())


LAYER_NORM, RMS_NORM = "layer_norm.default", "rms_norm.default"
CASES = [
    *_softmaxes("softmax.int"),
    *_softmaxes("log_softmax.int"),
    *_class_losses("nll_loss.default"),
    *_class_losses("nll_loss_nd.default"),
    *_class_losses("cross_entropy_loss.default"),
    *_cross_entropies(),
    Case(LAYER_NORM, noise(2, 5, 37) + 3, [37], noise(37, seed=1), noise(37, seed=2)),
    Case(LAYER_NORM, noise(3, 4, 5), [4, 5], None, noise(4, 5), 0.1),
    Case(LAYER_NORM, noise(0, 5), [5], noise(5)),
    Case(LAYER_NORM, noise(3, 1), [1]),
    Case(LAYER_NORM, awkward(40, 3), [3], noise(3), noise(3), bits_only=True),
    Case(RMS_NORM, noise(2, 5, 37), [37], noise(37, seed=1), 1e-6),
    Case(RMS_NORM, noise(4, 5), [4, 5]),
    Case(RMS_NORM, awkward(40, 3), [3], noise(3), bits_only=True),
]
