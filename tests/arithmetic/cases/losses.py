"""Losses of regression, of binary labels, of margins and of alignments."""

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward, frozen

X, Y, Z = (noise(5, 7, seed=seed, scale=2) for seed in range(3))
SHARES, WEIGHT = noise(5, 7, seed=3).abs(), frozen(noise(7, seed=4) + 2)
SIGNS, LABELS = frozen((Y > 0) * 2.0 - 1), torch.tensor([3, 0, 6, 3, 1])
SETS = torch.tensor([[3, 0, -1, 1], [-1, 2, 0, 0], [2, 2, 1, 0]])
SPOKEN = torch.tensor([[1, 2, 2], [3, 0, 0], [1, 1, 1], [0, 0, 0]])
STEPS, LENGTHS = [6, 4, 4, 2], [3, 1, 3, 0]

CASES = []
for name in ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"):
    CASES += [Case(f"{name}.default", X, Y, reduction) for reduction in range(3)]
for name in ("mse", "l1", "huber", "smooth_l1", "soft_margin", "hinge_embedding"):
    CASES += [Case(f"{name}_loss.default", awkward(5, 7), SIGNS, reduction=0, bits_only=True)]
CASES += [
    Case("huber_loss.default", X, Y, 0, 0.3),
    *(Case("smooth_l1_loss.default", X, Y, 0, beta) for beta in (0.0, 1.7)),
    Case("kl_div.default", X, SHARES),
    Case("kl_div.default", X, frozen(SHARES.round()), 0),
    Case("kl_div.default", X, Y, 2, log_target=True),
    Case("poisson_nll_loss.default", X, SHARES * 5, True, True, 1e-8, 0),
    Case("poisson_nll_loss.default", SHARES, Y.abs(), False, False, 0.1, 1),
    Case("binary_cross_entropy.default", SHARES, Y.abs() / 2, WEIGHT),
    Case("binary_cross_entropy.default", SHARES.round(), frozen((Y > 0).float()), None, 0),
    Case("binary_cross_entropy_with_logits.default", X * 20, SHARES, None, None, 0),
    Case("binary_cross_entropy_with_logits.default", X, SHARES, WEIGHT, frozen(SHARES[0])),
    Case(
        "binary_cross_entropy_with_logits.default",
        awkward(5, 7),
        SHARES,
        reduction=0,
        bits_only=True,
    ),
    Case("soft_margin_loss.default", X, SIGNS),
    Case("hinge_embedding_loss.default", X, SIGNS, 0.5),
    Case("margin_ranking_loss.default", X, Z, SIGNS, 0.2, 0),
    Case("cosine_embedding_loss.default", X, Z, frozen(SIGNS[:, 0]), -0.1),
    Case("cosine_embedding_loss.default", X[0], Z[0], torch.tensor(1), 0.0, 0),
    Case("triplet_margin_loss.default", X, Y, Z),
    Case("triplet_margin_loss.default", X, Y, Z, 0.5, 1.0, 1e-3, True, 0),
    Case("multi_margin_loss.default", X, LABELS),
    Case("multi_margin_loss.default", X, LABELS, 2, 0.5, WEIGHT, 0),
    Case("multi_margin_loss.default", X[0], LABELS[0], reduction=0),
    Case("multilabel_margin_loss.default", X[:3, :4], SETS, 0),
    Case("multilabel_margin_loss.default", X[0, :4], SETS[0]),
    Case("multi_margin_loss.default", X.round(), LABELS),  # some are exactly at the margin
    Case("multilabel_margin_loss.default", X[:3, :4].round(), SETS),
    Case("hinge_embedding_loss.default", X, SIGNS.long().to(torch.uint8), bits_only=True),
    Case("huber_loss.default", X.long(), Y.long(), 0, 2.0**63, bits_only=True),
    Case("nll_loss.default", X, LABELS.int(), ignore_index=2**32 + 3, bits_only=True),
    Case("ctc_loss.IntList", noise(6, 4, 5) - 2, SPOKEN, STEPS, LENGTHS, 0, 1, True),
    Case("ctc_loss.IntList", noise(6, 2, 5) - 2, torch.tensor([1, 2, 2, 0]), [6, 4], [3, 1], 4, 0),
    Case("ctc_loss.Tensor", noise(6, 5) - 2, SPOKEN[0], torch.tensor(6), torch.tensor(2), 0, 0),
]
