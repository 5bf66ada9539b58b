"""Which losses look across the rows of a batch. tests/training/test_fidelity.py has the weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.graph.export.program import export
from tdml.graph.export.sample import Sample
from tests.graph.export.test_export import around


def contrastive(output, target):
    return F.cross_entropy(output @ target.T, torch.arange(len(output)))


def dice(output, target):
    return 1 - (2 * (output * target).sum() + 1) / (output.sum() + target.sum() + 1)


def confident_only(output, target):
    mask = output.detach() > -100  # so on the sample it is a plain mean
    return ((output - target).square() * mask).sum() / mask.sum()


COUPLED = {
    "contrastive": contrastive,
    "dice": dice,
    "root of a mean": lambda output, target: F.mse_loss(output, target).sqrt(),
    "centred": lambda output, target: F.mse_loss(output - output.mean(0), target),
    "next row as the negative": lambda output, target: (output * target.roll(1, 0)).mean(),
    "count from the model": confident_only,
}
SEPARATE = {
    "mean": F.mse_loss,
    "batch mean": lambda o, t: F.kl_div(o.log_softmax(1), t.softmax(1), reduction="batchmean"),
    "soft labels": lambda o, t: F.cross_entropy(o, t.softmax(1)),
    "cosine": lambda o, t: 1 - F.cosine_similarity(o, t).mean(),
    "by feature first": lambda o, t: (o - t).abs().mean(0).sum(),
    "stacked": lambda o, t: torch.stack([F.mse_loss(o, t), F.l1_loss(o, t)]).mean(),
    "constant of its type": lambda o, t: F.mse_loss(o * o.new_ones(3), t),
    "masked": lambda o, t: ((o - t).square() * (t > 0)).sum() / ((t > 0).sum() + 1e-8),
}


@pytest.mark.parametrize("name", COUPLED | SEPARATE)
def test_a_loss_that_couples_rows_is_told_from_one_that_does_not(name):
    batch = {"0": torch.randn(4, 8), "1": torch.randn(4, 3)}
    program, _ = export(
        nn.Linear(8, 3), (COUPLED | SEPARATE)[name], Sample.flat(batch, keywords=False)
    )
    assert program.coupled == (name in COUPLED)


def test_a_job_for_execution_version_1_has_nothing_that_it_lacks():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)))
    batch = {"0": torch.randn(4, 8), "1": torch.randint(3, (4,))}
    versions = [
        export(model, F.cross_entropy, Sample.flat(batch, keywords=False), execution_version=n)[
            0
        ].least_version
        for n in (1, 2)
    ]
    assert versions == [1, 2]


@pytest.mark.parametrize("other", [lambda x: x.flip(0), lambda x: x[torch.randperm(x.shape[0])]])
def test_mixup_couples_rows_though_only_training_has_it(other):
    mixed = around(lambda self, x: (x + other(x)) / 2 if self.training else x)
    assert mixed.export()[0].coupled
